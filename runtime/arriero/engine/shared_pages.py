"""Tracks the KV pages that several slots share, so that each is counted once.

Equal tokens are not enough: two slots hold the same pages only where `Backend.share` made it so.
A slot has a chain of shared segments, then its own pages. Lengths are in tokens, and page-aligned.
"""

from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class _Segment:
    parent: "_Segment | None"
    end: int
    holders: int
    running: int
    """How many of the holders are running slots."""

    @property
    def start(self) -> int:
        return self.parent.end if self.parent else 0


class SharedPages:
    def __init__(self) -> None:
        self._last: dict[int, _Segment | None] = {}
        self._running: set[int] = set()
        self.running_overlap = 0
        """Tokens that a sum over the running slots' lengths counts more than once."""
        self.cached_overlap = 0
        """The same for cached slots, plus their tokens that a running slot also holds."""

    def share(self, source: int, target: int, length: int) -> None:
        """Call this before `start(target)`."""
        last = self._last.get(source)
        if length > (last.end if last else 0):
            self._last[source] = _Segment(last, length, 1, int(source in self._running))
        self._last[target] = segment = self._segment_ending_at(source, length)
        self._add_refs(segment, None, 1, 0)

    def truncate(self, slot: int, length: int) -> None:
        last = self._last.get(slot)
        if last and length < last.end:
            self._last[slot] = kept = self._segment_ending_at(slot, length)
            self._add_refs(last, kept, -1, -(slot in self._running))

    def start(self, slot: int) -> None:
        self._running.add(slot)
        self._add_refs(self._last.get(slot), None, 0, 1)

    def stop(self, slot: int) -> None:
        self._running.remove(slot)
        self._add_refs(self._last.get(slot), None, 0, -1)

    def held_by_running(self, slot: int, length: int) -> int:
        """How much of the slot's first `length` tokens a running slot holds."""
        if slot in self._running:
            return length
        segment = self._last.get(slot)
        while segment and not segment.running:
            segment = segment.parent
        return min(length, segment.end) if segment else 0

    def held_by_others(self, slot: int) -> int:
        segment = self._last.get(slot)
        while segment and segment.holders == 1:
            segment = segment.parent
        return segment.end if segment else 0

    def _segment_ending_at(self, slot: int, length: int) -> _Segment | None:
        segment = self._last.get(slot)
        while segment and segment.start >= length:
            segment = segment.parent
        if segment and segment.end > length:
            segment.parent = _Segment(segment.parent, length, segment.holders, segment.running)
            return segment.parent
        return segment

    def _add_refs(
        self, segment: _Segment | None, until: _Segment | None, holders: int, running: int
    ) -> None:
        while segment and segment is not until:
            self._update_overlap(segment, -1)
            segment.holders += holders
            segment.running += running
            self._update_overlap(segment, 1)
            segment = segment.parent

    def _update_overlap(self, segment: _Segment, sign: int) -> None:
        size, extra_running = sign * (segment.end - segment.start), max(0, segment.running - 1)
        self.running_overlap += size * extra_running
        self.cached_overlap += size * (max(0, segment.holders - 1) - extra_running)
