"""One HTTP request's share of the memory for requests, from its body to its reply."""

from contextvars import ContextVar

from arriero.errors import OverloadedError
from arriero.net.budget import Lease
from arriero.net.footprint import Footprint, footprint_of, too_heavy

_BYTES_PER_TOKEN = 48  # An integer, and its place in two lists.
_HEAVY_BYTES = 512 * 1024  # Parsing this much may take 10 ms.


class Allowance:
    def __init__(self, lease: Lease, most: int) -> None:
        self.lease = lease
        self._most = min(most, lease.budget.large_share)
        self._footprint = Footprint(0, 0)

    @property
    def is_heavy(self) -> bool:
        return self._footprint.peak > _HEAVY_BYTES

    def cover_body(self, body: bytes) -> None:
        self._footprint = footprint_of(body)
        self._resize(self._footprint.peak)

    def cover_tokens(self, count: int) -> None:
        self.cover(_BYTES_PER_TOKEN * count)

    def cover(self, size: int) -> None:
        self._resize(self.lease.size + size)

    def settle(self) -> None:
        """The body's bytes and the prompt's text are gone."""
        self.lease.force(self.lease.size - self._footprint.peak + self._footprint.kept)
        self._footprint = Footprint(self._footprint.kept, self._footprint.kept)

    def cover_reply(self, size: int) -> None:
        self.lease.force(self.lease.size + size)

    def _resize(self, size: int) -> None:
        if size > self._most:
            raise too_heavy(self._most)
        if not self.lease.resize(size):
            raise OverloadedError("Model is overloaded: the memory for requests is taken; retry.")


current_allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)
"""Of the request that this task serves, so that whatever tokenizes for it is counted."""
