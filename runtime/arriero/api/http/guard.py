"""Around every request: the API key, the body's limits, hang-ups, the span and the log line."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from arriero.api.allowance import Allowance, current_allowance
from arriero.api.http.exchange import Exchange, Occupancy
from arriero.api.http.serving import connection_of
from arriero.api.served_model import ServedModel
from arriero.api.tracing import Attributes
from arriero.net.budget import Budget
from arriero.net.connection import WRITE_BUFFER_BYTES
from arriero.net.footprint import most_for_one
from arriero.net.upload import read_body

log = logging.getLogger(__name__)

_PUBLIC = {"/", "/health", "/ping", "/metrics", "/docs", "/openapi.json"}  # To GET and HEAD.
_HUNG_UP = 499  # nginx's code, for the log.


@dataclass(frozen=True)
class BodyLimits:
    size: int
    seconds: float
    budget: Budget


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        service: ServedModel,
        occupancy: Occupancy,
        limits: BodyLimits,
        routes: Collection[str],
    ) -> None:
        self._app = app
        self._service = service
        self._occupancy = occupancy
        self._limits = limits
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._limits.budget.lease() as lease:
            allowance = Allowance(lease, most_for_one(self._limits.size))
            exchange = scope["arriero.exchange"] = Exchange(
                self._service, self._occupancy, allowance, scope["path"], Headers(scope=scope)
            )
            try:
                if scope["method"] in ("GET", "HEAD") and scope["path"] in _PUBLIC:
                    await self._app(scope, receive, send)
                else:
                    current_allowance.set(allowance)
                    connection_of(scope).on_stall = exchange.hold_back
                    await self._guarded(exchange, scope, receive, send)
            finally:
                # An idle connection keeps its last scope, which must not keep the prompt.
                del scope["arriero.exchange"]
                exchange.body = b""

    async def _guarded(
        self, exchange: Exchange, scope: Scope, receive: Receive, send: Send
    ) -> None:
        status = None

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            size = len(message.get("body", b""))
            if size > WRITE_BUFFER_BYTES and not message.get("more_body"):
                # The request keeps its place, and its reply counts, until the client has read it.
                exchange.allowance.cover_reply(size)
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
            await send(message)

        # Any other path is the client's own text, which stays out of logs.
        name = f"{scope['method']} {scope['path'] if scope['path'] in self._routes else '?'}"
        with self._service.tracing.span(name, exchange.headers) as attributes:
            try:
                exchange.body = await self._read_body(exchange, receive)
                await self._until_hang_up(scope, receive, send_and_note)
            except ConnectionAbortedError:
                status = _HUNG_UP
            except Exception as error:
                if status is None:
                    await exchange.fail(error).response()(scope, receive, send_and_note)
                else:
                    raise
            finally:
                exchange.close()
                _report(name, status or _HUNG_UP, exchange, attributes)

    async def _read_body(self, exchange: Exchange, receive: Receive) -> bytes:
        headers, limits, lease = exchange.headers, self._limits, exchange.allowance.lease
        if not self._service.accepts(headers.get("authorization", "")):
            advice = "The API key is missing or wrong; send it as `Authorization: Bearer KEY`."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        return await read_body(_pieces(receive), headers, limits.size, limits.seconds, lease)

    async def _until_hang_up(self, scope: Scope, receive: Receive, send: Send) -> None:
        """After the body, the only message that can come is the end of the connection."""
        complete = False

        async def send_and_note(message: Message) -> None:
            nonlocal complete
            complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        handler = asyncio.ensure_future(self._app(scope, receive, send_and_note))
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((handler, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if not (complete or handler.done()):
                raise ConnectionAbortedError
            await handler
        finally:
            handler.cancel()
            hang_up.cancel()
            del handler  # An error's traceback would make a cycle, and keep the body.


async def _pieces(receive: Receive) -> AsyncIterator[bytes]:
    more = True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ConnectionAbortedError
        more = message.get("more_body", False)
        yield message["body"]


def _report(name: str, status: int, exchange: Exchange, attributes: Attributes) -> None:
    attributes["http.response.status_code"] = status
    if exchange.failure:
        attributes["error.type"] = exchange.failure.metric
    usage = ""
    if exchange.finishes:
        prompt = sum(len(request.prompt) for request in exchange.requests)
        output = sum(finish.generated_tokens for finish in exchange.finishes.values())
        attributes["gen_ai.response.model"] = exchange.service.name
        attributes["gen_ai.usage.input_tokens"] = prompt
        attributes["gen_ai.usage.output_tokens"] = output
        usage = f", {prompt} tokens in, {output} out"
    log.info("%s %d in %.2f s%s", name, status, time.monotonic() - exchange.arrived, usage)
