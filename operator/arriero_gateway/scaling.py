"""Decides how many replicas a model should have: more at once, and fewer only after a while.

Every gateway measures the same pods and decides alone. A gateway's memory can only delay its own
step down, never undo another's, so they do not fight.
"""

import math
from collections import deque
from dataclasses import dataclass

from arriero_operator.api.spec import Autoscaling

_SAMPLES = 5  # Load is their mean, so that one burst does not start a pod.


@dataclass(frozen=True)
class Reading:
    load: float
    """Requests that run, wait at a replica, or are held."""
    active: bool
    """Whether any work was done since the last reading."""
    complete: bool
    """Whether there are ready replicas, and all of them answered."""


class Policy:
    def __init__(self) -> None:
        self._loads: deque[float] = deque(maxlen=_SAMPLES)
        self._needs: deque[tuple[float, int]] = deque()  # Later is less, so the first is the most.
        self._last_seen = 0

    def decide(self, now: float, limits: Autoscaling, current: int, reading: Reading) -> int:
        self._loads.append(reading.load)
        mean = sum(self._loads) / _SAMPLES
        need = max(math.ceil(mean / limits.target_concurrency), int(reading.active))
        # A pod that is still loading is not idle, and nor is one that was only just asked for.
        unproven = not reading.complete or current > self._last_seen
        self._last_seen, kept = current, max(need, current * unproven)
        while self._needs and self._needs[-1][1] <= kept:
            self._needs.pop()
        self._needs.append((now, kept))
        while self._needs[0][0] < now - limits.idle_seconds:
            self._needs.popleft()
        return limits.clamp(max(need, min(current, self._needs[0][1])))
