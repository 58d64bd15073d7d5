"""Maps errors to HTTP responses, in OpenAI's format under /v1 and in TGI's elsewhere."""

import logging
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from arriero import errors
from arriero.api.metrics import FailureKind
from arriero.api.prompts import PromptOverflowError
from arriero.net.http_error import HttpError
from arriero.net.upload import ENCODINGS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Kind:
    metric: FailureKind
    openai_status: int
    openai_type: str
    tgi_status: int
    tgi_type: str
    tgi_prefix: str = ""
    headers: dict[str, str] = field(default_factory=dict)


_INVALID, _SERVER = "invalid_request_error", "server_error"
_RETRY = {"Retry-After": "1"}
_KINDS: dict[type, _Kind] = {
    errors.ChatTemplateError: _Kind("template", 400, _INVALID, 422, "template_error"),
    errors.RequestError: _Kind(
        "validation", 400, _INVALID, 422, "validation", "Input validation error: "
    ),
    errors.OverloadedError: _Kind(
        "overloaded", 429, "rate_limit_error", 429, "overloaded", headers=_RETRY
    ),
    # Closing the connection sends the retry to another replica.
    errors.UnavailableError: _Kind(
        "generation", 503, _SERVER, 503, "unavailable", headers=_RETRY | {"Connection": "close"}
    ),
    errors.GenerationError: _Kind(
        "generation", 500, _SERVER, 424, "generation", "Request failed during generation: "
    ),
    Exception: _Kind("generation", 500, _SERVER, 500, "incomplete_generation"),
}
_CODES = {401: "invalid_api_key", 413: "request_too_large"}
_HEADERS = {408: {"Connection": "close"}, 415: {"Accept-Encoding": ENCODINGS}}


@dataclass(frozen=True)
class Failure:
    """An error as the client and the metrics see it."""

    status: int
    body: dict[str, Any]
    headers: dict[str, str]
    metric: FailureKind

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


def describe(error: Exception, path: str) -> Failure:
    message, code = str(error), None
    if isinstance(error, HttpError) and error.status == 429:
        error = errors.OverloadedError(message)
    elif isinstance(error, HttpError):
        error = HTTPException(error.status, message, _HEADERS.get(error.status))
    if isinstance(error, HTTPException):
        status, message, code = error.status_code, error.detail, _CODES.get(error.status_code)
        headers = dict(error.headers or {})
        kind = _Kind("validation", status, _INVALID, status, code or "validation", headers=headers)
    else:
        kind = next(_KINDS[base] for base in type(error).__mro__ if base in _KINDS)
        if not isinstance(error, errors.ArrieroError):
            log.error("A request has failed", exc_info=error)
            message = "An internal error has occurred; the server's log has the cause."

    too_long = error if isinstance(error, errors.PromptTooLongError) else None
    if path.startswith("/v1/"):
        details = {
            "message": message,
            "type": kind.openai_type,
            "param": getattr(error, "param", None),
            "code": "context_length_exceeded" if too_long else code,
        }
        return Failure(kind.openai_status, {"error": details}, kind.headers, kind.metric)
    if too_long:  # TGI's clients match this text.
        given = (
            f"at least {too_long.tokens}"
            if isinstance(error, PromptOverflowError)
            else too_long.tokens
        )
        message = f"`inputs` must have less than {too_long.limit} tokens. Given: {given}"
    body = {"error": kind.tgi_prefix + message, "error_type": kind.tgi_type}
    return Failure(kind.tgi_status, body, kind.headers, kind.metric)
