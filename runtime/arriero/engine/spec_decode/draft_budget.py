"""Chooses the number of draft tokens in a step that maximizes the expected tokens per second.

An extra token costs a CPU about half of a one-token step, and an accelerator almost nothing. The
cost also jumps at kernel and bucket boundaries, so it is measured on the steps that run anyway.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

MAX_DRAFTS = 7  # With the sequence's own token, that fills a kernel's tile or a bucket.
MAX_DRAFTING_SEQUENCES = 32  # In a larger batch even a GPU is busy, and lookups cost too much.

_SAMPLES = 5
_BASELINE_TTL_STEPS = 48  # The time of a step without drafts goes stale as contexts grow.
_COST_TTL_STEPS = 2048  # After this, a shape that was too costly is measured again.
_INITIAL_COST = 0.25
_MIN_SPEEDUP = 1.03  # A smaller gain is within the timing noise.

_Shape = tuple[int, int]
"""(The bit length of the batch size, drafts per sequence)."""


@dataclass
class _RollingMedian:
    """The median of the last few samples, which ignores a single delayed step."""

    values: deque[float] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    median: float = 0.0
    step: int = 0

    def add(self, value: float, step: int, ttl: int) -> None:
        if step - self.step > ttl:
            self.values.clear()
        self.values.append(value)
        self.median, self.step = statistics.median_low(self.values), step


def _shape(sequences: int, drafts: int) -> _Shape:
    return sequences.bit_length(), round(drafts / sequences)


class DraftBudget:
    """Used only for steps in which every sequence decodes."""

    def __init__(self) -> None:
        self._step = 0
        self._baselines: dict[int, _RollingMedian] = {}
        """Seconds of a step without drafts, by batch size."""
        self._costs: dict[_Shape, _RollingMedian] = {}
        """The cost of one draft for each sequence, as a fraction of that baseline."""

    def allocate(self, probs: Sequence[Sequence[float]], limit: int) -> list[int]:
        """Takes each sequence's `acceptance_probs`, and divides up to `limit` drafts among them."""
        sequences = len(probs)
        counts = [0] * sequences
        if not any(probs) or self._baseline_seconds(sequences) is None:
            return counts
        ranked = sorted(((p, n) for n, own in enumerate(probs) for p in own), reverse=True)
        costs = {
            shape: cost.median
            for shape, cost in self._costs.items()
            if shape[0] == sequences.bit_length()
            and self._step - cost.step <= _COST_TTL_STEPS
            and len(cost.values) > 1  # A single sample may be an outlier.
        }
        # An unmeasured shape is assumed to be the cheapest, so that it gets measured.
        untried = 0.8 * min(costs.values()) if costs else _INITIAL_COST
        best, best_speedup, tokens = 0, _MIN_SPEEDUP, float(sequences)
        for drafts, (prob, _) in enumerate(ranked[:limit], 1):
            tokens += prob
            speedup = tokens / (sequences + drafts * costs.get(_shape(sequences, drafts), untried))
            if speedup > best_speedup:
                best, best_speedup = drafts, speedup
        for _, number in ranked[:best]:
            counts[number] += 1
        return counts

    def record(self, sequences: int, drafts: int, seconds: float) -> None:
        if not drafts:
            recent = self._baselines.setdefault(sequences, _RollingMedian())
            recent.add(seconds, self._step, _BASELINE_TTL_STEPS)
        elif baseline := self._baseline_seconds(sequences):
            cost = max(0.0, seconds / baseline - 1) * sequences / drafts
            recent = self._costs.setdefault(_shape(sequences, drafts), _RollingMedian())
            recent.add(cost, self._step, _COST_TTL_STEPS)
        self._step += 1

    def _baseline_seconds(self, sequences: int) -> float | None:
        baseline = self._baselines.get(sequences)
        if baseline and self._step - baseline.step <= _BASELINE_TTL_STEPS:
            return baseline.median
        return None
