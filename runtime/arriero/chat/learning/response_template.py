"""Reads the response template that a model may ship for transformers, in tokenizer_config.json.

Its anchors may be any regular expressions. Those that are fixed text around a name are used.
"""

import re
from typing import Any

from arriero.chat.markup import words
from arriero.chat.syntax import (
    CallSyntax,
    Envelope,
    JsonArguments,
    LiteralArguments,
    ReplySyntax,
    TaggedArguments,
    Thoughts,
)

_GROUP = re.compile(r"\(\?P<\w+>(?:\\.|[^()\\])*\)")
_SPACE = re.compile(r"\\[sn][*+?]")
_FIXED_TEXT = re.compile(r"(?:\\[^\w]|\\n|[^\\.^$*+?{}\[\]|()])*")


def shipped_syntax(template: dict[str, Any] | None) -> ReplySyntax:
    fields = _mapping(_mapping(template).get("fields"))
    names = ("reasoning_content", "thinking", "reasoning")
    field = next((_mapping(fields[name]) for name in names if name in fields), {})
    opening, closing = _anchor(field, "open"), _anchor(field, "close")
    usable = len(opening) == len(closing) == 1 and words(opening[0]) and words(closing[0])
    thoughts = Thoughts(opening[0].strip(), closing[0].strip()) if usable else None
    calls = _calls(_mapping(fields.get("tool_calls")))
    return ReplySyntax(thoughts, (calls,) if calls else ())


def _calls(field: dict[str, Any]) -> CallSyntax | None:
    opening, closings = _anchor(field, "open"), _anchor(field, "close")
    if not (opening and words(opening[0]) and len(opening) <= 2 and len(closings) == 1):
        return None
    kind, options = field.get("content"), _mapping(field.get("content_args"))
    delimiters = options.get("string_delims")
    body: Envelope | JsonArguments | TaggedArguments | LiteralArguments
    if kind == "json" and len(opening) == 1:
        body = Envelope()
    elif kind == "json" and not delimiters:
        body = JsonArguments()
    elif kind == "json":
        match delimiters:
            case [[str(quote), same]] if quote and quote == same:
                body = LiteralArguments("{}", ":", ",", quote)
            case _:
                return None
    else:
        tags = _fixed_texts(options.get("tag_pattern"))
        if len(opening) == 1 or len(tags) != 3 or not all(map(words, tags)):
            return None
        body = TaggedArguments(tags[0], tags[1], tags[1], tags[2])
    first, closing = opening[0].lstrip(), closings[0]
    separator = closing + opening[0] if field.get("repeats") else None
    return CallSyntax(first, body, closing, separator, "".join(opening[1:]))


def _anchor(field: dict[str, Any], key: str) -> list[str]:
    """Its fixed texts, around any named groups. Empty if it cannot be used."""
    match field.get(key):
        case str(text) | [str(text), *_]:
            return [text]
    return _fixed_texts(field.get(f"{key}_pattern"))


def _fixed_texts(pattern: object) -> list[str]:
    if not isinstance(pattern, str):
        return []
    texts = _GROUP.split(_SPACE.sub("\n", pattern))
    if not all(map(_FIXED_TEXT.fullmatch, texts)):
        return []
    return [re.sub(r"\\(.)", lambda m: "\n" if m[1] == "n" else m[1], text) for text in texts]


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
