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


class HostCache:
    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.tokens = 0
        self.index = PrefixIndex[HostEntry]()
        self._entries: OrderedDict[HostEntry, None] = OrderedDict()  # Least recently used first.

    def evict_for(self, key: PrefixKey) -> None:
        """Call this before copying the KV for `add`, so that memory stays within the capacity."""
        for entry in self.index.prefixes_of(key):
            self.remove(entry)  # An earlier turn of the same conversation.
        while (
            self.tokens + key.length > self.capacity_tokens or len(self._entries) >= _MAX_PREFIXES
        ):
            self.remove(next(iter(self._entries)))

    def add(self, key: PrefixKey, kv: object) -> None:
        entry = HostEntry(key.length, kv)
        self._entries[entry] = None
        self.index.put(entry, key, entry.length)
        self.tokens += entry.length

    def remove(self, entry: HostEntry) -> None:
        del self._entries[entry]
        self.index.remove(entry)
        self.tokens -= entry.length
