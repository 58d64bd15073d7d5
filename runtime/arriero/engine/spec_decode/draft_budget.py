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
MIN_SPEEDUP = 1.03  # A smaller gain is within the timing noise.

_SAMPLES = 5
_BASELINE_TTL_STEPS = 48  # The time of a step without drafts goes stale as contexts grow.
_COST_TTL_STEPS = 2048  # After this, a shape that was too costly is measured again.
_RETRY_STEPS = 256  # The same while a draft model runs, when one draft more is cheap to try.
_INITIAL_COST = 0.25
_OPTIMISM = 0.8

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

    def is_reliable(self, step: int, ttl: int) -> bool:
        """A single sample may be an outlier."""
        return step - self.step <= ttl and len(self.values) > 1


def _shape(sequences: int, drafts: int) -> _Shape:
    return sequences.bit_length(), round(drafts / sequences)


def divide_drafts(probs: Sequence[Sequence[float]], drafts: int) -> list[int]:
    """How many of the `drafts` likeliest tokens each sequence has."""
    ranked = sorted(((p, n) for n, own in enumerate(probs) for p in own), reverse=True)
    counts = [0] * len(probs)
    for _, number in ranked[:drafts]:
        counts[number] += 1
    return counts


class StepTimes:
    """The seconds of a draft model's step, by the bit length of its batch size."""

    def __init__(self) -> None:
        self._step = 0
        self._times: dict[int, _RollingMedian] = {}

    def tick(self) -> None:
        """Counts one of the target's steps, by which the measurements age."""
        self._step += 1

    def record(self, sequences: int, seconds: float) -> None:
        recent = self._times.setdefault(sequences.bit_length(), _RollingMedian())
        recent.add(seconds, self._step, _COST_TTL_STEPS)

    def seconds(self, sequences: int) -> float:
        """An unmeasured size is assumed to cost as much as a smaller, so that it gets measured."""
        for size in range(sequences.bit_length(), 0, -1):
            if (recent := self._times.get(size)) and recent.is_reliable(
                self._step, _COST_TTL_STEPS
            ):
                return recent.median
        return 0.0


class DraftBudget:
    """Used only for steps in which every sequence decodes."""

    def __init__(self, has_draft_model: bool = False) -> None:
        self._has_draft_model = has_draft_model
        self._step = 0
        self._baselines: dict[int, _RollingMedian] = {}
        """Seconds of a step without drafts, by batch size."""
        self._costs: dict[_Shape, _RollingMedian] = {}
        """The cost of one draft for each sequence, as a fraction of that baseline."""

    def allocate(self, probs: Sequence[Sequence[float]], limit: int) -> list[int]:
        """Takes each sequence's `acceptance_probs`, and divides up to `limit` drafts among them."""
        sequences = len(probs)
        if not any(probs) or self.baseline_seconds(sequences) is None:
            return [0] * sequences
        ranked = sorted((prob for own in probs for prob in own), reverse=True)
        costs = self._measured_costs(sequences)
        # An unmeasured shape is assumed to be the cheapest, so that it gets measured.
        untried = _OPTIMISM * min(costs.values()) if costs else _INITIAL_COST
        best, best_speedup, tokens = 0, MIN_SPEEDUP, float(sequences)
        for drafts, prob in enumerate(ranked[:limit], 1):
            tokens += prob
            speedup = tokens / (sequences + drafts * costs.get(_shape(sequences, drafts), untried))
            if speedup > best_speedup:
                best, best_speedup = drafts, speedup
        return divide_drafts(probs, best)

    def step_costs(self, sequences: int, limit: int) -> list[float]:
        """The time of a step with 0 to at most `limit` drafts, as a multiple of the baseline.

        A draft model can propose at any step, so it measures the shapes from the smallest up. The
        list ends one shape past those measured, and each is assumed cheaper than the one before.
        """
        costs = self._measured_costs(sequences)
        largest = 1 + max((each for _, each in costs), default=0)
        times, untried = [1.0], 0.0
        for drafts in range(1, min(limit, sequences * largest) + 1):
            if (cost := costs.get(_shape(sequences, drafts))) is not None:
                untried = _OPTIMISM * cost
            times.append(1 + drafts * (untried if cost is None else cost) / sequences)
        return times

    def record(self, sequences: int, drafts: int, seconds: float) -> None:
        if not drafts:
            recent = self._baselines.setdefault(sequences, _RollingMedian())
            recent.add(seconds, self._step, _BASELINE_TTL_STEPS)
        elif baseline := self.baseline_seconds(sequences):
            cost = max(0.0, seconds / baseline - 1) * sequences / drafts
            shape = _shape(sequences, drafts)
            self._costs.setdefault(shape, _RollingMedian()).add(cost, self._step, self._ttl(shape))
        self._step += 1

    def _ttl(self, shape: _Shape) -> int:
        # To try the first draft again, a draft model that rests would have to catch up.
        return _RETRY_STEPS if self._has_draft_model and shape[1] > 1 else _COST_TTL_STEPS

    def _measured_costs(self, sequences: int) -> dict[_Shape, float]:
        return {
            shape: cost.median
            for shape, cost in self._costs.items()
            if shape[0] == sequences.bit_length() and cost.is_reliable(self._step, self._ttl(shape))
        }

    def baseline_seconds(self, sequences: int) -> float | None:
        baseline = self._baselines.get(sequences)
        if baseline and self._step - baseline.step <= _BASELINE_TTL_STEPS:
            return baseline.median
        return None
