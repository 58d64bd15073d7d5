"""Runs the HTTP application on uvicorn, behind our own listener."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from arriero.api.http.errors import describe
from arriero.net.connection import Connection, Deadlines
from arriero.net.http_error import HttpError
from arriero.net.listener import Listener


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # We drain first, and stop uvicorn ourselves.


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope["state"]["connection"]
    return connection


def _error_body(error: HttpError, path: str) -> bytes:
    return bytes(describe(error, path).response().body)


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp, listening: socket.socket, max_connections: int, deadlines: Deadlines
) -> AsyncIterator[None]:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        finally:
            connection_of(scope).replied()

    config = uvicorn.Config(
        answer,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=2 * int(deadlines.idle_seconds + 1),  # Ours must expire first.
        timeout_graceful_shutdown=5,
    )
    config.load()
    server = _Uvicorn(config)

    def protocol_for(connection: Connection) -> asyncio.Protocol:
        return HttpToolsProtocol(config, server.server_state, {"connection": connection})

    task = asyncio.create_task(server.serve(sockets=[]))
    try:
        with Listener(
            [listening], max_connections, deadlines, protocol_for, _error_body
        ).accepting():
            yield
    finally:
        server.should_exit = True
        await task
