"""Decides which sequences hold KV, and which of their tokens go into the next step.

A request that may run to the end of the context rarely does, so sequences are admitted on what they
need soon. If the cache then fills, the youngest gives its room back and is computed again later.
Draws are keyed by position, so its client sees only a pause.
"""

import bisect
import itertools
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from arriero.backends.contract import Backend
from arriero.engine.pacing import Pacing
from arriero.engine.prefixes import common_prefix
from arriero.engine.slots import Slots

_HEADROOM_TOKENS = 256  # Growth that each running sequence must have room for, to admit another.
_WORTH_WAITING_TOKENS = 8  # A prefix this long is not computed beside a sequence that is at it.

_arrivals = itertools.count()


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt and the output so far."""
    max_length: int
    lockstep: bool = False
    """Advances only when its client says, and takes room from other sequences when it must."""
    paused: bool = False
    unscored: range = range(0)
    """Positions whose logits are wanted though the next token is known."""
    slot: int | None = None
    reused: int | None = None
    """Tokens that came from the prefix cache when it first started."""
    deferred: bool = False
    """Waits for another sequence to finish computing their common prefix."""
    arrival: int = field(default_factory=lambda: next(_arrivals))

    def rank(self) -> tuple[bool, int]:
        return not self.lockstep, self.arrival


S = TypeVar("S", bound=Sequence)


@dataclass(slots=True)
class Work(Generic[S]):
    sequence: S
    slot: int
    start: int
    end: int
    scored: range
    draw: bool
    draft_room: int = 0


class Scheduler(Generic[S]):
    def __init__(self, backend: Backend, max_drafts: int = 0) -> None:
        self._capacity = backend.capacity
        self._max_drafts = max_drafts
        self._ahead = max(max_drafts, 1)  # Without drafts, a backend may start on the next step.
        self.slots = Slots(backend)
        self.pacing = Pacing()
        self.running: list[S] = []  # Both are in order of rank.
        self.waiting: list[S] = []
        self.preemptions = 0
        self.draft_room = 0
        """In the last plan, for all its sequences together."""

    def add(self, sequence: S) -> None:
        bisect.insort(self.waiting, sequence, key=Sequence.rank)

    def remove(self, sequence: S) -> None:
        if sequence.slot is not None:
            self.slots.retire(sequence.slot)
            sequence.slot = None
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def held_tokens(self) -> int:
        """The KV room that running sequences take in the next step."""
        return sum(map(self._claim, self.running))

    def schedule(self) -> list[Work[S]]:
        """The next step; empty when nothing can advance."""
        total = self._capacity.total_tokens
        while (held := self.held_tokens()) > total:
            self._preempt(self._victim() or self.running[-1])
        if self.waiting:
            self._admit()
            held = self.held_tokens()
        self.slots.shrink_cache(total - held)
        return self._plan()

    def _claim(self, sequence: S) -> int:
        return self.slots.room(min(len(sequence.tokens) + self._ahead, sequence.max_length))

    def _outlook(self, sequence: S) -> int:
        soon = len(sequence.tokens) + _HEADROOM_TOKENS
        limit = sequence.max_length
        return self.slots.room(limit if sequence.lockstep else min(soon, limit))

    def _admit(self) -> None:
        capacity = self._capacity
        outlook = sum(map(self._outlook, self.running))
        for sequence in [waiting for waiting in self.waiting if not waiting.paused]:
            if sequence.lockstep:
                if not self._clear_way(sequence):
                    return
                outlook = sum(map(self._outlook, self.running))
            elif (
                len(self.running) == capacity.slots
                or outlook + self._outlook(sequence) > capacity.total_tokens
            ):
                return  # Nothing overtakes it, or short requests could starve a long one.

            # The last token is always computed, for its logits, and so is any still to be scored.
            limit = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
            source, length = self.slots.best_prefix(sequence.tokens, limit)
            gain = 1 if sequence.deferred else _WORTH_WAITING_TOKENS
            wanted = self.slots.room(length + gain)  # Only whole pages can be shared.
            sequence.deferred = self._is_being_computed(sequence.tokens, wanted, limit)
            if sequence.deferred:
                return
            if self.slots.host.tokens and self.slots.recall(
                sequence.tokens, limit, length, capacity.total_tokens - self.held_tokens()
            ):
                source, length = self.slots.best_prefix(sequence.tokens, limit)
            sequence.slot = self.slots.acquire(sequence.tokens, source, length)
            if sequence.reused is None:
                sequence.reused = self.slots.lengths[sequence.slot]
            self.waiting.remove(sequence)
            bisect.insort(self.running, sequence, key=Sequence.rank)
            outlook += self._outlook(sequence)

    def _is_being_computed(self, tokens: list[int], length: int, limit: int) -> bool:
        return length <= limit and any(
            not other.paused
            and len(other.tokens) > length  # Not a lone last token: an answer always has one.
            and common_prefix(tokens, other.tokens, length) == length
            for other in self.running
        )

    def _clear_way(self, sequence: S) -> bool:
        while (
            len(self.running) == self._capacity.slots
            or self.held_tokens() + self._claim(sequence) > self._capacity.total_tokens
        ):
            victim = self._victim()
            if victim is None:
                return False
            self._preempt(victim)
        return True

    def _victim(self) -> S | None:
        """The last in rank that no lock-step call is waiting for."""
        return next((s for s in reversed(self.running) if s.paused or not s.lockstep), None)

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.preemptions += 1

    def _plan(self) -> list[Work[S]]:
        lengths = self.slots.lengths
        tokens, outputs = self._capacity.step_tokens, self._capacity.step_outputs
        answers: list[tuple[S, int]] = []
        prompts: list[tuple[S, int]] = []
        for s in self.running:
            if s.slot is not None and not s.paused:
                (prompts if len(s.tokens) - lengths[s.slot] > 1 else answers).append((s, s.slot))
        if answers:
            tokens = min(tokens, self.pacing.step_tokens(len(answers)))

        plan = []
        # Sequences in mid-answer go first, so that a long prompt slows them but never stops them.
        for sequence, slot in answers + prompts:
            if not tokens or not outputs:
                break
            start, known, unscored = lengths[slot], len(sequence.tokens), sequence.unscored
            end = min(known, start + tokens, unscored.start + outputs if unscored else known)
            scored = range(unscored.start, min(end, unscored.stop))
            draw = end == known < sequence.max_length
            plan.append(Work(sequence, slot, start, end, scored, draw))
            tokens -= end - start
            outputs -= len(scored) + draw

        self.draft_room = min(tokens, outputs)
        for work in plan if self._max_drafts else ():
            if work.draw:
                work.draft_room = min(self._max_drafts, work.sequence.max_length - work.end - 1)
        return plan
