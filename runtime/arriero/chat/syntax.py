"""How a model writes thoughts and calls. The parser, the grammar and the prompt all follow it."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from arriero.chat.markup import SLOT

Start = Literal["undecided", "thinking", "answering", "continuing"]
"""Where the prompt leaves the reply: free to think, in its thoughts, past them, or in mid-text."""


@dataclass(frozen=True)
class Thoughts:
    opening: str
    closing: str
    hold_calls: bool = False
    """Whether real calls are made before `closing`. Otherwise a call in thoughts is a draft."""


@dataclass(frozen=True)
class Envelope:
    """A call is one JSON object: {"name": "tide", "arguments": {"port": "Vigo"}}."""

    name_key: str = "name"
    arguments_key: str = "arguments"


@dataclass(frozen=True)
class JsonArguments:
    """The name is followed by a JSON object."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument is in tags, and its value is not quoted: <key>port</key><value>Vigo</value>."""

    before_key: str
    before_string: str
    before_value: str
    """Between a key and a value that is no string. Most formats make no difference."""
    after_value: str


@dataclass(frozen=True)
class LiteralArguments:
    """As in a programming language: (port="Vigo", days=2)."""

    brackets: str
    assignment: str
    comma: str
    quote: str | None = None
    """A string delimiter within which nothing is escaped. None means Python's strings."""


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `opening CALL (separator CALL)* closing`.

    A CALL is an envelope, or `NAME after_name ARGUMENTS`.
    """

    opening: str
    body: Envelope | JsonArguments | TaggedArguments | LiteralArguments
    closing: str = ""
    separator: str | None = None
    """None if the model makes one call in a turn."""
    after_name: str = ""
    leads: bool = False
    """Whether it counts only where no text precedes it, as its opening could be ordinary text."""

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """The text of calls, each a name and its arguments. `...` stands for any arguments."""
        separator = self.separator or f"{self.closing}\n{self.opening}"
        written = separator.join(self._call(name, arguments) for name, arguments in calls)
        return f"{self.opening}{written}{self.closing}"

    def _call(self, name: str, arguments: Any) -> str:
        body, head = self.body, name + self.after_name.replace(SLOT, "0")
        if isinstance(body, Envelope | JsonArguments):
            text = "{...}" if arguments is ... else _json(arguments)
            if isinstance(body, JsonArguments):
                return head + text
            return f'{{"{body.name_key}": {_json(name)}, "{body.arguments_key}": {text}}}'
        items = ({"parameter": "value"} if arguments is ... else arguments).items()
        if isinstance(body, TaggedArguments):
            values = (
                (
                    key,
                    body.before_string + v if isinstance(v, str) else body.before_value + _json(v),
                )
                for key, v in items
            )
            return head + "".join(f"{body.before_key}{k}{v}{body.after_value}" for k, v in values)
        quote = body.quote
        values = (
            (key, quote + v + quote if quote and isinstance(v, str) else _json(v))
            for key, v in items
        )
        members = body.comma.join(key + body.assignment + value for key, value in values)
        return head + body.brackets[0] + members + body.brackets[1]


@dataclass(frozen=True)
class ReplySyntax:
    thoughts: Thoughts | None = None
    calls: tuple[CallSyntax, ...] = ()
    """The model's own ways to call. A forced call takes the first."""
    content_openings: tuple[str, ...] = ()
    section_break: str | None = None
    """After this, thoughts and content may open again."""
    endings: tuple[str, ...] = ()
    """The tags that may stand between content and the end token, in order."""

    def markup(self) -> Iterator[str]:
        """Every piece of text that it is made of."""
        return _strings(dataclasses.astuple(self))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings(item)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
