"""Runs the gateway's application on aiohttp, behind the same listener as the runtime's."""

import contextlib
import socket
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.abc import AbstractAccessLogger

from arriero.net.connection import Connection, Deadlines
from arriero.net.framing import MAX_HEAD_BYTES
from arriero.net.listener import Listener
from arriero_gateway.errors import GatewayError


class _AfterReply(AbstractAccessLogger):
    """Tells the connection that a response has ended. The access log is aiohttp's only hook."""

    def log(self, request: web.BaseRequest, response: web.StreamResponse, time: float) -> None:
        if request.transport:
            Connection.behind(request.transport).replied()


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, sockets: list[socket.socket], max_connections: int, deadlines: Deadlines
) -> AsyncIterator[None]:
    runner = web.AppRunner(
        app,
        access_log_class=_AfterReply,
        handler_cancellation=True,  # So that a client that hangs up frees its slot.
        shutdown_timeout=1,
        # The listener and the body reader handle sizes, idle connections and decompression.
        max_line_size=MAX_HEAD_BYTES,
        max_field_size=MAX_HEAD_BYTES,
        auto_decompress=False,
    )
    await runner.setup()
    server = runner.server
    assert server
    listener = Listener(
        sockets,
        max_connections,
        deadlines,
        protocol_for=lambda _: server(),
        error_body=lambda error, path: GatewayError.of(error).body(path),
    )
    try:
        with listener.accepting():
            yield
    finally:
        await runner.cleanup()
