"""The gRPC server: both packages, the standard health and reflection services, keys and errors."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from arriero import errors
from arriero.api.routes_by_task import describe_task
from arriero.api.served_model import Served, ServedModel
from arriero.api.shard.batches import BatchRegistry, Client, UnknownBatchError
from arriero.api.shard.proto import generate_v2_pb2, generate_v3_pb2
from arriero.api.shard.servicer import Servicer
from arriero.net.api_keys import bearer_token
from arriero.units import MIB

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 32 * MIB
MAX_CONNECTIONS = 256
MAX_CALLS = 64  # In flight on one connection.

_OPTIONS = {
    # With reuse on, a second server on the port would silently take half of the calls.
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_allowed_incoming_connections": MAX_CONNECTIONS,
    "grpc.max_concurrent_streams": MAX_CALLS,
    "grpc.server_handshake_timeout_ms": 20_000,
    "grpc.max_connection_idle_ms": 600_000,  # A client connects again with its next call.
    # Probing would grow the window, and buffer whole messages before their key is checked.
    "grpc.http2.bdp_probe": 0,
}
_UNIX = "unix"
_ABANDONED_SECONDS = 5.0
_CODES: dict[type, grpc.StatusCode] = {
    UnknownBatchError: grpc.StatusCode.NOT_FOUND,
    errors.RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    Exception: grpc.StatusCode.INTERNAL,
}

Context = grpc.aio.ServicerContext[Any, Any]


class ShardServer:
    def __init__(self, model: Served, idle_seconds: float, chunks: bool) -> None:
        self._registry: BatchRegistry | None = None
        """None if the model generates no text. Then only health and reflection are served."""
        self._model = model
        self._urls: list[str] = []
        self._socket: Path | None = None
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=list(_OPTIONS.items()))
        self._names: list[str] = []
        if isinstance(model, ServedModel):
            self._registry = BatchRegistry(model.engine, model.metrics, idle_seconds)
        for module in (generate_v2_pb2, generate_v3_pb2):
            descriptor = module.DESCRIPTOR.services_by_name["TextGenerationService"]
            package, rpcs = descriptor.full_name, [method.name for method in descriptor.methods]
            if isinstance(model, ServedModel) and (registry := self._registry):
                servicer = Servicer(model, registry, self._urls, module is generate_v3_pb2, chunks)
                handlers = {rpc: self._handler(package, rpc, servicer, registry) for rpc in rpcs}
                self._names.append(package)
            else:
                handlers = dict.fromkeys(rpcs, grpc.stream_unary_rpc_method_handler(self._refuse))
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(package, handlers)]
            )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    def listen_on_socket(self, path: Path) -> None:
        """TGI's launcher treats the shard as ready once this file exists."""
        self._server.add_insecure_port(f"unix:{path}")
        self._socket = path
        self._urls[:] = [f"unix://{path}"]

    def listen_on_tcp(self, host: str, port: int) -> None:
        self._server.add_insecure_port(f"{host}:{port}")
        self._urls[:] = self._urls or [f"{host}:{port}"]

    async def start(self) -> None:
        await self.publish_health()
        await self._server.start()
        self._housekeeper = asyncio.create_task(self._housekeeping())

    async def stop(self) -> None:
        self._housekeeper.cancel()
        await self._server.stop(grace=2)
        if self._socket:
            self._socket.unlink(missing_ok=True)

    @property
    def has_batches(self) -> bool:
        return self._registry is not None and self._registry.has_batches

    async def begin_drain(self) -> None:
        await self.publish_health()
        if registry := self._registry:
            # A live router calls again at once, so an abandoned batch need not hold up the exit.
            registry.idle_seconds = min(registry.idle_seconds, _ABANDONED_SECONDS)

    async def publish_health(self) -> None:
        response = health_pb2.HealthCheckResponse
        serving = not (self._model.draining or self._model.engine.failure)
        for name in ("", *self._names):
            await self._health.set(name, response.SERVING if serving else response.NOT_SERVING)

    async def _housekeeping(self) -> None:
        registry = self._registry
        while True:
            await asyncio.sleep(min(1.0, registry.idle_seconds / 4) if registry else 1.0)
            if registry:
                registry.expire()
            if self._model.engine.failure:
                await self.publish_health()

    async def _refuse(self, _: object, context: Context) -> None:
        advice = f"The shard API is for another kind of model: {describe_task(self._model.task)}."
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, advice)

    def _handler(
        self, package: str, rpc: str, servicer: Servicer, registry: BatchRegistry
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", rpc).lower()
        method: Callable[[Any, Client], Awaitable[Message]] = getattr(servicer, snake_case)

        async def handle(_: object, context: Context) -> Message:
            metadata = {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}
            name = _client_name(context.peer())
            keys, token = self._model.api_keys, bearer_token(metadata.get("authorization", ""))
            # The socket is guarded by its file's permissions, and TGI's router sends no key.
            if keys and name != _UNIX and not keys.accept(token):
                advice = "The API key is missing or wrong; send `authorization: Bearer KEY`."
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, advice)
            if not isinstance(request := await context.read(), Message):
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The call has no message.")
            client = registry.client(name)
            client.calls += 1
            with self._model.tracing.span(f"{package}/{rpc}", metadata) as attributes:
                try:
                    return await method(request, client)
                except Exception as error:
                    code = next(_CODES[base] for base in type(error).__mro__ if base in _CODES)
                    attributes["error.type"] = code.name
                    await context.abort(code, _error_message(rpc, code, error))
                finally:
                    client.calls -= 1
                    client.last_seen = time.monotonic()

        # On the wire this is a unary call, but it lets us check the key before reading the message.
        return grpc.stream_unary_rpc_method_handler(
            handle,
            request_deserializer=getattr(generate_v3_pb2, f"{rpc}Request").FromString,
            response_serializer=lambda reply: reply.SerializeToString(),
        )


def _client_name(peer: str) -> str:
    """Returns the address without the port, so that a client's batches outlive its connection."""
    return _UNIX if peer.startswith("unix") else peer.rpartition(":")[0]


def _error_message(rpc: str, code: grpc.StatusCode, error: Exception) -> str:
    if isinstance(error, errors.ArrieroError):
        log.info("%s was refused with %s", rpc, code.name)
        return str(error)
    log.error("%s has failed", rpc, exc_info=error)
    return "An internal error has occurred; the server's log has the cause."
