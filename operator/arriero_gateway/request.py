"""Parses a client's request as far as routing needs. The body is forwarded unchanged."""

import codecs
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import quote

import pydantic_core
from aiohttp import web

from arriero.net.budget import Lease
from arriero.net.http_error import HttpError
from arriero.net.memory_estimate import estimate_memory, max_request_memory, too_large_when_parsed
from arriero.net.upload import read_body
from arriero_gateway import affinity, journal, routes
from arriero_gateway.catalog import Target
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
    key: bytes | None = b""
    """The hash that picks a replica: see `affinity.prefix_key`. None where nothing is cached."""
    follow_up: bool = False
    stored: bool = False
    """Whether it is for a stored response, which a replica that has yet to start cannot have."""

    def to(self, target: Target) -> Self:
        """Adapters share no prefixes, so each has its own choice of replica."""
        key = self.key and self.key + (target.adapter or "").encode()
        return replace(self, headers=self.headers | target.headers, key=key)


def _forwarded_headers(request: web.Request) -> dict[str, str]:
    received = ((name, request.headers.get(name, "")) for name in _FORWARDED)
    return {name: value for name, value in received if value and value.isascii()}


def models_request(request: web.Request) -> ProxyRequest:
    name = request.match_info.get("id")
    path = f"/v1/models/{quote(name, safe='')}" if name else "/v1/models"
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
    headers = _forwarded_headers(request) | {"Content-Type": "application/json"}
    path, model = routes.replica_path(request.path), fields.get("model")
    if path in routes.TEI_TASKS:
        model = request.match_info.get("model") or request.query.get("model") or model
    if path in routes.POOLING:
        return ProxyRequest("POST", path, headers, body, model, key=None)
    headers[journal.HEADER], stream = journal.VERSION, fields.get("stream") is True
    key, follow_up = affinity.prefix_key(fields), affinity.is_follow_up(fields)
    return ProxyRequest("POST", path, headers, body, model, stream, key, follow_up)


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
