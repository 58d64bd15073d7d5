"""Follows which pages several slots hold, so that they are counted once.

Equal tokens are not enough: two slots hold the same pages only where `Backend.share` made it so.
A slot has a chain of shared runs, and then pages of its own. Lengths are in tokens, of whole pages.
"""

from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class _Run:
    before: "_Run | None"
    end: int
    holders: int
    running: int
    """How many of the holders are."""

    @property
    def start(self) -> int:
        return self.before.end if self.before else 0


class SharedPages:
    def __init__(self) -> None:
        self._last: dict[int, _Run | None] = {}
        self._running: set[int] = set()
        self.running_overlap = 0
        """What the sum over running slots counts too often."""
        self.idle_overlap = 0
        """The same for idle slots, with all that a running slot holds too."""

    def share(self, source: int, target: int, length: int) -> None:
        """Comes before the target's `start`."""
        last = self._last.get(source)
        if length > (last.end if last else 0):
            self._last[source] = _Run(last, length, 1, int(source in self._running))
        self._last[target] = run = self._run_ending(source, length)
        self._count(run, None, 1, 0)

    def truncate(self, slot: int, length: int) -> None:
        last = self._last.get(slot)
        if last and length < last.end:
            self._last[slot] = kept = self._run_ending(slot, length)
            self._count(last, kept, -1, -(slot in self._running))

    def start(self, slot: int) -> None:
        self._running.add(slot)
        self._count(self._last.get(slot), None, 0, 1)

    def stop(self, slot: int) -> None:
        self._running.remove(slot)
        self._count(self._last.get(slot), None, 0, -1)

    def held_by_running(self, slot: int, length: int) -> int:
        """How much of the slot's first `length` tokens a running slot holds."""
        if slot in self._running:
            return length
        run = self._last.get(slot)
        while run and not run.running:
            run = run.before
        return min(length, run.end) if run else 0

    def held_by_others(self, slot: int) -> int:
        run = self._last.get(slot)
        while run and run.holders == 1:
            run = run.before
        return run.end if run else 0

    def _run_ending(self, slot: int, length: int) -> _Run | None:
        run = self._last.get(slot)
        while run and run.start >= length:
            run = run.before
        if run and run.end > length:
            run.before = _Run(run.before, length, run.holders, run.running)
            return run.before
        return run

    def _count(self, run: _Run | None, until: _Run | None, holders: int, running: int) -> None:
        while run and run is not until:
            self._tally(run, -1)
            run.holders += holders
            run.running += running
            self._tally(run, 1)
            run = run.before

    def _tally(self, run: _Run, sign: int) -> None:
        size, extra_running = sign * (run.end - run.start), max(0, run.running - 1)
        self.running_overlap += size * extra_running
        self.idle_overlap += size * (max(0, run.holders - 1) - extra_running)
