"""Divides one step's token budget between the running sequences (chunked prefill).

Decodes go first, so a long prompt slows them but never stops them. While a prefill waits, they take
at most half of the budget. Half of the remaining budget is reserved for the first prefill in
running order: lock-step (shard API), then by priority, then the oldest. The rest goes to the
requests with the fewest prompt tokens left. To prevent starvation, a quarter is reserved for the
request that has been skipped for the most steps.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic

from arriero.backends.contract import Capacity
from arriero.engine.prefill_budget import PrefillBudget
from arriero.engine.sequence import S, SequenceGroup

PrefillPriority = tuple[int, int]
"""(A request's priority, its uncomputed prompt tokens). The lower value goes first."""

_MAX_SKIPPED_STEPS = 4
_NONE = range(0)


@dataclass(slots=True)
class ScheduledSequence(Generic[S]):
    """One sequence's part of a step. The fields are those of the `Chunk` that is made from it."""

    sequence: S
    slot: int
    start: int
    end: int
    scored: range
    draw: bool


class StepBuilder(Generic[S]):
    def __init__(
        self,
        capacity: Capacity,
        lengths: list[int],
        stops: Mapping[int, Iterable[int]] | None = None,
    ) -> None:
        """`stops` has, for some slots, lengths that no chunk may pass."""
        self._stops = stops or {}
        self.scheduled: list[ScheduledSequence[S]] = []
        self._tokens, self._outputs = capacity.step_tokens, capacity.step_outputs
        self._lengths = lengths
        self._runs_ahead = capacity.runs_ahead
        self._splits_prompts = False

    @property
    def draft_limit(self) -> int:
        return min(self._tokens, self._outputs)

    def fill(
        self,
        running: list[S],
        prefill_budget: PrefillBudget,
        inherited: Mapping[S, PrefillPriority],
    ) -> None:
        """`running` is sorted. `inherited` raises the priority of prefills that others wait on."""
        decodes: list[tuple[S, int]] = []
        prefills: list[tuple[S, int]] = []
        for s in running:
            if s.slot is not None and not s.paused:
                left = len(s.tokens) - self._lengths[s.slot]
                (decodes if left == 1 else prefills).append((s, s.slot))
        if decodes:
            self._tokens = min(self._tokens, prefill_budget.step_tokens(len(decodes)))
            limit = min(self._tokens // 2, self._outputs - 1) if prefills else self.draft_limit
            self._add_decodes(_select_decodes(decodes, max(1, limit)))
            # A last token counts as a decode, so there must be room for it among those.
            self._splits_prompts = self._runs_ahead and len(decodes) + len(prefills) <= limit
        if prefills:
            self._add_prefills(prefills, inherited)

    def _add_decodes(self, decodes: list[tuple[S, int]]) -> None:
        """They all fit. This is `_add` for one token each, which is most of a step's sequences."""
        lengths, scheduled = self._lengths, self.scheduled
        for sequence, slot in decodes:
            end = lengths[slot] + 1
            scheduled.append(
                ScheduledSequence(sequence, slot, end - 1, end, _NONE, end < sequence.max_length)
            )
        self._tokens -= len(decodes)
        self._outputs -= len(decodes)

    def _add_prefills(
        self, prefills: list[tuple[S, int]], inherited: Mapping[S, PrefillPriority]
    ) -> None:
        left: Counter[SequenceGroup[S]] = Counter()
        for sequence, slot in prefills:
            left[sequence.group] += len(sequence.tokens) - self._lengths[slot]

        def priority(prefill: tuple[S, int]) -> PrefillPriority:
            group = prefill[0].group
            own = group.priority, left[group]
            return min(own, inherited.get(prefill[0], own))

        reserved = {prefills[0][0]: self._fraction(*prefills[0], 2)}
        order = sorted(prefills, key=priority)
        top_priority, _ = priority(order[0])
        peers = (prefill for prefill in order if prefill[0].group.priority <= top_priority)
        starved = max(peers, key=lambda prefill: prefill[0].group.skipped_steps, default=None)
        if starved and starved[0].group.skipped_steps >= _MAX_SKIPPED_STEPS:
            reserved.setdefault(starved[0], self._fraction(*starved, 4))
        for group in left:
            group.skipped_steps += 1
        for sequence, slot in order:
            reserved.pop(sequence, None)
            tokens = self._tokens - sum(tokens for tokens, _ in reserved.values())
            outputs = self._outputs - sum(outputs for _, outputs in reserved.values())
            if tokens and outputs:
                sequence.group.skipped_steps = 0
                self._add(sequence, slot, tokens, outputs)

    def _fraction(self, sequence: S, slot: int, parts: int) -> tuple[int, int]:
        """The tokens and outputs that the sequence can use of 1/`parts` of the remaining budget."""
        tokens = min(self._tokens // parts, len(sequence.tokens) - self._lengths[slot])
        return tokens, min(self._outputs // parts, len(sequence.pending_prompt_logprobs) + 1)

    def _add(self, sequence: S, slot: int, tokens: int, outputs: int) -> None:
        if not tokens or not outputs:
            return
        start, known = self._lengths[slot], len(sequence.tokens)
        pending = sequence.pending_prompt_logprobs
        end = min(known, start + tokens, pending.start + outputs if pending else known)
        end = min([end, *self._stops.get(slot, ())])
        if self._splits_prompts and end == known and not pending:
            end -= 1  # See `Capacity.runs_ahead`.
        scored = range(pending.start, min(end, pending.stop))
        draw = end == known < sequence.max_length
        self.scheduled.append(ScheduledSequence(sequence, slot, start, end, scored, draw))
        self._tokens -= end - start
        self._outputs -= len(scored) + draw


def _select_decodes(decodes: list[tuple[S, int]], limit: int) -> list[tuple[S, int]]:
    """Picks at most `limit`, taking one sequence from each request before a second from any."""
    if len(decodes) <= limit:
        return decodes
    seen: Counter[SequenceGroup[S]] = Counter()

    def order(decode: tuple[S, int]) -> tuple[bool, int, int]:
        group = decode[0].group
        seen[group] += 1
        return not group.lockstep, group.priority, seen[group]

    return sorted(decodes, key=order)[:limit]
