"""Fails the liveness probe when a watch has silently died, which kopf does not notice."""

import time
from collections.abc import Callable

# A kind, and its namespace if each has a watch of its own.
Watch = tuple[str, str | None]

_LISTS_THAT_MAY_FAIL = 5


class Liveness:
    def __init__(self, resync_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._period = resync_seconds
        self._clock = clock
        self._listed_at = clock()
        self._watched: dict[Watch, int] = {}
        self._behind: dict[Watch, tuple[int, float]] = {}  # The missed version, and since when.

    def saw_event(self, watch: Watch, version: int) -> None:
        self._watched[watch] = max(version, self._watched.get(watch, 0))
        if watch in self._behind and self._behind[watch][0] <= version:
            del self._behind[watch]

    def missed(self, watch: Watch, version: int) -> None:
        """Records that a list had a version before the watch. A healthy watch soon catches up."""
        if version > self._watched.get(watch, 0):
            self._behind.setdefault(watch, (version, self._clock()))

    def listed(self) -> None:
        self._listed_at = self._clock()

    def problem(self) -> str | None:
        now = self._clock()
        if (age := now - self._listed_at) > _LISTS_THAT_MAY_FAIL * self._period:
            return f"The cluster could not be listed for {age:.0f} seconds."
        for (kind, _), (_, since) in self._behind.items():
            if now - since > self._period:
                return f"The watch of {kind} objects has been behind for {now - since:.0f} seconds."
        return None
