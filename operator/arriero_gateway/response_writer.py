"""Writes a response to the client, which may be fed by several replicas in turn."""

import asyncio
import time

import aiohttp
from aiohttp import web

from arriero.net.budget import Lease
from arriero_gateway.errors import GatewayError
from arriero_gateway.journal import KEEP_ALIVE

_FORWARDED = (
    *("Content-Type", "Cache-Control", "Retry-After", "WWW-Authenticate"),
    "X-Accel-Buffering",
)
KEEP_ALIVE_SECONDS = 15


class ClientDisconnectedError(Exception):
    """The client is gone. This is not an OSError, which would be taken for a replica's failure."""


def forwarded_headers(upstream: aiohttp.ClientResponse) -> dict[str, str]:
    received = ((name, upstream.headers.get(name, "")) for name in _FORWARDED)
    return {name: value for name, value in received if value and value.isascii()}


class ResponseWriter:
    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse()
        self._written_at = 0.0
        self._latest = b""  # An error event is numbered after the last event in this.

    @property
    def started(self) -> bool:
        return self.response.prepared

    async def begin(self, upstream: aiohttp.ClientResponse) -> None:
        if not self.started:
            self.response.set_status(upstream.status)
            self.response.headers.update(forwarded_headers(upstream))
            await self.write(b"")

    async def keep_alive(self) -> None:
        """Sends an SSE comment if the stream has been idle, as proxies close silent streams."""
        if self.started and time.monotonic() - self._written_at >= KEEP_ALIVE_SECONDS:
            await self.write(KEEP_ALIVE)

    async def write(self, data: bytes) -> None:
        self._written_at = time.monotonic()
        self._latest = data if data.strip(KEEP_ALIVE) else self._latest
        try:
            # The listener drops a client that reads nothing for too long.
            await self.response.prepare(self._request)
            await self.response.write(data)
        except OSError:
            self.abort()
            raise ClientDisconnectedError from None

    async def finish(self, response: web.StreamResponse, lease: Lease) -> None:
        """Sends a buffered response, which counts against `lease` until the client has read it."""
        if isinstance(response, web.Response) and isinstance(response.body, bytes):
            lease.force(lease.size + len(response.body))
            try:
                await response.prepare(self._request)
                await response.write_eof()
            except OSError:
                raise ClientDisconnectedError from None
            except asyncio.CancelledError:
                self.abort()  # An error cannot be sent after part of a response.
                raise

    async def fail(self, error: GatewayError) -> web.StreamResponse:
        if not self.started:
            return error.response(self._request.path)
        if self.response.content_type == "text/event-stream":
            await self.write(error.as_final_events(self._request.path, self._latest))
        else:
            self.abort()  # Otherwise a truncated JSON body would look complete.
        return self.response

    def abort(self) -> None:
        if transport := self._request.transport:
            transport.abort()
