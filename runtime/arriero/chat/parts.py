"""The parts that a reply is split into as it streams."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(slots=True)
class Thought:
    text: str


@dataclass(slots=True)
class Content:
    text: str


@dataclass(slots=True)
class ToolCallDelta:
    """The next part of a call. Nothing else comes between the parts of one call."""

    index: int
    """The call's position among the reply's calls."""
    name: str | None
    """Set only in a call's first delta."""
    arguments: str
    """JSON text to append. A call that is cut short, or badly written, never becomes valid."""


Part = Thought | Content | ToolCallDelta


def joined(parts: Iterable[Part]) -> list[Part]:
    """Joins each run of thoughts, of content, and of one call's deltas into one part."""
    result: list[Part] = []
    for _, group in itertools.groupby(parts, lambda part: getattr(part, "index", type(part))):
        run = list(group)
        text = "".join([p.arguments if isinstance(p, ToolCallDelta) else p.text for p in run])
        first = run[0]
        if isinstance(first, ToolCallDelta):
            result.append(ToolCallDelta(first.index, first.name, text))
        else:
            result.append(type(first)(text))
    return result
