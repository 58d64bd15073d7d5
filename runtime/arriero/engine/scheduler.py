"""Decides which sequences hold a slot and KV. docs/runtime.md gives the rules as users see them.

A request that may run to the end of the context rarely does, so sequences are admitted on what they
need soon. If the cache then fills, one gives its room back and is computed again later. Draws are
keyed by position, so its client sees only a pause.
"""

import bisect
import enum
import heapq
import time
from typing import Generic

from arriero.backends.contract import Backend
from arriero.engine.batching import ScheduledSequence, StepBuilder, Urgency
from arriero.engine.kv_cache_manager import KVCacheManager
from arriero.engine.prefill_budget import PrefillBudget
from arriero.engine.prefix_index import PrefixKey
from arriero.engine.sequence import S, SequenceGroup, SequenceState, ticks

STALLED_SECONDS = 1.0  # With no lock-step call for this long, others may borrow those slots.

_HEADROOM_TOKENS = 256  # Growth that each running sequence must have room for, to admit another.
_WORTH_WAITING_TOKENS = 8  # A prefix this long is not computed beside a sequence that is at it.
_BORROWER_SHARE = 8  # A borrower needs at most an eighth of what long prompts have yet to fill.


class _Lacks(enum.Enum):
    SLOT = enum.auto()
    ROOM = enum.auto()
    PREFIX = enum.auto()
    LOCKSTEP_ROOM = enum.auto()  # Holding others back would not free it.


