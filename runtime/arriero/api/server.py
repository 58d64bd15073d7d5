"""Runs the engine and its listeners, and drains them when told to stop."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from arriero.api.http.app import create_app
from arriero.api.http.exchange import Occupancy
from arriero.api.listeners import cannot_listen
from arriero.api.service import Service
from arriero.api.shard.server import ShardServer

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 5.0


@dataclass(frozen=True)
class ServerSettings:
    http: socket.socket | None = None
    grpc: socket.socket | None = None
    """Only holds the address, as gRPC opens a socket of its own."""
    shard_socket: Path | None = None
    payload_limit: int = 2_000_000
    cors_origins: Sequence[str] = ("*",)
    shard_idle_seconds: float = 120.0
    drain_seconds: float = 90.0


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # We drain first, and stop uvicorn ourselves.


def _address(listener: socket.socket) -> tuple[str, int]:
    host, port = listener.getsockname()[:2]
    return f"[{host}]" if ":" in host else host, port


class Server:
    def __init__(self, service: Service, settings: ServerSettings) -> None:
        self._service = service
        self._settings = settings
        self._occupancy = Occupancy()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving the block drains: what is in flight may finish, and new requests are refused."""
        async with self._service.engine.running(), self._http(), self._grpc() as shard:
            yield
            await self._drain(shard)
        await asyncio.to_thread(self._service.tracing.close)

    def hurry(self) -> None:
        """Cuts the drain short."""
        self._service.engine.stop()

    async def _drain(self, shard: ShardServer) -> None:
        service = self._service
        service.draining = True
        await shard.publish_health()
        # A live router calls again at once, so an abandoned batch need not hold up the exit.
        shard.ledger.idle_seconds = min(shard.ledger.idle_seconds, _ABANDONED_SECONDS)
        log.info("Draining %d sequences", service.engine.in_flight)
        deadline = time.monotonic() + self._settings.drain_seconds
        while self._occupancy.requests or shard.ledger.has_batches:
            if service.engine.failure or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.05)
        service.engine.stop()

    @contextlib.asynccontextmanager
    async def _http(self) -> AsyncIterator[None]:
        settings = self._settings
        if settings.http is None:
            yield
            return
        host, port = _address(settings.http)
        try:
            settings.http.listen(2048)
        except OSError as error:
            raise cannot_listen(host, port, "--port", error) from error
        app = create_app(
            self._service, self._occupancy, settings.payload_limit, settings.cors_origins
        )
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # Above the 60 s of common load balancers, so they close first.
            timeout_graceful_shutdown=5,
        )
        server = _Uvicorn(config)
        task = asyncio.create_task(server.serve([settings.http]))
        log.info("HTTP is on http://%s:%d", host, port)
        try:
            yield
        finally:
            server.should_exit = True
            await task

    @contextlib.asynccontextmanager
    async def _grpc(self) -> AsyncIterator[ShardServer]:
        settings = self._settings
        shard = ShardServer(self._service, settings.shard_idle_seconds)
        if settings.grpc:
            host, port = _address(settings.grpc)
            try:
                shard.listen_on_tcp(host, port)
            except RuntimeError as error:
                raise cannot_listen(host, port, "--grpc-port", error) from error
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
