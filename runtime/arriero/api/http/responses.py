"""JSON replies, and server-sent events that always end in a result or an error."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from arriero.api.http.context import RequestContext
from arriero.net.error_formats import error_event

_KEEP_ALIVE_SECONDS = 15  # Proxies drop a silent connection, and a queue or prefill can be long.


def _to_json(content: object) -> bytes:
    return pydantic_core.to_json(content, inf_nan_mode="null")


def event(content: object) -> bytes:
    return b"data: " + _to_json(content) + b"\n\n"


def named_event(content: Mapping[str, Any]) -> bytes:
    """An event whose name is its `type`, as in the Responses and Messages APIs."""
    return b"event: %b\n%b" % (content["type"].encode(), event(content))


def json_response(content: object, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_to_json(content), headers=headers, media_type="application/json")


class EventStream(Response):
    media_type = "text/event-stream"

    def __init__(
        self,
        context: RequestContext,
        events: AsyncIterator[bytes],
        ending: bytes = b"",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers(
            {"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **(headers or {})}
        )
        self._context = context
        self._events = events
        self._ending = ending

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        silent, latest = True, b""

        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def keep_alive() -> None:
            nonlocal silent
            while True:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                if silent:
                    await write(b":\n\n")
                silent = True

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pinger = asyncio.create_task(keep_alive())
        try:
            async for events in self._events:
                silent = False
                latest = latest if events.startswith(b":") else events
                await write(events)
        except Exception as error:
            await write(error_event(self._context.fail(error).body, scope["path"], latest))
        finally:
            pinger.cancel()
        await write(self._ending, more=False)
