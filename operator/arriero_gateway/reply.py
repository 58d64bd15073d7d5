"""The client's side of a request: a reply that is sent piece by piece."""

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


class HungUpError(Exception):
    """Apart from aiohttp's own errors, which would read as a replica's failure."""


def forwarded_headers(upstream: aiohttp.ClientResponse) -> dict[str, str]:
    given = ((name, upstream.headers.get(name, "")) for name in _FORWARDED)
    return {name: value for name, value in given if value and value.isascii()}


class Reply:
    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse()
        self._written_at = 0.0

    @property
    def begun(self) -> bool:
        return self.response.prepared

    async def begin(self, upstream: aiohttp.ClientResponse) -> None:
        if not self.begun:
            self.response.set_status(upstream.status)
            self.response.headers.update(forwarded_headers(upstream))
            await self.write(b"")

    async def keep_alive(self) -> None:
        """Proxies drop a silent stream."""
        if self.begun and time.monotonic() - self._written_at >= KEEP_ALIVE_SECONDS:
            await self.write(KEEP_ALIVE)

    async def write(self, data: bytes) -> None:
        self._written_at = time.monotonic()
        try:
            # The listener drops a client that reads nothing for too long.
            await self.response.prepare(self._request)
            await self.response.write(data)
        except OSError:
            self.abort()
            raise HungUpError from None

    async def finish(self, response: web.StreamResponse, lease: Lease) -> None:
        """A whole reply counts, and its request keeps its place, until the client has read it."""
        if isinstance(response, web.Response) and isinstance(response.body, bytes):
            lease.force(lease.size + len(response.body))
            try:
                await response.prepare(self._request)
                await response.write_eof()
            except OSError:
                raise HungUpError from None
            except asyncio.CancelledError:
                self.abort()  # No error can follow half of a reply.
                raise

    async def fail(self, error: GatewayError) -> web.StreamResponse:
        if not self.begun:
            return error.response()
        if self.response.content_type == "text/event-stream":
            await self.write(error.last_events())
        else:
            self.abort()  # Or half of a JSON document would seem to be all of it.
        return self.response

    def abort(self) -> None:
        if transport := self._request.transport:
            transport.abort()
