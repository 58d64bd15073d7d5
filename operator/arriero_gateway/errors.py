"""The gateway's own errors, in OpenAI's error format."""

import json
from collections.abc import Mapping
from typing import Self

from aiohttp import web

from arriero.net.http_error import HttpError
from arriero.net.upload import ENCODINGS

_TYPES = {429: "rate_limit_error", 502: "server_error", 503: "server_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    415: {"Accept-Encoding": ENCODINGS},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class GatewayError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        error = {"message": message, "type": kind, "param": param, "code": code}
        self.body = json.dumps({"error": error}).encode()

    @classmethod
    def of(cls, rejection: HttpError) -> Self:
        code = "request_too_large" if rejection.status == 413 else None
        return cls(rejection.status, str(rejection), code)

    def response(self, headers: Mapping[str, str] | None = None) -> web.Response:
        headers = headers or _HEADERS.get(self.status)
        return web.Response(
            body=self.body, status=self.status, headers=headers, content_type="application/json"
        )

    def as_final_events(self) -> bytes:
        """The error as server-sent events, for a stream whose headers have been sent."""
        return b"data: %b\n\ndata: [DONE]\n\n" % self.body
