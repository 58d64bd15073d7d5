"""The prefix cache of a backend that cannot cut a slot back: one with a state, or with windows.

Only a slot whose every token is a prefix of a prompt can serve it. The slot of a finished sequence
often is not, as a chat template renders the last answer in its own way. So a prefill stops at a few
positions, and its slot is shared into a spare one there: that cached slot is a checkpoint.

A conversation keeps one checkpoint and its last answer. The checkpoints of its earlier turns are
spent, and are the first to go.
"""

import enum
from dataclasses import dataclass
from itertools import islice

from arriero.backends.contract import Backend
from arriero.engine.host_cache import HostEntry
from arriero.engine.kv_cache_manager import KVCacheManager
from arriero.engine.prefix_index import PrefixKey
from arriero.engine.sequence import SequenceState

_MIN_GAIN_TOKENS = 32  # Fewer tokens than this are not worth a slot and one more step.
_TAIL_TOKENS = 16  # A template may drop the end of a prompt from the next one, such as `<think>`.
_ANSWER_SHARE = 4  # Answers push out checkpoints only while they have 1 in so many cached slots.


class _Use(enum.Enum):
    TURN = enum.auto()  # Before a prompt's end: for the next turn, a retry or another choice.
    MID_TURN = enum.auto()  # The same after a tool's result. It does not replace that of the turn.
    BRANCH = enum.auto()  # Where prompts part, as after a system prompt. Nothing replaces it.


@dataclass(eq=False)
class _Checkpoint:
    use: _Use
    turn: "_Checkpoint | None" = None
    """For `MID_TURN`, the checkpoint at the start of its turn."""
    is_spent: bool = False


