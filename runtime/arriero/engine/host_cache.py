"""Keeps prefixes that have left the KV cache in host memory."""

from collections import OrderedDict
from dataclasses import dataclass

from arriero.engine.prefix_index import PrefixIndex, PrefixKey

_MAX_PREFIXES = 16384  # Each may be a memory mapping, of which Linux allows 65,530.


@dataclass(eq=False)
class Saved:
    length: int
    kv: object
    """As `Backend.save` gave it."""


class HostCache:
    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.tokens = 0
        self.index = PrefixIndex[Saved]()
        self._saved: OrderedDict[Saved, None] = OrderedDict()  # Least recently used first.

    def make_room(self, key: PrefixKey) -> None:
        """Comes before `add`, so that the bound holds while the copy is made."""
        for saved in self.index.within(key):
            self.remove(saved)  # An earlier turn of the same conversation.
        while self.tokens + key.length > self.capacity_tokens or len(self._saved) >= _MAX_PREFIXES:
            self.remove(next(iter(self._saved)))

    def add(self, key: PrefixKey, kv: object) -> None:
        saved = Saved(key.length, kv)
        self._saved[saved] = None
        self.index.put(saved, key, saved.length)
        self.tokens += saved.length

    def remove(self, saved: Saved) -> None:
        del self._saved[saved]
        self.index.remove(saved)
        self.tokens -= saved.length
