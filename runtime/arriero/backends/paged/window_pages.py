"""The smaller pool of the layers with a window, as a cache of the main pool's pages.

A page of the main pool has at most one twin here, so slots share twins as they share pages. The
twins in a slot's window are pinned. The others stay, for a prompt that has an earlier part of the
slot as its prefix, until the pool needs them: the one that was unpinned first goes first.
"""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from arriero.backends.contract import Capacity
from arriero.backends.paged.pages import SCRATCH_PAGE, Pages

Extent = tuple[int, int, int]
"""A slot, and its length before and after a step."""


def _pages_behind(window: int, page_tokens: int) -> int:
    """How many earlier pages the first token of a page attends to."""
    return -(-(window - 1) // page_tokens)


def most_pinned_pages(capacity: Capacity) -> int:
    """A pool of this size never runs out.

    A slot pins the page of its next token and those behind it. The further n - 1 tokens of a chunk
    reach at most 1 + (n - 1) / page_tokens more pages.
    """
    page, step = capacity.page_tokens, capacity.step_tokens
    at_rest = capacity.all_slots * (_pages_behind(capacity.window_tokens, page) + 1)
    return at_rest + min(capacity.slots, step) + step // page


class WindowedPages(Pages):
    def __init__(self, slots: int, pages: int, page_tokens: int, window: int, twins: int) -> None:
        """Neither `pages` nor `twins` counts the scratch page."""
        super().__init__(slots, pages, page_tokens)
        self.twin_of = np.full(pages + 1, SCRATCH_PAGE, np.int32)
        self._behind = _pages_behind(window, page_tokens)
        self._free_twins = list(range(twins, SCRATCH_PAGE, -1))
        self._pin_counts = [0] * (pages + 1)
        self._unpinned: OrderedDict[int, None] = OrderedDict()  # Pages that still have a twin.
        self._pinned = [range(0)] * slots  # Indexes in each slot's page table.
        self._last_step: dict[int, int] = {}  # Its slots, and their lengths after it.

    def start_step(self, extents: Sequence[Extent]) -> None:
        """Gives a twin to each page that the step writes. Call it in the order of the launches."""
        before, self._last_step = self._last_step, {slot: end for slot, _, end in extents}
        for slot in before.keys() - self._last_step.keys():
            self._pin(slot, self._window(before[slot], before[slot]))
        new: list[int] = []
        for slot, start, end in extents:
            if (window := self._window(start, end)) != self._pinned[slot]:
                new += self.of_slot[slot][self._pinned[slot].stop : window.stop]
                self._pin(slot, window)
        for page in new:  # Only now is all unpinned that has left a window.
            if not self._free_twins:
                self._drop_twin(next(iter(self._unpinned)))
            self.twin_of[page] = self._free_twins.pop()

    def share(self, source: int, target: int, length: int) -> int:
        length -= length % self.page_tokens
        if not self._has_window(source, length):
            return 0
        super().share(source, target, length)
        self._pin(target, self._window(length, length))
        return length

    def truncate(self, slot: int, length: int) -> int:
        length = self._writable(slot, length)
        if not self._has_window(slot, length):
            length = 0
        self._last_step.pop(slot, None)
        self._pin(slot, self._window(length, length))
        free = len(self._free)
        super().truncate(slot, length)
        for page in self._free[free:]:
            if page in self._unpinned:
                self._drop_twin(page)
        return length

    def _window(self, start: int, end: int) -> range:
        """The pages that tokens `start` to `end` use. `share` may round `start` down to a page."""
        size = self.page_tokens
        return range(max(0, start // size - self._behind), -(-end // size))

    def _has_window(self, slot: int, length: int) -> bool:
        window = self._window(length, length)
        return bool(self.twin_of[self.of_slot[slot][window.start : window.stop]].all())

    def _pin(self, slot: int, window: range) -> None:
        table, before, self._pinned[slot] = self.of_slot[slot], self._pinned[slot], window
        for index in _outside(window, before):
            self._pin_counts[table[index]] += 1
            self._unpinned.pop(table[index], None)
        for index in _outside(before, window):
            self._pin_counts[table[index]] -= 1
            if not self._pin_counts[table[index]]:
                self._unpinned[table[index]] = None

    def _drop_twin(self, page: int) -> None:
        del self._unpinned[page]
        self._free_twins.append(int(self.twin_of[page]))
        self.twin_of[page] = SCRATCH_PAGE


def _outside(these: range, those: range) -> list[int]:
    below = range(these.start, min(these.stop, those.start))
    return [*below, *range(max(these.start, those.stop), these.stop)]
