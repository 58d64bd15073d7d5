"""A queue of resources to reconcile, with the guarantees of client-go's workqueue.

A key is never worked on twice at once. However often it is added while it waits or runs, it runs
once more. A failure is retried after a delay that doubles.
"""

import asyncio
from collections.abc import Awaitable, Callable

# A namespace and a name.
Key = tuple[str, str]


class WorkQueue:
    def __init__(
        self,
        work: Callable[[Key], Awaitable[bool]],
        first_delay: float = 1,
        longest_delay: float = 30,
    ) -> None:
        """`work` returns whether it succeeded."""
        self._work = work
        self._first_delay = first_delay
        self._longest_delay = longest_delay
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._running: set[Key] = set()
        self._retries: dict[Key, tuple[float, asyncio.TimerHandle]] = {}

    def add(self, key: Key) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._running:
                self._ready.put_nowait(key)

    async def run_worker(self) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.remove(key)
            self._running.add(key)
            succeeded = await self._work(key)
            self._running.remove(key)
            self._schedule_retry(key, succeeded)
            if key in self._wanted:
                self._ready.put_nowait(key)

    def _schedule_retry(self, key: Key, succeeded: bool) -> None:
        delay = self._first_delay
        if earlier := self._retries.pop(key, None):
            earlier[1].cancel()
            delay = min(2 * earlier[0], self._longest_delay)
        if not succeeded:
            self._retries[key] = delay, asyncio.get_running_loop().call_later(delay, self.add, key)
