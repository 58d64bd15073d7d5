"""Decides which sequences hold a slot and KV. docs/runtime.md gives the rules as users see them.

Few requests run to their token limit, so a sequence is admitted on the KV that it needs soon. If
the cache then fills, one is preempted and recomputed later. Sampling is keyed by position, so its
client sees only a pause.
"""

import bisect
import enum
import heapq
import time
from typing import Generic

from arriero.backends.contract import Backend
from arriero.engine.batching import PrefillPriority, ScheduledSequence, StepBuilder
from arriero.engine.checkpoints import CheckpointCache
from arriero.engine.kv_cache_manager import KVCacheManager
from arriero.engine.prefill_budget import PrefillBudget
from arriero.engine.prefix_index import PrefixKey
from arriero.engine.sequence import S, SequenceGroup, SequenceState, event_counter

STALLED_SECONDS = 1.0  # A lock-step client that makes no call for this long can be preempted.

_HEADROOM_TOKENS = 256  # Admission reserves this much growth for each running sequence.
_MIN_DEFERRED_PREFIX_TOKENS = 8  # A shorter common prefix is computed twice, not waited for.
_OVERCOMMIT_RATIO = 8  # Only a request this many times smaller than pending prefill overcommits.


class _Blocker(enum.Enum):
    """Why a waiting sequence cannot be admitted yet."""

    SLOT = enum.auto()
    KV_SPACE = enum.auto()
    PREFIX = enum.auto()  # A running sequence is still computing their common prefix.
    LOCKSTEP_KV = enum.auto()  # Lock-step sequences hold the KV, so blocking the queue is no use.


