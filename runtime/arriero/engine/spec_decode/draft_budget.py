"""Decides how many drafts go into a step: as many as give the most tokens for its time.

An extra token costs a CPU about half of a one-token step, and an accelerator next to nothing. Its
cost also jumps with kernels and buckets. So it is measured here, on the steps that run anyway.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

MAX_DRAFTS = 7  # With the sequence's own token, that fills a kernel's tile or a bucket.
MAX_SEQUENCES = 32  # Beyond this even a GPU is busy, and looking for guesses would cost more.

_SAMPLES = 5
_PLAIN_STEPS = 48  # How long the time of a step without drafts is trusted, as contexts grow.
_COST_STEPS = 2048  # After this a cost that kept drafts out is tried again.
_FIRST_COST = 0.25
_LEAST_GAIN = 1.03  # Under the noise in the times.

_Shape = tuple[int, int]


@dataclass
class _Recent:
    """Its median passes over a step that was held up."""

    values: deque[float] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    median: float = 0.0
    step: int = 0

    def add(self, value: float, step: int, lifetime: int) -> None:
        if step - self.step > lifetime:
            self.values.clear()
        self.values.append(value)
        self.median, self.step = statistics.median_low(self.values), step


def _shape(sequences: int, drafts: int) -> _Shape:
    return sequences.bit_length(), round(drafts / sequences)


class DraftBudget:
    """Sees only steps in which every sequence decodes."""

    def __init__(self) -> None:
        self._step = 0
        self._plain: dict[int, _Recent] = {}
        """Seconds of a step without drafts, by its sequences."""
        self._costs: dict[_Shape, _Recent] = {}
        """Of one draft for each sequence, as a share of such a step."""

    def choose(self, chances: Sequence[Sequence[float]], most: int) -> list[int]:
        """From each sequence's `Drafter.chances` to its number of drafts, of `most` in all."""
        sequences = len(chances)
        counts = [0] * sequences
        if not any(chances) or self._plain_seconds(sequences) is None:
            return counts
        ranked = sorted(((p, n) for n, own in enumerate(chances) for p in own), reverse=True)
        costs = {
            shape: cost.median
            for shape, cost in self._costs.items()
            if shape[0] == sequences.bit_length()
            and self._step - cost.step <= _COST_STEPS
            and len(cost.values) > 1  # One alone may have been held up.
        }
        # A shape that has not run is taken for cheaper than the others, so that it gets a try.
        untried = 0.8 * min(costs.values()) if costs else _FIRST_COST
        best, best_gain, tokens = 0, _LEAST_GAIN, float(sequences)
        for drafts, (chance, _) in enumerate(ranked[:most], 1):
            tokens += chance
            gain = tokens / (sequences + drafts * costs.get(_shape(sequences, drafts), untried))
            if gain > best_gain:
                best, best_gain = drafts, gain
        for _, number in ranked[:best]:
            counts[number] += 1
        return counts

    def record(self, sequences: int, drafts: int, seconds: float) -> None:
        if not drafts:
            self._plain.setdefault(sequences, _Recent()).add(seconds, self._step, _PLAIN_STEPS)
        elif plain := self._plain_seconds(sequences):
            cost = max(0.0, seconds / plain - 1) * sequences / drafts
            recent = self._costs.setdefault(_shape(sequences, drafts), _Recent())
            recent.add(cost, self._step, _COST_STEPS)
        self._step += 1

    def _plain_seconds(self, sequences: int) -> float | None:
        plain = self._plain.get(sequences)
        return plain.median if plain and self._step - plain.step <= _PLAIN_STEPS else None
