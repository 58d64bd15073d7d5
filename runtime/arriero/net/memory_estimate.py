"""An upper estimate of the memory that a JSON body takes as objects, made without parsing it.

Delimiters inside strings count too: tool calls' arguments and schemas may be JSON in a string.
"""

from dataclasses import dataclass

from arriero.net.http_error import HttpError

DEFAULT_PAYLOAD_LIMIT = 2_000_000

_MAX_BYTES_PER_PAYLOAD_BYTE = 24
# Covers parsing, validation and the copy for a chat template. A test measures these.
_BYTES_PER_DELIMITER = {b"{": 704, b"[": 256, b":": 256, b",": 64}
_BASE_BYTES = 8 * 1024  # The overhead of any request.
_WIDEST_CHARACTER = 4  # Bytes. One emoji makes Python store a whole string this wide.
_TEXT_COPIES = 3  # The message, a template's pieces, and the prompt that they are joined into.


@dataclass(frozen=True)
class MemoryEstimate:
    peak: int
    """Bytes, until the prompt is tokenized."""
    retained: int
    """Bytes, while the request runs."""


def max_request_memory(payload_limit: int) -> int:
    """The most memory that one request may take. It also bounds how long parsing holds the GIL."""
    return _MAX_BYTES_PER_PAYLOAD_BYTE * max(payload_limit, DEFAULT_PAYLOAD_LIMIT)


def min_budget(payload_limit: int) -> int:
    """The smallest budget whose share for large requests fits the largest request."""
    return max_request_memory(payload_limit) * 4 // 3


def too_large_when_parsed(limit: int) -> HttpError:
    advice = f"The request would take over {limit} bytes once parsed; send fewer values."
    return HttpError(413, advice)


def estimate_memory(body: bytes) -> MemoryEstimate:
    narrow = body.isascii() and b"\\u" not in body
    text = len(body) * (1 if narrow else _WIDEST_CHARACTER)
    values = _BASE_BYTES + sum(
        cost * body.count(delimiter) for delimiter, cost in _BYTES_PER_DELIMITER.items()
    )
    return MemoryEstimate(len(body) + _TEXT_COPIES * text + values, text + values)
