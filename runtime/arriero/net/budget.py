"""Shares a fixed amount of memory between requests, so that large or slow ones leave room."""

import contextlib
import time
from collections.abc import Callable, Iterator

_SMALL_BYTES = 128 * 1024  # About what a chat of 2,000 tokens takes.


class Budget:
    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self.large_share = size - size // 4
        """A large lease grows only while `used` stays within this. The rest is for small ones."""
        self._uploads: dict[Lease, tuple[float, Callable[[], None]]] = {}  # Oldest first.
        self._uploaded = 0  # The bytes leased to those uploads.

    @contextlib.contextmanager
    def lease(self) -> Iterator["Lease"]:
        lease = Lease(self)
        try:
            yield lease
        finally:
            lease.force(0)

    @contextlib.contextmanager
    def uploading(self, lease: "Lease", on_revoked: Callable[[], None]) -> Iterator[None]:
        """Within the block, the lease may be revoked for a request that finds no free memory."""
        self._uploads[lease] = time.monotonic(), on_revoked
        self._uploaded += lease.size
        try:
            yield
        finally:
            if self._uploads.pop(lease, None):
                self._uploaded -= lease.size

    def revoke_upload(self, older_than_seconds: float) -> bool:
        """Revokes the oldest upload if it is at least that old, and returns whether it did."""
        for lease, (began, _) in self._uploads.items():
            if time.monotonic() - began < older_than_seconds:
                break
            self._revoke(lease)
            return True
        return False

    def make_room(self, lease: "Lease", size: int) -> bool:
        """Returns whether `lease` can grow to `size`, revoking the oldest uploads if needed."""
        ceiling = self.size if size <= _SMALL_BYTES else self.large_share
        shortfall = self.used + size - lease.size - ceiling
        if size <= lease.size or shortfall <= 0:
            return True
        if shortfall > self._uploaded - lease.size * (lease in self._uploads):
            return False
        for other in [each for each in self._uploads if each.size and each is not lease]:
            shortfall -= other.size
            self._revoke(other)
            if shortfall <= 0:
                break
        return True

    def account(self, lease: "Lease", change: int) -> None:
        self.used += change
        self._uploaded += change * (lease in self._uploads)

    def _revoke(self, lease: "Lease") -> None:
        lease.force(0)
        self._uploads.pop(lease)[1]()


class Lease:
    """One request's share of a `Budget`, in bytes."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = 0

    def resize(self, size: int) -> bool:
        """Returns False, and changes nothing, if there is no room."""
        if room := self.budget.make_room(self, size):
            self.force(size)
        return room

    def force(self, size: int) -> None:
        """Sets the size even beyond the budget, for memory that is already allocated."""
        self.budget.account(self, size - self.size)
        self.size = size
