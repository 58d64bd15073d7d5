"""Keeps prefixes that have left the KV cache in host memory."""

from collections import OrderedDict
from dataclasses import dataclass

from arriero.engine.prefix_index import PrefixIndex, PrefixKey

_MAX_PREFIXES = 16384  # Each may be a memory mapping, of which Linux allows 65,530.


@dataclass(eq=False)
class HostEntry:
    length: int
    kv: object
    """What `SupportsHostCache.save` returned."""
    note: object = None
    """What the KV cache's manager wants back with it."""


class HostCache:
    def __init__(self, capacity_tokens: int, state_tokens: int = 0) -> None:
        """Each entry counts as `state_tokens` more than its length."""
        self._state_tokens = state_tokens
        self.capacity_tokens = capacity_tokens
        self.tokens = 0
        self.index = PrefixIndex[HostEntry]()
        self._entries: OrderedDict[HostEntry, None] = OrderedDict()  # Least recently used first.

    def fits(self, length: int) -> bool:
        return length + self._state_tokens <= self.capacity_tokens

    def evict_for(self, key: PrefixKey) -> None:
        """Call this before copying the KV for `add`, so that memory stays within the capacity."""
        for entry in self.index.prefixes_of(key):
            self.remove(entry)  # An earlier turn of the same conversation.
        self.make_room(key.length)

    def make_room(self, length: int) -> None:
        while not self.fits(self.tokens + length) or len(self._entries) >= _MAX_PREFIXES:
            self.remove(next(iter(self._entries)))

    def add(self, key: PrefixKey, kv: object, note: object = None) -> None:
        entry = HostEntry(key.length, kv, note)
        self._entries[entry] = None
        self.index.put(entry, key, entry.length)
        self.tokens += entry.length + self._state_tokens

    def remove(self, entry: HostEntry) -> None:
        del self._entries[entry]
        self.index.remove(entry)
        self.tokens -= entry.length + self._state_tokens
