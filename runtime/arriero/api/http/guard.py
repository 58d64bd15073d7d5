"""Around every request: the API key, the size limit, hang-ups, the span and the log line."""

import asyncio
import logging
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from arriero.api.http.exchange import Exchange, Occupancy
from arriero.api.service import Service
from arriero.api.tracing import Attributes

log = logging.getLogger(__name__)

_PUBLIC = {"/", "/health", "/ping", "/metrics", "/docs", "/openapi.json"}  # To GET and HEAD.
_BODY_SECONDS = 60
_HUNG_UP = 499  # nginx's code, for the log.


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        occupancy: Occupancy,
        payload_limit: int,
        routes: Collection[str],
    ) -> None:
        self._app = app
        self._service = service
        self._occupancy = occupancy
        self._payload_limit = payload_limit
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        exchange = scope["arriero.exchange"] = Exchange(
            self._service, self._occupancy, scope["path"], headers
        )
        if scope["method"] in ("GET", "HEAD") and scope["path"] in _PUBLIC:
            return await self._app(scope, receive, send)

        status = None

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        # Any other path is the client's own text, which stays out of logs.
        name = f"{scope['method']} {scope['path'] if scope['path'] in self._routes else '?'}"
        with self._service.tracing.span(name, headers) as attributes:
            try:
                exchange.body = await self._read_body(headers, receive)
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

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        if not self._service.accepts(headers.get("authorization", "")):
            advice = "The API key is missing or wrong; send it as `Authorization: Bearer KEY`."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        body, more = bytearray(), True
        size = int(headers.get("content-length", 0))
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while more and size <= self._payload_limit:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ConnectionAbortedError
                    body += message["body"]
                    size, more = len(body), message.get("more_body", False)
        except TimeoutError:
            advice = f"The body did not arrive within {_BODY_SECONDS} s."
            raise HTTPException(408, advice, {"Connection": "close"}) from None
        if size > self._payload_limit:
            raise HTTPException(413, f"The body is over {self._payload_limit} bytes; send less.")
        return bytes(body)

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
