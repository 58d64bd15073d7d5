"""Writes markup as expressions and rules in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from arriero.chat.markup import SLOT, words

ANY = "(?s:.*)"
BOUNDED_SPACE = r"[ \n]{0,4}"  # Or a model could pad its reply until the token limit.
GAP = f"/{BOUNDED_SPACE}/"
_SPACE = r"[ \t\r\n]*"
_ID = "/[A-Za-z0-9]{1,16}/"


class Rules:
    """A grammar's rules, and the JSON Schemas in them."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.schemas: list[Any] = []
        self._names: dict[str, str] = {}

    def add(self, expression: str, lazy: bool = False) -> str:
        """Returns its name. A lazy rule is one lexeme, which ends as soon as it matches."""
        definition = f"{'[lazy]' * lazy}: {expression}"
        if definition not in self._names:
            self._names[definition] = name = f"rule_{len(self._names)}"
            self.lines.append(name + definition)
        return self._names[definition]


def literal(markup: str) -> str:
    return f" {_ID} ".join(json.dumps(text, ensure_ascii=False) for text in markup.split(SLOT))


def pattern(markup: str, space: str = _SPACE) -> str:
    """A regular expression for this markup. By default, for all that the parser takes for it."""
    return "".join(space + escaped(word) for word in words(markup))


def escaped(text: str) -> str:
    return re.sub(r"[^\w]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)
