"""Decides a model's replica count: it scales up at once, and down after a stabilization window.

Every gateway pod scrapes the same replicas and decides independently. Its history can only delay
its own scale-down, and never undoes another's, so the count does not flap.
"""

import math
from collections import deque
from dataclasses import dataclass

from arriero_operator.api.spec import Autoscaling

_SAMPLES = 5  # Load is averaged over this many readings, so one burst does not start a pod.


@dataclass(frozen=True)
class LoadReading:
    load: float
    """Requests that are running or waiting at a replica, or held in the gateway."""
    active: bool
    """Whether any work was done since the last reading."""
    complete: bool
    """Whether there are ready replicas, and all of them answered."""


class ScalingPolicy:
    def __init__(self) -> None:
        self._loads: deque[float] = deque(maxlen=_SAMPLES)
        # (Time, count) with decreasing counts, so the first is the maximum over the window.
        self._recommendations: deque[tuple[float, int]] = deque()
        self._previous_count = 0

    def decide(self, now: float, limits: Autoscaling, current: int, reading: LoadReading) -> int:
        self._loads.append(reading.load)
        mean = sum(self._loads) / _SAMPLES
        desired = max(math.ceil(mean / limits.target_concurrency), int(reading.active))
        # A pod that is still loading, or was only just added, does not count as idle.
        hold_current = not reading.complete or current > self._previous_count
        self._previous_count, recommended = current, max(desired, current * hold_current)
        while self._recommendations and self._recommendations[-1][1] <= recommended:
            self._recommendations.pop()
        self._recommendations.append((now, recommended))
        while self._recommendations[0][0] < now - limits.idle_seconds:
            self._recommendations.popleft()
        return limits.clamp(max(desired, min(current, self._recommendations[0][1])))
