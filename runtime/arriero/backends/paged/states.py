"""Each slot's row in the pool of recurrent states. Slots share a row until one of them goes on."""

from collections import Counter
from collections.abc import Sequence

from arriero.backends.contract import Chunk

SCRATCH_ROW = 0  # Padding writes here. It is also the row of an empty slot.


class StateRows:
    def __init__(self, slots: int) -> None:
        self.lengths = [0] * slots
        """The tokens that each slot's state sums up."""
        self._of_slot = [SCRATCH_ROW] * slots
        self._free = list(range(slots, SCRATCH_ROW, -1))
        self._ref_counts = [0] * (slots + 1)

    def in_turns(self, chunks: Sequence[Chunk]) -> list[Sequence[Chunk]]:
        """Divides a step, if all the slots that share a row are in it.

        The last of them will overwrite the row, and so must wait until the others have read it.
        """
        readers: Counter[int] = Counter()
        first, second = [], []
        for chunk in chunks:
            row = self._of_slot[chunk.slot]
            if self._ref_counts[row] > 1:
                readers[row] += 1
                if readers[row] == self._ref_counts[row]:
                    second.append(chunk)
                    continue
            first.append(chunk)
        return [first, second] if second else [first]

    def advance(self, slot: int, length: int) -> tuple[int, int]:
        """Returns the row that the slot's step reads, and the one that it writes."""
        source = self._of_slot[slot]
        if self._ref_counts[source] != 1:
            self.release(slot)
            self._hold(slot, self._free.pop())
        self.lengths[slot] = length
        return source, self._of_slot[slot]

    def share(self, source: int, target: int) -> None:
        if length := self.lengths[source]:
            self._hold(target, self._of_slot[source])
            self.lengths[target] = length

    def release(self, slot: int) -> None:
        row, self._of_slot[slot], self.lengths[slot] = self._of_slot[slot], SCRATCH_ROW, 0
        if row != SCRATCH_ROW:
            self._ref_counts[row] -= 1
            if not self._ref_counts[row]:
                self._free.append(row)

    def _hold(self, slot: int, row: int) -> None:
        self._of_slot[slot] = row
        self._ref_counts[row] += 1
