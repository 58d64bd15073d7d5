"""A queue of resources to reconcile, with the guarantees of client-go's workqueue.

A key is never worked on twice at once. However often it is added while it waits or runs, it runs
once more. A failure is retried after a delay that doubles.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from arriero_operator.objects.names import Key


@dataclass(frozen=True)
class Result:
    succeeded: bool
    requeue_after: float | None = None
    """Seconds after which to requeue the key."""


class WorkQueue:
    def __init__(
        self,
        work: Callable[[Key], Awaitable[Result]],
        first_delay: float = 1,
        longest_delay: float = 30,
    ) -> None:
        self._work = work
        self._first_delay = first_delay
        self._longest_delay = longest_delay
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._dirty: set[Key] = set()
        self._processing: set[Key] = set()
        self._delays: dict[Key, float] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return len(self._dirty)

    def add(self, key: Key) -> None:
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._processing:
                self._ready.put_nowait(key)

    async def run_worker(self) -> None:
        while True:
            key = await self._ready.get()
            self._dirty.remove(key)
            self._processing.add(key)
            result = await self._work(key)
            self._processing.remove(key)
            self._schedule(key, result)
            if key in self._dirty:
                self._ready.put_nowait(key)

    def _schedule(self, key: Key, result: Result) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        delay, earlier = result.requeue_after, self._delays.pop(key, None)
        if not result.succeeded:
            delay = min(2 * earlier, self._longest_delay) if earlier else self._first_delay
            self._delays[key] = delay
        if delay is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
