"""Each slot's page table, with reference counts. Only full pages are shared, so none is copied."""

from array import array
from typing import TypeAlias

SCRATCH_PAGE = 0  # Padding writes here, and nothing reads it.

PageTable: TypeAlias = "array[int]"
"""int32, so that a step copies it as bytes."""


class Pages:
    def __init__(self, slots: int, pages: int, page_tokens: int) -> None:
        """`pages` does not count the scratch page."""
        self.page_tokens = page_tokens
        self.of_slot: list[PageTable] = [array("i") for _ in range(slots)]
        self._free = list(range(pages, SCRATCH_PAGE, -1))
        self._ref_counts = [0] * (pages + 1)

    @property
    def free(self) -> int:
        return len(self._free)

    def pages_needed(self, slot: int, length: int) -> int:
        return max(0, -(-length // self.page_tokens) - len(self.of_slot[slot]))

    def extend(self, slot: int, length: int) -> None:
        pages = self.of_slot[slot]
        while len(pages) * self.page_tokens < length:
            if not self._free:
                raise RuntimeError("The KV cache has no free page.")
            page = self._free.pop()
            self._ref_counts[page] = 1
            pages.append(page)

    def share(self, source: int, target: int, length: int) -> int:
        self.of_slot[target] = self.of_slot[source][: length // self.page_tokens]
        for page in self.of_slot[target]:
            self._ref_counts[page] += 1
        return len(self.of_slot[target]) * self.page_tokens

    def truncate(self, slot: int, length: int) -> int:
        pages = self.of_slot[slot]
        length = self._writable(slot, length)
        while len(pages) > -(-length // self.page_tokens):
            page = pages.pop()
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free.append(page)
        return length

    def _writable(self, slot: int, length: int) -> int:
        """Rounds down a length in a shared page, which appending would overwrite."""
        whole, rest = divmod(length, self.page_tokens)
        is_shared = rest and self._ref_counts[self.of_slot[slot][whole]] > 1
        return length - rest if is_shared else length
