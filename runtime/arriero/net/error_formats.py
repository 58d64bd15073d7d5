"""How each API but TGI's writes an error. A replica and the gateway must write it alike."""

import json
from dataclasses import dataclass
from typing import Any

THREAD_UNSUPPORTED = "thread_unsupported_request"
"""The one code of ours that Anthropic's SDK acts on: it sends the whole conversation instead."""

NO_INPUTS = "no_inputs"
TEI_PATHS = ("/embed", "/rerank")
"""The routes of Text Embeddings Inference."""

_COHERE_PATHS = ("/v1/rerank", "/v2/rerank")
_TEI_TYPES = {424: "backend", 429: "overloaded", 503: "unhealthy"}
_MESSAGES, _RESPONSES = "/v1/messages", "/v1/responses"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


@dataclass(frozen=True)
class ApiError:
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def body(self, path: str) -> dict[str, Any]:
        """In the format of the path's API, and otherwise in OpenAI's."""
        if path in TEI_PATHS:
            other = "backend" if self.status >= 500 else "validation"
            kind = "empty" if self.code == NO_INPUTS else _TEI_TYPES.get(self.status, other)
            return {"error": self.message, "error_type": kind}
        kind = "invalid_request_error"
        if f"{path}/".startswith(f"{_MESSAGES}/"):
            kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else kind)
            error: dict[str, Any] = {"type": kind, "message": self.message}
            if self.code == THREAD_UNSUPPORTED:
                error["details"] = {"error_code": self.code}
            return {"type": "error", "error": error}
        if self.status >= 500 or self.status == 429:
            kind = "rate_limit_error" if self.status == 429 else "server_error"
        details = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        if path in _COHERE_PATHS:  # Cohere's clients read the first, and vLLM's the second.
            return {"message": self.message, "error": details}
        return {"error": details}


def has_api_errors(path: str) -> bool:
    """Whether `ApiError` writes the path's errors. The other paths are TGI's."""
    return path.startswith(("/v1/", "/v2/")) or path in TEI_PATHS


def error_event(body: dict[str, Any], path: str, latest: bytes) -> bytes:
    """An error's `body` as a server-sent event. `latest` has the stream's last event, if any."""
    if path == _RESPONSES:
        # The API has the details at the top level, but OpenAI's SDK raises only on an `error` key.
        details = body["error"]
        code, number = details["code"] or details["type"], _next_sequence_number(latest)
        body = details | {"type": "error", "code": code, "sequence_number": number} | body
    name = b"event: error\n" if has_named_events(path) else b""
    return b"%bdata: %b\n\n" % (name, json.dumps(body, separators=(",", ":")).encode())


def has_named_events(path: str) -> bool:
    """Such a stream has an `event:` line before each `data:` line, and no [DONE] at its end."""
    return path in (_MESSAGES, _RESPONSES)


def _next_sequence_number(events: bytes) -> int:
    data = events.rpartition(b"\ndata: ")[2].partition(b"\n")[0]
    try:
        return int(json.loads(data)["sequence_number"]) + 1
    except (ValueError, LookupError, TypeError):
        return 0
