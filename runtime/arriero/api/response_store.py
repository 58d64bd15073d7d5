"""What later requests may refer to by id, in memory that is bounded in bytes, count and age."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal, NamedTuple

from arriero.units import MIB

Kind = Literal["response", "history", "item"]

MAX_ENTRIES = 16_384
MAX_IDLE_SECONDS = 24 * 3600
_ENTRY_BYTES = 512  # An entry's key, its tuple and its place in the dict.


def store_bytes(on_cpu: bool) -> int:
    """Small enough for the margin of a pod's memory request."""
    return (8 if on_cpu else 64) * MIB


class _Entry(NamedTuple):
    response_id: str
    data: bytes
    used: float


class ResponseStore:
    """Drops the least recently used entry first. Use it only on the event loop.

    A response's items and history are entries of their own, so that a conversation which goes on
    keeps only what it refers to. They are bytes, whose size is exact.
    """

    def __init__(self, size: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.used = 0
        self._size = size
        self._clock = clock
        self._entries: OrderedDict[tuple[Kind, str], _Entry] = OrderedDict()

    def put(self, kind: Kind, id: str, response_id: str, data: bytes) -> None:
        self._drop((kind, id))
        if len(data) <= self._size // 4:  # One request must not displace all the others.
            self._entries[kind, id] = _Entry(response_id, data, self._clock())
            self.used += len(data) + _ENTRY_BYTES
        self._trim()

    def get(self, kind: Kind, id: str) -> bytes | None:
        self._trim()
        if (entry := self._entries.pop((kind, id), None)) is None:
            return None
        self._entries[kind, id] = entry._replace(used=self._clock())
        return entry.data

    def delete(self, response_id: str) -> bool:
        """Drops all that is left of a response, and returns whether there was anything."""
        self._trim()
        keys = [key for key, entry in self._entries.items() if entry.response_id == response_id]
        for key in keys:
            self._drop(key)
        return bool(keys)

    def _drop(self, key: tuple[Kind, str]) -> None:
        if entry := self._entries.pop(key, None):
            self.used -= len(entry.data) + _ENTRY_BYTES

    def _trim(self) -> None:
        stale = self._clock() - MAX_IDLE_SECONDS
        while self._entries:
            key, oldest = next(iter(self._entries.items()))
            fits = self.used <= self._size and len(self._entries) <= MAX_ENTRIES
            if fits and oldest.used > stale:
                break
            self._drop(key)
