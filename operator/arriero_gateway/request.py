"""Parses a client's request as far as routing needs. The body is forwarded unchanged."""

import codecs
from dataclasses import dataclass, field

import pydantic_core
from aiohttp import web

from arriero.net.budget import Lease
from arriero.net.http_error import HttpError
from arriero.net.memory_estimate import estimate_memory, max_request_memory, too_large_when_parsed
from arriero.net.upload import read_body
from arriero_gateway import affinity, journal
from arriero_gateway.errors import GatewayError
from arriero_gateway.settings import Settings

_FORWARDED = ("Authorization", "X-Api-Key", "Traceparent", "Tracestate", "User-Agent")


@dataclass(frozen=True)
class ProxyRequest:
    method: str
    path: str
    headers: dict[str, str] = field(repr=False)
    body: bytes | None = field(default=None, repr=False)
    model: object = None
    stream: bool = False
    key: bytes = b""
    """The hash that picks a replica: see `affinity.prefix_key`."""
    follow_up: bool = False
    stored: bool = False
    """Whether it is for a stored response, which a replica that has yet to start cannot have."""


def _forwarded_headers(request: web.Request) -> dict[str, str]:
    received = ((name, request.headers.get(name, "")) for name in _FORWARDED)
    return {name: value for name, value in received if value and value.isascii()}


def models_request(request: web.Request) -> ProxyRequest:
    path = "/v1/models/any" if request.match_info else "/v1/models"
    return ProxyRequest("GET", path, _forwarded_headers(request))


def stored_response_request(request: web.Request) -> ProxyRequest:
    """The query names the model. Asking every model would show the API key to other tenants."""
    path = str(request.rel_url.without_query_params("model"))
    headers, model = _forwarded_headers(request), request.query.get("model")
    return ProxyRequest(request.method, path, headers, model=model, stored=True)


async def read_request(request: web.Request, settings: Settings, lease: Lease) -> ProxyRequest:
    body = await _read_body(request, settings, lease)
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
    headers = _forwarded_headers(request)
    headers |= {"Content-Type": "application/json", journal.HEADER: journal.VERSION}
    model, stream = fields.get("model"), fields.get("stream") is True
    key, follow_up = affinity.prefix_key(fields), affinity.is_follow_up(fields)
    return ProxyRequest("POST", request.path, headers, body, model, stream, key, follow_up)


async def _read_body(request: web.Request, settings: Settings, lease: Lease) -> bytes:
    pieces, limit = request.content.iter_any(), settings.payload_limit
    try:
        body = await read_body(
            pieces, request.headers, limit, settings.deadlines.body_seconds, lease
        )
        # Bodies are parsed one at a time and only their bytes are kept, so this takes no lease.
        if estimate_memory(body).peak > (maximum := max_request_memory(limit)):
            raise too_large_when_parsed(maximum)
    except HttpError as error:
        raise GatewayError.of(error) from None
    except web.RequestPayloadError:
        raise GatewayError(400, "The body is not encoded as its headers say.") from None
    return body.removeprefix(codecs.BOM_UTF8)
