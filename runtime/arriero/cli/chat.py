"""`arriero chat`: a terminal client for any OpenAI-style server."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import httpx2

from arriero.errors import ArrieroError, RequestError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model must not steer the terminal.


def run_chat(
    url: str, api_key: str | None, model: str | None, system: str | None, options: dict[str, Any]
) -> None:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
    try:
        timeout = httpx2.Timeout(None, connect=10)
        with httpx2.Client(base_url=base, headers=headers, timeout=timeout) as client:
            model = model or _checked(client.get("/v1/models")).json()["data"][0]["id"]
            body = {"model": model, "stream": True}
            body |= {name: value for name, value in options.items() if value is not None}
            _converse(client, body, [{"role": "system", "content": system}] if system else [])
    except (httpx2.RequestError, httpx2.InvalidURL) as error:
        raise ArrieroError(
            f"Cannot reach {base} ({error}); start `arriero serve`, or give --url."
        ) from error
    except (ValueError, LookupError, TypeError) as error:
        raise ArrieroError(f"{base} does not answer as OpenAI's API does; check --url.") from error


def _converse(client: httpx2.Client, body: dict[str, Any], opening: list[dict[str, str]]) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() line editing

        print(f"Talking to {body['model']}. /clear starts afresh; /exit or Ctrl-D leaves.")
    messages = list(opening)
    for line in _lines("\n> " if interactive else ""):
        if line == "/clear":
            messages = list(opening)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        answer = ""
        try:
            with contextlib.suppress(KeyboardInterrupt):  # Ends the answer, not the chat.
                for text in _stream(client, body | {"messages": asked}):
                    answer += text
                    print(_CONTROL.sub("", text), end="", flush=True)
        except RequestError as error:
            if not interactive:
                raise
            print(f"error: {error}", file=sys.stderr)
        else:
            print()
            messages = [*asked, {"role": "assistant", "content": answer}]


def _lines(prompt: str) -> Iterator[str]:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input(prompt).removeprefix("\ufeff").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _stream(client: httpx2.Client, body: dict[str, Any]) -> Iterator[str]:
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        pending = b""
        # Not iter_lines, which also breaks at Unicode's line separators inside a string.
        for block in _checked(response).iter_bytes():
            *lines, pending = (pending + block).split(b"\n")
            for line in lines:
                data = line.removeprefix(b"data:").strip()
                if line.startswith(b"data:") and data != b"[DONE]":
                    event = json.loads(data)
                    if "error" in event:
                        raise RequestError(_message(event["error"]))
                    yield "".join(c["delta"].get("content") or "" for c in event["choices"])


def _checked(response: httpx2.Response) -> httpx2.Response:
    if response.status_code != 200:
        response.read()
        raise RequestError(_message(response.json()["error"]))
    return response


def _message(error: Any) -> str:
    return _CONTROL.sub("", str(error["message"] if isinstance(error, dict) else error))
