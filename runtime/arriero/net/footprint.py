"""An upper estimate of the memory that a JSON body takes as objects, made without parsing it.

Marks inside strings count too: tool calls' arguments and schemas may be JSON in a string.
"""

from dataclasses import dataclass

from arriero.net.refusal import RefusalError

DEFAULT_PAYLOAD_LIMIT = 2_000_000

_MOST_PER_PAYLOAD_BYTE = 24
# Bytes for each mark: parsed, validated, and copied for a chat template. A test holds them.
_MARKS = {b"{": 704, b"[": 256, b":": 256, b",": 64}
_OWN_BYTES = 8 * 1024  # What any request has.
_WIDEST_CHARACTER = 4  # One emoji makes Python store a whole text so.
_TEXT_COPIES = 3  # The message, a template's pieces, and the prompt that they are joined into.


@dataclass(frozen=True)
class Footprint:
    peak: int
    """Until the prompt is tokenized."""
    kept: int
    """While the request runs."""


def most_for_one(payload_limit: int) -> int:
    """Parsing holds the interpreter, so this bounds that time too."""
    return _MOST_PER_PAYLOAD_BYTE * max(payload_limit, DEFAULT_PAYLOAD_LIMIT)


def least_budget(payload_limit: int) -> int:
    """Its share for large requests holds the largest."""
    return most_for_one(payload_limit) * 4 // 3


def too_heavy(most: int) -> RefusalError:
    advice = f"The request would take over {most} bytes once parsed; send fewer values."
    return RefusalError(413, advice)


def footprint_of(body: bytes) -> Footprint:
    narrow = body.isascii() and b"\\u" not in body
    text = len(body) * (1 if narrow else _WIDEST_CHARACTER)
    values = _OWN_BYTES + sum(cost * body.count(mark) for mark, cost in _MARKS.items())
    return Footprint(len(body) + _TEXT_COPIES * text + values, text + values)
