"""Runs the engine and its listeners, and drains them when told to stop."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from arriero.api.http.app import create_app
from arriero.api.http.base_context import InFlight
from arriero.api.http.middleware import BodyLimits
from arriero.api.http.serving import serving
from arriero.api.listeners import EVERY_ADDRESS, cannot_listen, start_listening
from arriero.api.served_model import Served
from arriero.api.shard.server import MAX_CONNECTIONS, ShardServer
from arriero.errors import Setting
from arriero.net.budget import Budget
from arriero.net.connection import Deadlines
from arriero.net.files import connection_limits, raise_file_limit
from arriero.net.memory_estimate import DEFAULT_PAYLOAD_LIMIT, min_budget
from arriero.planning.memory import request_bytes

log = logging.getLogger(__name__)

_RESERVED_FILES = 128  # For weights, devices, pipes and other hosts.


@dataclass(frozen=True)
class ServerSettings:
    http: socket.socket | None = None
    grpc: socket.socket | None = None
    """This only reserves the address, as gRPC opens its own socket."""
    shard_socket: Path | None = None
    payload_limit: int = DEFAULT_PAYLOAD_LIMIT
    cors_origins: Sequence[str] = ("*",)
    shard_idle_seconds: float = 120.0
    drain_seconds: float = 90.0
    request_memory: int | None = None
    max_connections: int | None = None
    deadlines: Deadlines = field(default_factory=Deadlines)
    host: str = ""
    """As the user gave it."""
    shard_chunking: bool = False
    """Whether to offer a router chunked prefill. TGI's launcher gives it a small prefill budget."""

    def address_of(self, listener: socket.socket) -> tuple[str, int]:
        host, port = listener.getsockname()[:2]
        if self.host == EVERY_ADDRESS:  # The socket says ::, which an IPv4 client cannot dial.
            return self.host, port
        return f"[{host}]" if ":" in host else host, port


class Server:
    def __init__(self, model: Served, settings: ServerSettings) -> None:
        self._model = model
        self._settings = settings
        self._files = raise_file_limit()
        requests, reserved = model.limits.max_concurrent_requests, _RESERVED_FILES + MAX_CONNECTIONS
        self._connection_limits = connection_limits(
            self._files, reserved, requests, settings.max_connections
        )
        self._in_flight = InFlight(self._connection_limits.requests)
        usual = request_bytes(on_cpu=model.engine.description.device == "cpu")
        size = settings.request_memory or max(usual, min_budget(settings.payload_limit))
        self._budget = model.metrics.budget = Budget(size)

    @contextlib.asynccontextmanager
    async def running(
        self, before_listening: Callable[[], None] | None = None
    ) -> AsyncIterator[None]:
        """Leaving the block drains: what is in flight may finish, and new requests are refused."""
        async with self._model.running():
            if before_listening:
                before_listening()
            async with self._http(), self._grpc() as shard:
                yield
                await self._drain(shard)
        await asyncio.to_thread(self._model.tracing.close)

    def abort_drain(self) -> None:
        """Fails the requests in flight instead of waiting for them."""
        self._model.engine.stop()

    async def _drain(self, shard: ShardServer) -> None:
        model = self._model
        model.draining = True
        await shard.begin_drain()
        unit = "sequences" if model.task == "generate" else "requests"
        log.info("Draining %d %s", model.engine.in_flight, unit)
        deadline = time.monotonic() + self._settings.drain_seconds
        while self._in_flight.requests or shard.has_batches:
            if model.engine.failure or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.05)
        model.engine.stop()

    @contextlib.asynccontextmanager
    async def _http(self) -> AsyncIterator[None]:
        settings = self._settings
        if settings.http is None:
            yield
            return
        host, port = settings.address_of(settings.http)
        start_listening(settings.http, host, Setting("port"))
        caps, deadlines = self._connection_limits, settings.deadlines
        if caps.requests < self._model.limits.max_concurrent_requests:
            log.warning(caps.shortfall_warning(self._files))
        limits = BodyLimits(settings.payload_limit, deadlines.body_seconds, self._budget)
        app = create_app(self._model, self._in_flight, limits, settings.cors_origins)
        async with serving(app, settings.http, caps.connections, deadlines):
            log.info("HTTP is on http://%s:%d", host, port)
            yield

    @contextlib.asynccontextmanager
    async def _grpc(self) -> AsyncIterator[ShardServer]:
        settings = self._settings
        shard = ShardServer(self._model, settings.shard_idle_seconds, settings.shard_chunking)
        if settings.grpc:
            host, port = settings.address_of(settings.grpc)
            try:
                shard.listen_on_tcp(host, port)
            except RuntimeError as error:
                raise cannot_listen(host, port, Setting("grpc_port"), error) from error
            finally:
                settings.grpc.close()
            log.info("The shard API is on %s:%d", host, port)
        if settings.shard_socket:
            shard.listen_on_socket(settings.shard_socket)
            log.info("The shard API is on unix://%s", settings.shard_socket)
        await shard.start()
        try:
            yield shard
        finally:
            await shard.stop()
