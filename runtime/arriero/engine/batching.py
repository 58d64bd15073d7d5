"""Shares one step's tokens between the running sequences.

Answers go first, so that a long prompt slows them but never stops them. Of the rest, the prompt
that ranks first (lock-step, then by priority, then the oldest) is sure of half. The other half goes
to the requests that have least left to compute. So that none starves, a quarter is first set aside
for the one that has been skipped longest.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic

from arriero.backends.contract import Capacity
from arriero.engine.prefill_budget import PrefillBudget
from arriero.engine.sequence import S, SequenceGroup

Urgency = tuple[int, int]
"""A request's priority, and the prompt tokens that it has left. The lower goes first."""

_MOST_SKIPPED_STEPS = 4


@dataclass(slots=True)
class ScheduledSequence(Generic[S]):
    sequence: S
    slot: int
    start: int
    end: int
    scored: range
    draw: bool
    draft_room: int = 0


class StepBuilder(Generic[S]):
    def __init__(self, capacity: Capacity, lengths: list[int]) -> None:
        self.work: list[ScheduledSequence[S]] = []
        self._tokens, self._outputs = capacity.step_tokens, capacity.step_outputs
        self._lengths = lengths

    @property
    def draft_room(self) -> int:
        return min(self._tokens, self._outputs)

    def fill(self, running: list[S], pacing: PrefillBudget, awaited: Mapping[S, Urgency]) -> None:
        """`running` is in order of rank. An awaited prompt is as urgent as those that wait."""
        answers: list[tuple[S, int]] = []
        prompts: list[tuple[S, int]] = []
        for s in running:
            if s.slot is not None and not s.paused:
                left = len(s.tokens) - self._lengths[s.slot]
                (answers if left == 1 else prompts).append((s, s.slot))
        if answers:
            self._tokens = min(self._tokens, pacing.step_tokens(len(answers)))
            most = min(self._tokens // 2, self._outputs - 1) if prompts else self.draft_room
            for sequence, slot in _fairly(answers, max(1, most)):
                self._add(sequence, slot, self._tokens, self._outputs)
        if prompts:
            self._add_prompts(prompts, awaited)

    def _add_prompts(self, prompts: list[tuple[S, int]], awaited: Mapping[S, Urgency]) -> None:
        left: Counter[SequenceGroup[S]] = Counter()
        for sequence, slot in prompts:
            left[sequence.group] += len(sequence.tokens) - self._lengths[slot]

        def urgency(prompt: tuple[S, int]) -> Urgency:
            group = prompt[0].group
            own = group.priority, left[group]
            return min(own, awaited.get(prompt[0], own))

        kept = {prompts[0][0]: self._share(*prompts[0], 2)}
        order = sorted(prompts, key=urgency)
        top_priority, _ = urgency(order[0])
        peers = (prompt for prompt in order if prompt[0].group.priority <= top_priority)
        late = max(peers, key=lambda prompt: prompt[0].group.skipped_steps, default=None)
        if late and late[0].group.skipped_steps >= _MOST_SKIPPED_STEPS:
            kept.setdefault(late[0], self._share(*late, 4))
        for group in left:
            group.skipped_steps += 1
        for sequence, slot in order:
            kept.pop(sequence, None)
            tokens = self._tokens - sum(tokens for tokens, _ in kept.values())
            outputs = self._outputs - sum(outputs for _, outputs in kept.values())
            if tokens and outputs:
                sequence.group.skipped_steps = 0
                self._add(sequence, slot, tokens, outputs)

    def _share(self, sequence: S, slot: int, parts: int) -> tuple[int, int]:
        """The tokens and outputs that it can use of one part of what is left."""
        tokens = min(self._tokens // parts, len(sequence.tokens) - self._lengths[slot])
        return tokens, min(self._outputs // parts, len(sequence.pending_prompt_logprobs) + 1)

    def _add(self, sequence: S, slot: int, tokens: int, outputs: int) -> None:
        if not tokens or not outputs:
            return
        start, known, pending_prompt_logprobs = (
            self._lengths[slot],
            len(sequence.tokens),
            sequence.pending_prompt_logprobs,
        )
        end = min(
            known,
            start + tokens,
            pending_prompt_logprobs.start + outputs if pending_prompt_logprobs else known,
        )
        scored = range(pending_prompt_logprobs.start, min(end, pending_prompt_logprobs.stop))
        draw = end == known < sequence.max_length
        self.work.append(ScheduledSequence(sequence, slot, start, end, scored, draw))
        self._tokens -= end - start
        self._outputs -= len(scored) + draw


def _fairly(answers: list[tuple[S, int]], most: int) -> list[tuple[S, int]]:
    """At most so many: each request's first before any request's second."""
    if len(answers) <= most:
        return answers
    seen: Counter[SequenceGroup[S]] = Counter()

    def place(answer: tuple[S, int]) -> tuple[bool, int, int]:
        group = answer[0].group
        seen[group] += 1
        return not group.lockstep, group.priority, seen[group]

    return sorted(answers, key=place)[:most]
