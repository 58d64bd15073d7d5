"""Reads a client's request, as far as routing needs. The body goes on as it came."""

import asyncio
import codecs
from dataclasses import dataclass, field

import pydantic_core
from aiohttp import web

from arriero_gateway import affinity, journal
from arriero_gateway.buffers import Lease
from arriero_gateway.errors import GatewayError

_BODY_SECONDS = 60
_FORWARDED = ("Authorization", "Traceparent", "Tracestate", "User-Agent")


@dataclass(frozen=True)
class Call:
    path: str
    headers: dict[str, str]
    body: bytes | None = field(default=None, repr=False)
    model: object = None
    streams: bool = False
    key: bytes = b""
    warm: bool = False


def forwarded_headers(request: web.Request) -> dict[str, str]:
    given = ((name, request.headers.get(name, "")) for name in _FORWARDED)
    return {name: value for name, value in given if value and value.isascii()}


async def read_call(request: web.Request, limit: int, lease: Lease) -> Call:
    body = await _read_body(request, limit, lease)
    try:
        # This parser bounds nesting, and is the one that the replica uses.
        fields = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise GatewayError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise GatewayError(400, "The body must be a JSON object.")
    if journal.FIELD in fields:
        message = f"{journal.FIELD} is the gateway's own field; leave it out."
        raise GatewayError(400, message, param=journal.FIELD)
    headers = forwarded_headers(request)
    headers |= {"Content-Type": "application/json", journal.HEADER: journal.VERSION}
    model, streams = fields.get("model"), fields.get("stream") is True
    key, warm = affinity.prefix_key(fields), affinity.is_warm(fields)
    return Call(request.path, headers, body, model, streams, key, warm)


async def _read_body(request: web.Request, limit: int, lease: Lease) -> bytes:
    body, size = bytearray(), request.content_length or 0
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while size <= limit and (data := await request.content.readany()):
                body += data
                if not lease.resize(size := len(body)):
                    raise GatewayError(429, "The gateway's buffers are full; retry.")
    except TimeoutError:
        raise GatewayError(408, f"The body did not arrive within {_BODY_SECONDS} s.") from None
    except web.RequestPayloadError:
        raise GatewayError(400, "The body is not encoded as its headers say.") from None
    if size > limit:
        raise GatewayError(413, f"The body is over {limit} bytes; send less.", "request_too_large")
    return bytes(body).removeprefix(codecs.BOM_UTF8)
