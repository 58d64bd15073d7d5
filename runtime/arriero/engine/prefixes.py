"""Compares prefixes, and keeps those that have left the KV cache in host memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

_MAX_PREFIXES = 1024  # Each new request is compared with all of them.

T = TypeVar("T")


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


def longest_prefix(
    tokens: list[int], candidates: Iterable[tuple[T, list[int], int]]
) -> tuple[T | None, int]:
    """Each candidate has a name, its tokens and a limit. The first of the best, and its length."""
    best, longest = None, 0
    for name, held, limit in candidates:
        # One token rules out most, however long the system prompt that they all share.
        if limit <= longest or held[longest : longest + 1] != tokens[longest : longest + 1]:
            continue
        if (length := common_prefix(tokens, held, limit)) > longest:
            best, longest = name, length
    return best, longest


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
        return longest_prefix(tokens, ((saved, saved.tokens, limit) for saved in self._saved))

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