class Scheduler(Generic[S]):
    def __init__(self, backend: Backend, max_drafts: int = 0) -> None:
        self._capacity = backend.capacity
        # At least one token, as a backend may launch the next decode step early.
        self._lookahead = max(max_drafts, 1)
        cannot_cut = self._capacity.recurrent or self._capacity.window_tokens
        self._checkpoints = CheckpointCache(backend) if cannot_cut else None
        self.kv_cache = self._checkpoints or KVCacheManager(backend)
        self.prefill_budget = PrefillBudget()
        self.running: list[S] = []
        """Sorted by `SequenceState.running_order`."""
        self.waiting: set[S] = set()
        self.preemptions = 0
        self.scheduled_tokens = 0
        """`held_tokens` when the last step was scheduled."""
        self.draft_limit = 0
        """How many draft tokens fit in the step that was scheduled last."""
        self._queue: set[SequenceGroup[S]] = set()  # Groups that have a waiting sequence.
        self._in_slot: dict[int, S] = {}
        # For each prefill that deferred sequences wait on, the best priority among them.
        self._inherited_priority: dict[S, PrefillPriority] = {}
        self._changed = False  # Admission is retried only after the queues change.
        # (Unreserved KV tokens, pending prefill tokens), cached during one admission pass.
        self._admission_budget: tuple[int, int] | None = None
        self._lockstep_active = self._lockstep_stalled = False
        self._lockstep_active_at = 0.0

    def add(self, sequence: S) -> None:
        self._lockstep_active |= sequence.lockstep
        sequence.group.waiting.append(sequence)
        self._enqueue(sequence)

    def remove(self, sequence: S, resumes: bool = False) -> None:
        self._changed = True
        if sequence.slot is not None:
            self.kv_cache.mark_cached(sequence.slot, sequence.key(), resumes)
            del self._in_slot[sequence.slot]
            sequence.slot = self._admission_budget = None
            self.running.remove(sequence)
            sequence.group.running.remove(sequence)
            if sequence.group.waiting:  # The request's next choice goes to the back of the queue.
                sequence.group.queued = next(event_counter)
        elif sequence in self.waiting:
            self._dequeue(sequence)

    def pause(self, sequence: S) -> None:
        sequence.paused = True
        self._changed |= sequence in self.waiting

    def resume(self, sequence: S) -> None:
        sequence.paused = False
        if sequence.lockstep:
            sequence.credits += 1
            sequence.was_resumed = True
            self._lockstep_active = True
        if sequence.slot is None:
            self._changed |= sequence in self.waiting

    def held_tokens(self) -> int:
        """The KV tokens that the running sequences need for the next step."""
        lengths, page, pages = self.kv_cache.lengths, self._capacity.page_tokens, 0
        step_tokens, lookahead = self._capacity.step_tokens, self._lookahead
        for slot, sequence in self._in_slot.items():  # Runs at every step, so it avoids min().
            known, reach = len(sequence.tokens), lengths[slot] + step_tokens
            needed = (known if known < reach else reach) + lookahead
            pages -= -(needed if needed < sequence.max_length else sequence.max_length) // page
        return pages * page - self.kv_cache.running_overlap

    def schedule(self) -> list[ScheduledSequence[S]]:
        """Returns the next step's sequences, or an empty list if none can advance."""
        now = time.monotonic()
        if self._lockstep_active:
            self._lockstep_active_at = now
        self._lockstep_stalled = now - self._lockstep_active_at > STALLED_SECONDS
        if checkpoints := self._checkpoints:
            checkpoints.take_checkpoints()
        held = self._preempt_until_step_fits()
        changed = self._changed or bool(self._inherited_priority)
        self._changed, self._inherited_priority = False, {}
        if self.waiting and (changed or any(map(self._is_stalled, self.running))):
            self._admit()
            if checkpoints:  # Some may be due where a sequence starts.
                checkpoints.take_checkpoints()
            held = self._preempt_until_step_fits()
        self.kv_cache.shrink_cache(self._capacity.total_tokens - held)

        stops = checkpoints.stops if checkpoints else None
        step = StepBuilder[S](self._capacity, self.kv_cache.lengths, stops)
        step.fill(self.running, self.prefill_budget, self._inherited_priority)
        self.scheduled_tokens, self.draft_limit = held, step.draft_limit
        self._lockstep_active = any(scheduled.sequence.lockstep for scheduled in step.scheduled)
        return step.scheduled

    def _preempt_until_step_fits(self) -> int:
        """Returns the KV tokens that the remaining sequences hold."""
        while (held := self.held_tokens()) > self._capacity.total_tokens:
            self._preempt(self._select_victim())
        return held

    def _admit(self) -> None:
        self.kv_cache.index_progress()
        self._admission_budget = None
        known = set(self._queue)
        heap = [(group.queue_order(), group) for group in known]
        heapq.heapify(heap)
        blocked: list[tuple[SequenceGroup[S], int]] = []  # With the KV tokens that each needs.
        while heap:
            _, group = heapq.heappop(heap)
            sequence = next((s for s in group.waiting if not s.paused), None)
            if sequence is None:
                continue
            # Short requests overtake a blocked one until their total KV reaches what it needs.
            size = self._reserved_tokens(sequence)
            if blocked and (group.running or group.priority > blocked[0][0].priority):
                return
            if any(other.overtaken_tokens + size > need for other, need in blocked):
                continue
            preemptions = self.preemptions
            blocker = self._try_admit(sequence)
            if self.preemptions > preemptions:  # Preempted groups rejoin this pass, in queue order.
                for other in self._queue - known:
                    heapq.heappush(heap, (other.queue_order(), other))
                known |= self._queue
            if blocker in (_Blocker.PREFIX, _Blocker.LOCKSTEP_KV):
                continue
            if blocker and sequence.lockstep:
                self._changed = True  # Retry after this step, when its blockers have paused.
                return
            if blocker is _Blocker.SLOT:
                return
            if blocker:
                blocked.append((group, size))
                continue
            for other, _ in blocked:
                other.overtaken_tokens += size
            group.overtaken_tokens = 0
            if group.waiting:
                heapq.heappush(heap, (group.queue_order(), group))

    def _try_admit(self, sequence: S) -> _Blocker | None:
        """Starts the sequence, preempting others if it may. Otherwise returns what blocks it."""
        key, kv_cache, pending = sequence.key(), self.kv_cache, sequence.pending_prompt_logprobs
        # A cached prefix has no logits, so it must end before the first position that needs them.
        limit = pending.start if pending else len(sequence.tokens) - 1
        source, length = kv_cache.best_prefix(key, limit)
        if self._defer_for_prefix(sequence, key, length, limit):
            return _Blocker.PREFIX
        while True:
            shared = kv_cache.shared_with_running(source, length)
            if (blocker := self._find_blocker(sequence, shared)) is None:
                break
            if blocker is _Blocker.KV_SPACE and self._blocked_by_lockstep(sequence, shared):
                return _Blocker.LOCKSTEP_KV
            victim = self._select_victim()
            if not self._can_preempt(victim, sequence, blocker):
                return blocker
            self._preempt(victim)

        if kv_cache.host.index.match(key, limit)[1] > length:
            kv_cache.swap_in(key, limit, length, self._capacity.total_tokens - self.held_tokens())
            source, length = kv_cache.best_prefix(key, limit)
        overlap = kv_cache.running_overlap
        if self._checkpoints:
            slot = self._checkpoints.admit(sequence, key, source, limit)
        else:
            slot = kv_cache.acquire(key, source, length)
        sequence.slot = slot
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = kv_cache.lengths[slot]
        self._dequeue(sequence)
        self._in_slot[slot] = sequence
        sequence.group.running.append(sequence)
        bisect.insort(self.running, sequence, key=SequenceState.running_order)
        if self._admission_budget:
            unreserved, pending_prefill = self._admission_budget
            unreserved -= self._reserved_tokens(sequence) - (kv_cache.running_overlap - overlap)
            pending_prefill += self._pending_prefill(sequence, slot)
            self._admission_budget = unreserved, pending_prefill
        return None

    def _defer_for_prefix(self, sequence: S, key: PrefixKey, found: int, limit: int) -> bool:
        """Whether to wait for a running sequence that is computing more of the same prefix."""
        gain = 1 if sequence.deferred else _MIN_DEFERRED_PREFIX_TOKENS
        wanted = self.kv_cache.padded_tokens(found + gain)  # Only whole pages can be shared.
        sequence.deferred = False
        for slot, computing in self.kv_cache.prefilling.items() if wanted <= limit else ():
            if not key.shares(computing, wanted) or (leader := self._in_slot[slot]).paused:
                continue
            # A lock-step sequence waits only for another, as no other is sure to be in a step.
            if sequence.lockstep and not leader.lockstep:
                continue
            if not self._checkpoints or self._checkpoints.promise(slot, key, found, limit):
                priority = sequence.group.priority, key.length - found
                inherited = self._inherited_priority
                inherited[leader] = min(priority, inherited.get(leader, priority))
                sequence.deferred = True
                break
        return sequence.deferred

    def _find_blocker(self, sequence: S, shared: int) -> _Blocker | None:
        kv_cache, total = self.kv_cache, self._capacity.total_tokens
        if len(self.running) == self._capacity.slots:
            return _Blocker.SLOT
        if sequence.lockstep:  # It needs no headroom, as it preempts others when it grows.
            length = min(len(sequence.tokens) + self._lookahead, sequence.max_length)
            need = kv_cache.padded_tokens(length)
            return _Blocker.KV_SPACE if need - shared > total - self.held_tokens() else None
        if self._admission_budget is None:
            self._admission_budget = (
                total - sum(map(self._reserved_tokens, self.running)) + kv_cache.running_overlap,
                sum([self._pending_prefill(s, slot) for slot, s in self._in_slot.items()]),
            )
        unreserved, pending_prefill = self._admission_budget
        need = self._reserved_tokens(sequence) - shared
        # A short request will probably finish before long prompts fill the KV reserved for them.
        overcommit = pending_prefill // 2 if need * _OVERCOMMIT_RATIO <= pending_prefill else 0
        return _Blocker.KV_SPACE if need > unreserved + overcommit else None

    def _blocked_by_lockstep(self, sequence: S, shared: int) -> bool:
        """Whether the sequence would not fit even if only lock-step sequences were running."""
        taken = [
            self._reserved_tokens(s) - self._pending_prefill(s, slot)
            for slot, s in self._in_slot.items()
            if s.lockstep and not self._is_stalled(s)
        ]
        left = self._capacity.total_tokens - sum(taken)
        return not sequence.lockstep and self._reserved_tokens(sequence) - shared > left

    def _reserved_tokens(self, sequence: S) -> int:
        """The KV that admission sets aside for a sequence: its tokens, plus headroom to grow."""
        length = min(len(sequence.tokens) + _HEADROOM_TOKENS, sequence.max_length)
        return self.kv_cache.padded_tokens(length)

    def _pending_prefill(self, sequence: S, slot: int) -> int:
        """The prompt tokens that will still be uncomputed after the next step."""
        left = len(sequence.tokens) - self.kv_cache.lengths[slot]
        return max(0, left - self._capacity.step_tokens)

    def _is_stalled(self, sequence: S) -> bool:
        """Whether its client has stopped reading the stream, or stopped making lock-step calls."""
        return sequence.paused and (self._lockstep_stalled or not sequence.lockstep)

    def _select_victim(self) -> S:
        """The running sequence to preempt first."""

        def victim_order(s: S) -> tuple[bool, bool, bool, int, int, int]:
            group = s.group
            state = self._is_stalled(s), not s.lockstep, s.paused
            return *state, group.priority, len(group.running), s.arrival

        return max(self.running, key=victim_order)

    def _can_preempt(self, victim: S, sequence: S, blocker: _Blocker) -> bool:
        theirs, ours = victim.group, sequence.group
        if self._is_stalled(victim):
            return True
        if victim.lockstep:
            # One that runs ahead is never seen paused. Only a newcomer preempts it, or they loop.
            is_new = sequence.num_cached_tokens is None
            return sequence.lockstep and (victim.paused or (victim.was_resumed and is_new))
        if sequence.lockstep or theirs.priority != ours.priority:
            return sequence.lockstep or theirs.priority > ours.priority
        # Sizes differ, so preempting for KV might never fit a request's second sequence.
        worthwhile = blocker is _Blocker.SLOT or not ours.running
        return worthwhile and len(theirs.running) > len(ours.running) + 1

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence, resumes=True)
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
