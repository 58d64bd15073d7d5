"""One request's inputs, and its results as they come."""

import bisect
import time
from array import array
from collections.abc import Sequence
from typing import TypeAlias

from arriero.model.pooling.config import Encoding

Vector: TypeAlias = "array[float]"


class Job:
    """Once it is submitted, only the engine's thread changes it."""

    def __init__(self, inputs: Sequence[Encoding], priority: int = 0) -> None:
        self.inputs = inputs
        self.priority = priority
        """A lower value goes first."""
        self.results: dict[int, Vector] = {}
        self.submitted_at = time.monotonic()
        self.started_at: float | None = None
        # The length and index of each input that is in no step yet, shortest first.
        self._waiting = sorted((len(each.tokens), index) for index, each in enumerate(inputs))
        self.waiting_tokens = sum(length for length, _ in self._waiting)

    @property
    def is_done(self) -> bool:
        return len(self.results) == len(self.inputs)

    def take(self, room: int) -> int | None:
        """The index of the longest waiting input within `room` tokens. Short ones fill gaps."""
        fitting = bisect.bisect_left(self._waiting, (room + 1,))
        if not fitting:
            return None
        length, index = self._waiting.pop(fitting - 1)
        self.waiting_tokens -= length
        return index