class CheckpointCache(KVCacheManager):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._recurrent = backend.capacity.recurrent
        self._checkpoints: dict[int, _Checkpoint] = {}
        self._answers: dict[int, None] = {}  # Finished slots that follow a checkpoint, in order.
        self._running: dict[int, SequenceState] = {}
        self.stops: dict[int, dict[int, _Use]] = {}
        """For running slots, the lengths at which a checkpoint is due, and so a chunk must end."""

    def best_prefix(self, key: PrefixKey, limit: int) -> tuple[int | None, int]:
        for slot in self._index.prefixes_of(key, limit):
            length = self._index.length(slot)
            if slot in self._cached or (length == self.lengths[slot] and not length % self._page):
                return slot, length
        return None, 0

    def admit(self, sequence: SequenceState, key: PrefixKey, source: int | None, limit: int) -> int:
        """Like `acquire`, and plans the sequence's checkpoints."""
        common = max(self._index.match(key, limit)[1], self.host.index.match(key, limit)[1])
        checkpoint = None if source is None else self._checkpoints.get(source)
        if checkpoint and checkpoint.is_spent:  # Its own conversation has moved on.
            checkpoint.use, checkpoint.is_spent = _Use.BRANCH, False
        if source in self._cached and not (checkpoint and checkpoint.use is _Use.BRANCH):
            common = 0  # It goes on with a conversation, and parts only from the last answer.
        slot = self._resume(key, source, limit)
        self._running[slot] = sequence
        self._plan_stops(slot, key, self._whole_pages(common))
        return slot

    def _resume(self, key: PrefixKey, source: int | None, limit: int) -> int:
        length = 0 if source is None else self.lengths[source]
        # With only windows, a part of a slot may still be there.
        longer, longest = (None, 0) if self._recurrent else self._index.match(key, limit)
        if self._whole_pages(longest) <= length:
            longer = None
        slot = None
        if source not in self._cached or source in self._checkpoints or longer is not None:
            slot = self._free.pop() if self._free else self._victim(keep=source)
        if slot is None:
            assert source is not None
            slot = source
        if slot in self._cached:
            self._swap_out(slot, length if slot == source else longest * (slot == longer))
            self._remove_cached(slot)
        if slot != source:
            if slot == longer:
                self.truncate(slot, longest)
            else:
                self._release(slot)
                if longer is not None:
                    self._share(longer, slot, longest)
            if source is not None and self.lengths[slot] < self._whole_pages(length):
                self._release(slot)
                self._share(source, slot, length)
            if source is not None and source in self._cached:
                self._cached.move_to_end(source)
        self._start(slot, key)
        return slot

    def _plan_stops(self, slot: int, key: PrefixKey, branch: int) -> None:
        sequence, found = self._running[slot], self.lengths[slot]
        last = max([self.lengths[each] for each in self._checkpoints_in(key, found)], default=0)
        # If the slot is past it already, the first whole page will do, even in the output.
        end = max(self._before_tail(sequence), self.padded_tokens(found))
        stops = {}
        if found <= branch <= end and branch >= last + _MIN_GAIN_TOKENS:
            stops[branch], last = _Use.BRANCH, branch
        if found < sequence.prompt_length and end >= last + _MIN_GAIN_TOKENS:
            stops[end] = _Use.MID_TURN if sequence.mid_turn else _Use.TURN
        if stops:
            self.stops[slot] = stops

    def promise(self, slot: int, key: PrefixKey, found: int, limit: int) -> bool:
        """Has a prefilling slot leave a checkpoint of `key` after `found`, if that is of use."""
        common = min(key.common_length(self.prefilling[slot]), limit)
        position = self._whole_pages(common)
        least = max(found, position - _MIN_GAIN_TOKENS)
        planned = max([s for s in self.stops.get(slot, ()) if least < s <= position], default=0)
        if not planned and position < max(self.lengths[slot], found + _MIN_GAIN_TOKENS):
            return False
        if not planned or common < limit:
            self.stops.setdefault(slot, {})[planned or position] = _Use.BRANCH
        return True

    def take_checkpoints(self) -> None:
        """Call this between any two steps."""
        for slot, stops in list(self.stops.items()):
            if use := stops.get(self.lengths[slot]):
                self._take(slot, use)
            for position in [each for each in stops if each <= self.lengths[slot]]:
                del stops[position]
            if not stops:
                del self.stops[slot]

    def _take(self, slot: int, use: _Use) -> None:
        sequence, length = self._running[slot], self.lengths[slot]
        key = sequence.key()
        earlier = self._checkpoints_in(key, length)
        if earlier and self.lengths[earlier[0]] == length:
            return
        checkpoint = _Checkpoint(use)
        if use is _Use.MID_TURN:
            starts = (self._checkpoints[each] for each in earlier)
            checkpoint.turn = next((each for each in starts if each.use is _Use.TURN), None)
        if use is not _Use.BRANCH:
            # One in the tail or the output may be of no use, so the one before it stays.
            self._spend(earlier[length > self._before_tail(sequence) :], use)
        if not self._free:
            if (victim := self._victim()) is None:
                return
            self._evict(victim)
        self._share(slot, self._free[-1], length)
        if self.lengths[self._free[-1]]:
            self._checkpoints[self._free[-1]] = checkpoint
            self._add_cached(self._free.pop(), key)

    def _spend(self, slots: list[int], successor: _Use) -> None:
        spent = {self._checkpoints[slot] for slot in slots}
        spent = {each for each in spent if _replaces(successor, each)}
        for each in self._checkpoints.values() if spent else ():
            # Those in the middle of a spent turn need not be prefixes of the next turn.
            each.is_spent |= each in spent or (each.use is _Use.MID_TURN and each.turn in spent)

    def discard(self, slot: int) -> None:
        """What gave bad logits may be in the slot's checkpoints too."""
        key = self._running[slot].key()
        for each in self._checkpoints_in(key, self.lengths[slot]):
            self._checkpoints[each].is_spent = True  # So it is not saved.
            self._evict(each)
        for saved in self.host.index.prefixes_of(key, self.lengths[slot]):
            self.host.remove(saved)
        super().discard(slot)

    def mark_cached(self, slot: int, key: PrefixKey, resumes: bool = False) -> None:
        sequence = self._running.pop(slot)
        self.stops.pop(slot, None)
        super().mark_cached(slot, key)
        own = self._checkpoints_in(key, key.length)
        for each in reversed(own):  # So they outlast the slot, which serves fewer prompts.
            self._cached.move_to_end(each)
        kept = max(self.lengths[own[0]] if own else 0, self._best_saved(key, key.length)[1])
        least = max(0, self._before_tail(sequence) - _MIN_GAIN_TOKENS)
        if kept > least and slot in self._cached and not resumes:
            self._answers[slot] = None

    def shrink_cache(self, tokens: int) -> None:
        if self.cached_tokens <= tokens:
            return
        if not self._shares_pages:  # Others need not go for one that cannot stay anyway.
            for slot in [s for s in self._cached if self.padded_tokens(self.lengths[s]) > tokens]:
                self._evict(slot)
        for slot in self._eviction_order() if self.cached_tokens > tokens else ():
            if self._shared.held_by_running(slot, self.lengths[slot]) < self.lengths[slot]:
                self._evict(slot)
                if self.cached_tokens <= tokens:
                    return

    def _victim(self, keep: int | None = None) -> int | None:
        return next((slot for slot in self._eviction_order() if slot != keep), None)

    def _eviction_order(self) -> list[int]:
        spent = [slot for slot, checkpoint in self._checkpoints.items() if checkpoint.is_spent]
        excess = max(0, len(self._answers) - len(self._cached) // _ANSWER_SHARE)
        return list(dict.fromkeys([*spent, *islice(self._answers, excess), *self._cached]))

    def _remove_cached(self, slot: int) -> None:
        super()._remove_cached(slot)
        self._checkpoints.pop(slot, None)
        self._answers.pop(slot, None)

    def _best_saved(self, key: PrefixKey, limit: int) -> tuple[HostEntry | None, int]:
        saved = next(iter(self.host.index.prefixes_of(key, limit)), None)
        return saved, saved.length if saved else 0

    def _restored(self, slot: int, saved: HostEntry) -> None:
        if isinstance(saved.note, _Checkpoint):
            self._checkpoints[slot] = saved.note

    def _swap_out(self, slot: int, keep: int) -> None:
        checkpoint, length = self._checkpoints.get(slot), self.lengths[slot]
        if self._host_backend is None or slot in self._answers or not self.host.fits(length):
            return
        # A checkpoint is lost to others even if its tokens stay, as the slot moves on.
        if checkpoint.is_spent if checkpoint else keep:
            return
        key = self._index.key(slot)
        if length - self._best_saved(key, length)[1] < _MIN_GAIN_TOKENS:
            return
        for entry in self.host.index.prefixes_of(key):
            earlier = entry.note
            if not isinstance(earlier, _Checkpoint) or (
                checkpoint and _replaces(checkpoint.use, earlier)
            ):
                self.host.remove(entry)
        self.host.make_room(length)
        self.host.add(key, self._host_backend.save(slot), checkpoint)

    def _checkpoints_in(self, key: PrefixKey, limit: int) -> list[int]:
        """Those that are a prefix of `key`, the longest first."""
        return [slot for slot in self._index.prefixes_of(key, limit) if slot in self._checkpoints]

    def _before_tail(self, sequence: SequenceState) -> int:
        return self._whole_pages(max(0, sequence.prompt_length - _TAIL_TOKENS))

    def _whole_pages(self, tokens: int) -> int:
        return tokens - tokens % self._page


def _replaces(use: _Use, earlier: _Checkpoint) -> bool:
    return use is not _Use.BRANCH and earlier.use in (use, _Use.MID_TURN)