class Scheduler(Generic[S]):
    def __init__(self, backend: Backend, max_drafts: int = 0) -> None:
        self._capacity = backend.capacity
        self._max_drafts = max_drafts
        self._ahead = max(max_drafts, 1)  # Without drafts, a backend may start on the next step.
        self.kv_cache = KVCacheManager(backend)
        self.pacing = PrefillBudget()
        self.running: list[S] = []
        """In order of rank."""
        self.waiting: set[S] = set()
        self.preemptions = 0
        self.draft_room = 0
        """In the last plan, for all its sequences together."""
        self._queue: set[SequenceGroup[S]] = set()  # Those with a waiting sequence.
        self._in_slot: dict[int, S] = {}
        self._awaited: dict[S, Urgency] = {}
        self._changed = False  # Running sequences only grow, so without a change no more will fit.
        self._spare: tuple[int, int] | None = None
        self._lockstep_active = self._lockstep_stalled = False
        self._lockstep_at = 0.0

    def add(self, sequence: S) -> None:
        self._lockstep_active |= sequence.lockstep
        sequence.group.waiting.append(sequence)
        self._enqueue(sequence)

    def remove(self, sequence: S) -> None:
        self._changed = True
        if sequence.slot is not None:
            self.kv_cache.mark_cached(sequence.slot, sequence.key())
            del self._in_slot[sequence.slot]
            sequence.slot = self._spare = None
            self.running.remove(sequence)
            sequence.group.running.remove(sequence)
            if sequence.group.waiting:  # Its next choice queues behind those that came meanwhile.
                sequence.group.queued = next(ticks)
        elif sequence in self.waiting:
            self._dequeue(sequence)

    def set_paused(self, sequence: S, paused: bool) -> None:
        sequence.paused = paused
        self._lockstep_active |= sequence.lockstep and not paused
        self._changed |= sequence in self.waiting

    def held_tokens(self) -> int:
        """The KV room that running sequences take in the next step."""
        room, lengths, ahead = self.kv_cache.room, self.kv_cache.lengths, self._ahead
        most = self._capacity.step_tokens
        claims = [
            room(min(min(len(s.tokens), lengths[slot] + most) + ahead, s.max_length))
            for slot, s in self._in_slot.items()
        ]
        return sum(claims) - self.kv_cache.running_overlap

    def schedule(self) -> list[ScheduledSequence[S]]:
        """The next step; empty when nothing can advance."""
        now = time.monotonic()
        if self._lockstep_active:
            self._lockstep_at = now
        self._lockstep_stalled = now - self._lockstep_at > STALLED_SECONDS
        held, changed = self._fit(), self._changed or bool(self._awaited)
        self._changed, self._awaited = False, {}
        if self.waiting and (changed or any(map(self._is_abandoned, self.running))):
            self._admit()
            held = self._fit()
        self.kv_cache.shrink_cache(self._capacity.total_tokens - held)

        step = StepBuilder[S](self._capacity, self.kv_cache.lengths)
        step.fill(self.running, self.pacing, self._awaited)
        self.draft_room = step.draft_room
        self._lockstep_active = any(work.sequence.lockstep for work in step.work)
        for work in step.work if self._max_drafts else ():
            if work.draw:
                work.draft_room = min(self._max_drafts, work.sequence.max_length - work.end - 1)
        return step.work

    def _fit(self) -> int:
        """Preempts until the next step has room. Returns what it takes."""
        while (held := self.held_tokens()) > self._capacity.total_tokens:
            self._preempt(self._victim())
        return held

    def _admit(self) -> None:
        self.kv_cache.index_progress()
        self._spare = None
        known = set(self._queue)
        turns = [(group.turn(), group) for group in known]
        heapq.heapify(turns)
        blocked: list[tuple[SequenceGroup[S], int]] = []  # With the room that each waits for.
        while turns:
            _, group = heapq.heappop(turns)
            sequence = next((s for s in group.waiting if not s.paused), None)
            if sequence is None:
                continue
            # Short requests pass a long one until together they have had as much as it needs.
            size = self._outlook(sequence)
            if blocked and (group.running or group.priority > blocked[0][0].priority):
                return
            if any(other.passed_tokens + size > need for other, need in blocked):
                continue
            preemptions = self.preemptions
            lacks = self._try(sequence)
            if self.preemptions > preemptions:  # Those that gave way go before any with less claim.
                for other in self._queue - known:
                    heapq.heappush(turns, (other.turn(), other))
                known |= self._queue
            if lacks in (_Lacks.PREFIX, _Lacks.LOCKSTEP_ROOM):
                continue
            if lacks and sequence.lockstep:
                self._changed = True  # Those in its way pause after this step.
                return
            if lacks is _Lacks.SLOT:
                return
            if lacks:
                blocked.append((group, size))
                continue
            for other, _ in blocked:
                other.passed_tokens += size
            group.passed_tokens = 0
            if group.waiting:
                heapq.heappush(turns, (group.turn(), group))

    def _try(self, sequence: S) -> _Lacks | None:
        """Starts it, in the place of others if it is due that."""
        key, slots = sequence.key(), self.kv_cache
        # The last token is always computed, for its logits, and so is any still to be scored.
        limit = (
            sequence.pending_prompt_logprobs.start
            if sequence.pending_prompt_logprobs
            else len(sequence.tokens) - 1
        )
        source, length = slots.best_prefix(key, limit)
        if self._defer(sequence, key, length, limit):
            return _Lacks.PREFIX
        while lacks := self._lacks(sequence, saved := slots.room_saved(source, length)):
            if lacks is _Lacks.ROOM and self._lockstep_leaves_too_little(sequence, saved):
                return _Lacks.LOCKSTEP_ROOM
            victim = self._victim()
            if not self._gives_way(victim, sequence, lacks):
                return lacks
            self._preempt(victim)

        if slots.host.index.match(key, limit)[1] > length:
            slots.swap_in(key, limit, length, self._capacity.total_tokens - self.held_tokens())
            source, length = slots.best_prefix(key, limit)
        overlap = slots.running_overlap
        sequence.slot = slot = slots.acquire(key, source, length)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = slots.lengths[slot]
        self._dequeue(sequence)
        self._in_slot[slot] = sequence
        sequence.group.running.append(sequence)
        bisect.insort(self.running, sequence, key=SequenceState.rank)
        if self._spare:
            spare, unfilled = self._spare
            spare -= self._outlook(sequence) - (slots.running_overlap - overlap)
            self._spare = spare, unfilled + self._unfilled(sequence, slot)
        return None

    def _defer(self, sequence: S, key: PrefixKey, found: int, limit: int) -> bool:
        gain = 1 if sequence.deferred else _WORTH_WAITING_TOKENS
        wanted = self.kv_cache.room(found + gain)  # Only whole pages can be shared.
        sequence.deferred = False
        for slot, computing in self.kv_cache.filling.items() if wanted <= limit else ():
            if not key.shares(computing, wanted) or (leader := self._in_slot[slot]).paused:
                continue
            if leader.lockstep or not sequence.lockstep:  # Only those are sure to get a turn.
                urgency = sequence.group.priority, key.length - found
                self._awaited[leader] = min(urgency, self._awaited.get(leader, urgency))
                sequence.deferred = True
                break
        return sequence.deferred

    def _lacks(self, sequence: S, saved: int) -> _Lacks | None:
        slots, total = self.kv_cache, self._capacity.total_tokens
        if len(self.running) == self._capacity.slots:
            return _Lacks.SLOT
        if sequence.lockstep:  # What it grows into is taken from others when the time comes.
            need = slots.room(min(len(sequence.tokens) + self._ahead, sequence.max_length))
            return _Lacks.ROOM if need - saved > total - self.held_tokens() else None
        if self._spare is None:
            self._spare = (
                total - sum(map(self._outlook, self.running)) + slots.running_overlap,
                sum([self._unfilled(s, slot) for slot, s in self._in_slot.items()]),
            )
        (spare, unfilled), need = self._spare, self._outlook(sequence) - saved
        # A short request will most likely be gone before a long prompt has come to its room.
        loan = unfilled // 2 if need * _BORROWER_SHARE <= unfilled else 0
        return _Lacks.ROOM if need > spare + loan else None

    def _lockstep_leaves_too_little(self, sequence: S, saved: int) -> bool:
        taken = [
            self._outlook(s) - self._unfilled(s, slot)
            for slot, s in self._in_slot.items()
            if s.lockstep and not self._is_abandoned(s)
        ]
        left = self._capacity.total_tokens - sum(taken)
        return not sequence.lockstep and self._outlook(sequence) - saved > left

    def _outlook(self, sequence: S) -> int:
        return self.kv_cache.room(min(len(sequence.tokens) + _HEADROOM_TOKENS, sequence.max_length))

    def _unfilled(self, sequence: S, slot: int) -> int:
        """After the next step."""
        left = len(sequence.tokens) - self.kv_cache.lengths[slot]
        return max(0, left - self._capacity.step_tokens)

    def _is_abandoned(self, sequence: S) -> bool:
        """For now: its client has stopped reading, or calling."""
        return sequence.paused and (self._lockstep_stalled or not sequence.lockstep)

    def _victim(self) -> S:
        """The running sequence with the weakest claim."""

        def weakness(s: S) -> tuple[bool, bool, bool, int, int, int]:
            group = s.group
            standing = self._is_abandoned(s), not s.lockstep, s.paused
            return *standing, group.priority, len(group.running), s.arrival

        return max(self.running, key=weakness)

    def _gives_way(self, victim: S, sequence: S, lacks: _Lacks) -> bool:
        theirs, ours = victim.group, sequence.group
        if self._is_abandoned(victim):
            return True
        if victim.lockstep:
            return sequence.lockstep and victim.paused
        if sequence.lockstep or theirs.priority != ours.priority:
            return sequence.lockstep or theirs.priority > ours.priority
        # Sequences differ in size, so giving up several might still not make room for a second.
        worthwhile = lacks is _Lacks.SLOT or not ours.running
        return worthwhile and len(theirs.running) > len(ours.running) + 1

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence)
        sequence.group.waiting.appendleft(sequence)
        self._enqueue(sequence)
        self.preemptions += 1

    def _enqueue(self, sequence: S) -> None:
        self.waiting.add(sequence)
        self._queue.add(sequence.group)
        self._changed = True

    def _dequeue(self, sequence: S) -> None:
        self.waiting.remove(sequence)
        sequence.group.waiting.remove(sequence)
        if not sequence.group.waiting:
            self._queue.remove(sequence.group)
