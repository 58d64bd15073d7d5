"""The gateway's own errors, in the format of the API that was called."""

import json
from collections.abc import Mapping
from typing import Self

from aiohttp import web

from arriero.net.error_formats import ApiError, error_event, has_named_events
from arriero.net.http_error import HttpError
from arriero.net.upload import ENCODINGS
from arriero_gateway.routes import replica_path

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    415: {"Accept-Encoding": ENCODINGS},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class GatewayError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        reason: str | None = None,
    ) -> None:
        """`reason` takes the message's place in the log, if that quotes the client."""
        super().__init__(message)
        self.status = status
        self.reason = reason or message
        self._error = ApiError(status, message, code, param)

    @classmethod
    def of(cls, rejection: HttpError) -> Self:
        code = "request_too_large" if rejection.status == 413 else None
        return cls(rejection.status, str(rejection), code)

    def body(self, path: str) -> bytes:
        return json.dumps(self._error.body(replica_path(path))).encode()

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> web.Response:
        headers = headers or _HEADERS.get(self.status)
        return web.Response(
            body=self.body(path),
            status=self.status,
            headers=headers,
            content_type="application/json",
        )

    def as_final_events(self, path: str, latest: bytes) -> bytes:
        """The error as server-sent events, for a stream whose headers have been sent."""
        ending = b"" if has_named_events(path) else b"data: [DONE]\n\n"
        return error_event(self._error.body(path), path, latest) + ending
