"""Spreads a burst of work over iterations of the event loop, so that other work can run between."""

import asyncio
from collections import deque
from collections.abc import Callable


class ThrottledQueue:
    def __init__(self, per_iteration: int) -> None:
        self._per_iteration = per_iteration
        self._waiting: deque[Callable[[], None]] = deque()
        self._scheduled = False

    def add(self, work: Callable[[], None]) -> None:
        self._waiting.append(work)
        self._schedule()

    def _schedule(self) -> None:
        if self._waiting and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._run_batch)

    def _run_batch(self) -> None:
        try:
            for _ in range(min(self._per_iteration, len(self._waiting))):
                self._waiting.popleft()()
        finally:
            self._scheduled = False
            self._schedule()
