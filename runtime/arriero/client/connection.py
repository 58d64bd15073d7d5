"""Streams chat completions from any OpenAI-compatible server."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import httpx2

from arriero.api_key import clean_key
from arriero.errors import ArrieroError, RequestError, Setting

Json = dict[str, Any]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Removes control characters, so that a server cannot send escape codes to the terminal."""
    return _CONTROL.sub("", text)


class Connection:
    """A thread-safe client for one model on one server."""

    def __init__(self, http: httpx2.Client, model: str | None) -> None:
        self._http = http
        self.model: str = model or _checked(http.get("/v1/models")).json()["data"][0]["id"]

    def chat(self, body: Json) -> Iterator[Json]:
        body = body | {"model": self.model, "stream": True}
        with self._http.sse("/v1/chat/completions", method="POST", json=body) as source:
            # httpx requires this header, which some servers and proxies leave out or get wrong.
            _checked(source.response).headers["Content-Type"] = "text/event-stream"
            has_events = False
            try:
                for data in filter(None, (message.data.strip() for message in source)):
                    if data == "[DONE]":
                        break
                    event = json.loads(data)
                    if event.get("error"):
                        raise RequestError(_message(event["error"]))
                    has_events = True
                    yield event
            except httpx2.SSEError as error:  # An oversized event, not a failed connection.
                raise ValueError(str(error)) from error
        if not has_events:
            raise RequestError(
                "The server's stream held no events; check that it sends server-sent events, "
                "each followed by a blank line."
            )


@contextlib.contextmanager
def connect(
    url: str, api_key: str | None, model: str | None, timeout: float | None = None
) -> Iterator[Connection]:
    """`timeout` is the longest wait for data, in seconds."""
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    key = clean_key(api_key or "")
    try:
        with httpx2.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(timeout, connect=10),
            # No keep-alive: a request would fail if the server had just closed the connection.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        ) as http:
            yield Connection(http, model)
    except (httpx2.RequestError, httpx2.InvalidURL) as error:
        raise ArrieroError(
            f"Cannot reach {base} ({error}); start `arriero serve`, or give ", Setting("url"), "."
        ) from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise not_openai(base) from error


def not_openai(server: str) -> ArrieroError:
    return ArrieroError(
        f"{server} does not answer as OpenAI's API does; check ", Setting("url"), "."
    )


def text_of(event: Json, field: str = "content") -> str:
    return "".join((choice.get("delta") or {}).get(field) or "" for choice in choices_of(event))


def choices_of(event: Json) -> list[Json]:
    return event.get("choices") or []


def _checked(response: httpx2.Response) -> httpx2.Response:
    if response.status_code != 200:
        response.read()
        try:
            reason = _message(response.json()["error"])
        except (ValueError, LookupError, TypeError):
            if response.status_code == 404:
                raise
            reason = f"The server answered with status {response.status_code}."
        raise RequestError(reason)
    return response


def _message(error: Any) -> str:
    return printable(str(error["message"] if isinstance(error, dict) else error))
