"""Times the admission of a conversation's next turn, beside many that share its system prompt.

The scheduler and the paged backend's page tables are the real ones. No model runs.
"""

import random
import statistics
import time
from typing import Any, cast

from arriero.backends.contract import Capacity, Description
from arriero.backends.paged.backend import PagedBackend
from arriero.backends.paged.layout import Shapes
from arriero.engine.prompt import Prompt
from arriero.engine.scheduler import Scheduler
from arriero.engine.sequence import SequenceState
from benchmarks.figures import table

_SYSTEM_TOKENS = 8000
_TURN_TOKENS = 64
_SAMPLES = 256  # Of first turns, and of next turns.


class Conversations:
    def __init__(self, count: int) -> None:
        capacity = Capacity(128, 16384, 1 << 20, 512, 128, page_tokens=16, spare_slots=4096)
        description = Description("none", "cpu", "none")
        self._backend = PagedBackend[Any](cast(Any, None), Shapes(capacity), description, 1, False)
        self._scheduler = Scheduler[SequenceState](self._backend)
        self._chance = random.Random(count)
        self._system = self._tokens(_SYSTEM_TOKENS)
        self._histories = [self._turn(self._system)[0] for _ in range(count)]

    def next_turn(self) -> tuple[float, float]:
        number = self._chance.randrange(len(self._histories))
        self._histories[number], packing, admitting = self._turn(self._histories[number], True)
        return packing, admitting

    def first_turn(self) -> tuple[float, float]:
        return self._turn(self._system, True)[1:]

    def _tokens(self, count: int) -> list[int]:
        return self._chance.choices(range(128_000), k=count)

    def _turn(self, history: list[int], cached: bool = False) -> tuple[list[int], float, float]:
        """Returns the new history, and the milliseconds on the event loop and engine thread."""
        scheduler, tokens = self._scheduler, history + self._tokens(_TURN_TOKENS)
        started = time.perf_counter()
        sequence = SequenceState(Prompt(tokens), len(tokens) + 1)
        packed = time.perf_counter()
        scheduler.add(sequence)
        scheduler.schedule()
        admitted = time.perf_counter()
        if sequence.slot is None or (cached and sequence.num_cached_tokens != len(history)):
            raise SystemExit("A conversation was not found in the cache.")
        self._backend._pages.extend(sequence.slot, len(tokens))  # As its steps would.
        scheduler.kv_cache.lengths[sequence.slot] = len(tokens)
        scheduler.remove(sequence)
        return tokens, 1000 * (packed - started), 1000 * (admitted - packed)


def main() -> None:
    caches = {count: Conversations(count) for count in (256, 2560)}
    rows = []
    for name, turn in (("Next", Conversations.next_turn), ("First", Conversations.first_turn)):
        # Interleaved, so that both cache sizes see the same machine noise.
        samples = [[turn(cache) for cache in caches.values()] for _ in range(_SAMPLES)]
        for count, times in zip(caches, zip(*samples, strict=True), strict=True):
            columns = *zip(*times, strict=True), map(sum, times)
            rows.append((f"{count:,}", name, *(f"{statistics.median(c):.2f}" for c in columns)))
    print(table(("Conversations", "Turn", "Packing, ms", "Scheduling, ms", "Both, ms"), rows))


if __name__ == "__main__":
    main()
