"""Maps errors to HTTP responses, in the format of the route's API. The default is TGI's."""

import logging
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from arriero import errors
from arriero.api.lora import errors as lora
from arriero.api.metrics import FailureKind
from arriero.api.pooling.errors import PoolingRequestError
from arriero.api.prompts import PromptOverflowError
from arriero.net.adapter_headers import FAILED, LOADING, MISSING, PHASE_HEADER
from arriero.net.error_formats import TEI_PATHS, ApiError, has_api_errors
from arriero.net.http_error import HttpError
from arriero.net.upload import ENCODINGS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Kind:
    metric: FailureKind
    v1_status: int
    tgi_status: int
    tgi_type: str
    tgi_prefix: str = ""
    headers: dict[str, str] = field(default_factory=dict)


_RETRY = {"Retry-After": "1"}
_KINDS: dict[type, _Kind] = {
    errors.ChatTemplateError: _Kind("template", 400, 422, "template_error"),
    errors.RequestError: _Kind("validation", 400, 422, "validation", "Input validation error: "),
    errors.OverloadedError: _Kind("overloaded", 429, 429, "overloaded", headers=_RETRY),
    # Closing the connection sends the retry to another replica.
    errors.UnavailableError: _Kind(
        "generation", 503, 503, "unavailable", headers=_RETRY | {"Connection": "close"}
    ),
    errors.GenerationError: _Kind(
        "generation", 500, 424, "generation", "Request failed during generation: "
    ),
    lora.UnknownModelError: _Kind(
        "validation", 404, 404, "model_not_found", headers={PHASE_HEADER: MISSING}
    ),
    lora.AdapterLoadingError: _Kind(
        "overloaded", 503, 503, "adapter_loading", headers=_RETRY | {PHASE_HEADER: LOADING}
    ),
    lora.AdapterFailedError: _Kind(
        "generation", 424, 424, "adapter_failed", headers={PHASE_HEADER: FAILED}
    ),
    Exception: _Kind("generation", 500, 500, "incomplete_generation"),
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
        kind = _Kind("validation", status, status, code or "validation", headers=headers)
    else:
        kind = next(_KINDS[base] for base in type(error).__mro__ if base in _KINDS)
        if not isinstance(error, errors.ArrieroError):
            log.error("A request has failed", exc_info=error)
            message = "An internal error has occurred; the server's log has the cause."

    if has_api_errors(path):
        status, param = kind.v1_status, None
        if isinstance(error, errors.RequestError):
            status, code, param = error.status, error.code, error.param
        if path in TEI_PATHS:
            status = error.tei_status if isinstance(error, PoolingRequestError) else kind.tgi_status
        details = ApiError(status, message, code, param)
        return Failure(status, details.body(path), kind.headers, kind.metric)
    if isinstance(error, errors.PromptTooLongError):  # TGI's clients match this text.
        given = (
            f"at least {error.tokens}" if isinstance(error, PromptOverflowError) else error.tokens
        )
        message = f"`inputs` must have less than {error.limit} tokens. Given: {given}"
    body = {"error": kind.tgi_prefix + message, "error_type": kind.tgi_type}
    return Failure(kind.tgi_status, body, kind.headers, kind.metric)
