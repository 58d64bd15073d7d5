"""Reads values that are nearly JSON: Python's literals, and those with bare keys or odd quotes."""

import functools
import json
import re
from typing import Any

import pydantic_core

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PUNCTUATION = {"(": "[", ")": "]", "=": ":"}
_SCALAR = re.compile(r"true|false|null|-?\d[\d.eE+-]*")
_IN_STRING = re.compile(r'\\(?:x[0-9a-fA-F]{2}|.)|["\x00-\x1f]', re.DOTALL)


def parse_literal(text: str, quote: str | None = None) -> Any:
    """Raises ValueError. Within a pair of `quote`, nothing is escaped."""
    tokens: list[str] = []
    for match in _lexer(quote).finditer(text):
        token = match[0]
        if match.lastgroup == "raw":
            token = json.dumps(match["raw"])
        elif match.lastgroup == "quoted":
            token = f'"{_IN_STRING.sub(_as_json_escape, token[1:-1])}"'
        elif match.lastgroup == "key":
            token = json.dumps(token.strip())
        elif match.lastgroup == "word":
            token = _CONSTANTS.get(token, token)
            if not _SCALAR.fullmatch(token):
                raise ValueError("not a literal")
        token = _PUNCTUATION.get(token, token)
        if token in ("]", "}") and tokens[-1:] == [","]:
            tokens.pop()
        tokens.append(token)
    value = pydantic_core.from_json(" ".join(tokens), allow_inf_nan=False)
    json.dumps(value, allow_nan=False)  # 1e999 is valid JSON, and cannot be written again.
    return value


@functools.cache
def _lexer(quote: str | None) -> re.Pattern[str]:
    raw = f"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}|" if quote else ""
    return re.compile(
        rf"""{raw}(?P<quoted>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|[\[\]{{}}(),:=]"""
        r"""|(?P<key>[^\[\]{}(),:=\s][^\[\]{}(),:=]*+(?=[:=]))|(?P<word>[^\[\]{}(),:=\s]++)""",
        re.DOTALL,
    )


def _as_json_escape(match: re.Match[str]) -> str:
    found = match[0]
    if len(found) == 4:
        return f"\\u00{found[2:]}"
    if len(found) == 2 and found[1] in '"\\/bfnrtu':
        return found
    return json.dumps("'" if found == "\\'" else found)[1:-1]
