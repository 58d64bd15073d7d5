"""Wraps every request: checks the key, reads the body, detects disconnects, traces and logs."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from arriero.api.http.base_context import BaseContext, InFlight
from arriero.api.http.request_log import RouteNames
from arriero.api.http.serving import connection_of
from arriero.api.request_memory import RequestMemory, current_request_memory
from arriero.api.served_model import Served
from arriero.api.tracing import Attributes
from arriero.net.api_keys import offered_keys
from arriero.net.budget import Budget
from arriero.net.connection import WRITE_BUFFER_BYTES
from arriero.net.log_text import unknown_path
from arriero.net.memory_estimate import max_request_memory
from arriero.net.phrases import KEY_ADVICE
from arriero.net.upload import read_body
from arriero.planning.adapters import STATES_PATH

log = logging.getLogger(__name__)

# No key for a GET.
_PUBLIC = {"/", "/health", STATES_PATH, "/ping", "/metrics", "/docs", "/openapi.json"}
_CLIENT_CLOSED = 499  # nginx's code, for the log.


@dataclass(frozen=True)
class BodyLimits:
    size: int
    seconds: float
    budget: Budget


class RequestMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        model: Served,
        context_type: type[BaseContext],
        in_flight: InFlight,
        limits: BodyLimits,
        routes: Collection[str],
    ) -> None:
        self._app = app
        self._model = model
        self._context_type = context_type
        self._in_flight = in_flight
        self._limits = limits
        self._routes = RouteNames(routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._limits.budget.lease() as lease:
            memory = RequestMemory(lease, max_request_memory(self._limits.size))
            context = scope["arriero.context"] = self._context_type(
                self._model, self._in_flight, memory, scope["path"], Headers(scope=scope)
            )
            try:
                if scope["method"] in ("GET", "HEAD") and scope["path"] in _PUBLIC:
                    await self._app(scope, receive, send)
                else:
                    current_request_memory.set(memory)
                    connection_of(scope).on_stall = context.set_paused
                    await self._handle(context, scope, receive, send)
            finally:
                # An idle connection keeps its last scope, which must not keep the prompt.
                del scope["arriero.context"]
                context.body = b""

    async def _handle(
        self, context: BaseContext, scope: Scope, receive: Receive, send: Send
    ) -> None:
        status = None

        async def tracked_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            size = len(message.get("body", b""))
            if size > WRITE_BUFFER_BYTES and not message.get("more_body"):
                # The request stays in flight, with its reply charged, until the client reads it.
                context.memory.charge_reply(size)
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
            await send(message)

        method, route = scope["method"], self._routes.of(scope["path"])
        keys = self._model.api_keys.values if self._model.api_keys else ()
        name = f"{method} {route or unknown_path(scope['path'], *keys)}"
        # A span's name must be one of a fixed set.
        with self._model.tracing.span(f"{method} {route or '?'}", context.headers) as attributes:
            try:
                context.body = await self._read_body(context, receive)
                await self._run_until_disconnect(scope, receive, tracked_send)
            except ConnectionAbortedError:
                status = _CLIENT_CLOSED
            except Exception as error:
                if status is None:
                    await context.fail(error).response()(scope, receive, tracked_send)
                else:
                    raise
            finally:
                context.close()
                _report(name, status or _CLIENT_CLOSED, context, attributes)

    async def _read_body(self, context: BaseContext, receive: Receive) -> bytes:
        headers, limits, lease = context.headers, self._limits, context.memory.lease
        if (keys := self._model.api_keys) and not keys.accept(*offered_keys(headers)):
            raise HTTPException(401, KEY_ADVICE, {"WWW-Authenticate": "Bearer"})
        return await read_body(_body_chunks(receive), headers, limits.size, limits.seconds, lease)

    async def _run_until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the route, and cancels it if `receive` returns: only a disconnect follows a body."""
        complete = False

        async def tracked_send(message: Message) -> None:
            nonlocal complete
            complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        handler = asyncio.ensure_future(self._app(scope, receive, tracked_send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((handler, disconnect), return_when=asyncio.FIRST_COMPLETED)
            if not (complete or handler.done()):
                raise ConnectionAbortedError
            await handler
        finally:
            handler.cancel()
            disconnect.cancel()
            del handler  # An error's traceback would make a cycle, and keep the body.


async def _body_chunks(receive: Receive) -> AsyncIterator[bytes]:
    more = True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ConnectionAbortedError
        more = message.get("more_body", False)
        yield message["body"]


def _report(name: str, status: int, context: BaseContext, attributes: Attributes) -> None:
    attributes["http.response.status_code"] = status
    if context.failure:
        attributes["error.type"] = context.failure.metric
    usage = ""
    if used := context.usage:
        attributes["gen_ai.response.model"] = context.adapter or context.model.name
        attributes["gen_ai.usage.input_tokens"] = used.input_tokens
        usage = f", {used.input_tokens} tokens in"
        if used.output_tokens is not None:
            attributes["gen_ai.usage.output_tokens"] = used.output_tokens
            usage += f", {used.output_tokens} out"
        if used.inputs is not None:
            usage += f" {used.inputs} input{'s' * (used.inputs != 1)}"
    reason = context.reason or ("The client went away" if status == _CLIENT_CLOSED else None)
    seconds = time.monotonic() - context.arrived
    log.info("%s %d in %.2f s%s%s", name, status, seconds, usage, f": {reason}" if reason else "")
