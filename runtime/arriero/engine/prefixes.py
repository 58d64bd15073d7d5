"""Compares prefixes, and keeps those that have left the KV cache in host memory."""

from dataclasses import dataclass

_MAX_PREFIXES = 1024  # Each new request is compared with all of them.


def common_prefix(first: list[int], second: list[int], limit: int) -> int:
    """The length of the common prefix, up to `limit`. Slices are compared at C speed."""
    limit = min(limit, len(first), len(second))
    length, stride = 0, 8
    while stride and length < limit:
        end = min(length + stride, limit)
        if first[length:end] == second[length:end]:
            length, stride = end, stride * 2
        else:
            limit, stride = end - 1, (end - length) // 2
    return length


@dataclass(eq=False)
class Saved:
    tokens: list[int]
    kv: object
    """As `Backend.save` gave it."""


class HostCache:
    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.tokens = 0
        self._saved: dict[Saved, None] = {}  # An ordered set, least recently used first.

    def best(self, tokens: list[int], limit: int) -> tuple[Saved | None, int]:
        """What holds most of `tokens[:limit]`, and how much of it."""
        best, longest = None, 0
        for saved in self._saved:
            length = common_prefix(tokens, saved.tokens, limit)
            if length > longest:
                best, longest = saved, length
        return best, longest

    def make_room(self, tokens: list[int]) -> None:
        """Comes before `add`, so that the bound holds while the copy is made."""
        for saved in [s for s in self._saved if tokens[: len(s.tokens)] == s.tokens]:
            self.remove(saved)  # An earlier turn of the same conversation.
        while self.tokens + len(tokens) > self.capacity_tokens or len(self._saved) >= _MAX_PREFIXES:
            self.remove(next(iter(self._saved)))

    def add(self, saved: Saved) -> None:
        self._saved[saved] = None
        self.tokens += len(saved.tokens)

    def remove(self, saved: Saved) -> None:
        del self._saved[saved]
        self.tokens -= len(saved.tokens)
