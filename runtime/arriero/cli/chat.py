"""`arriero chat`: a terminal client for any OpenAI-compatible server."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from arriero.client.connection import Connection, connect, printable, text_of
from arriero.errors import RequestError


def run_chat(
    url: str, api_key: str | None, model: str | None, system: str | None, options: dict[str, Any]
) -> None:
    body = {name: value for name, value in options.items() if value is not None}
    with connect(url, api_key, model) as server:
        _converse(server, body, [{"role": "system", "content": system}] if system else [])


def _converse(
    server: Connection, body: dict[str, Any], system_messages: list[dict[str, str]]
) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() line editing

        print(f"Talking to {printable(server.model)}. /clear starts over; /exit or Ctrl-D quits.")
    messages = list(system_messages)
    for line in _lines("\n> " if interactive else ""):
        if line == "/clear":
            messages = list(system_messages)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        answer = ""
        try:
            with contextlib.suppress(KeyboardInterrupt):  # Ends the answer, not the chat.
                for text in map(text_of, server.chat(body | {"messages": asked})):
                    answer += text
                    print(printable(text), end="", flush=True)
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
