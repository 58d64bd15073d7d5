"""Threads for the slow parts of preparing a request, with large inputs apart from small ones."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class SerialExecutor:
    """One job at a time: each has its own peak of memory, and competes with the event loop."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        # Jobs wait here, as the executor's queue would keep the inputs of clients that have left.
        self._lock = asyncio.Lock()

    async def run(self, work: Callable[[], T]) -> T:
        await self._lock.acquire()
        job = asyncio.get_running_loop().run_in_executor(self._thread, work)
        job.add_done_callback(self._finished)
        try:
            await asyncio.wait([job])  # A client that leaves does not free the lane early.
            return job.result()
        finally:
            del job  # An error's traceback would make a cycle, and keep the input.

    def _finished(self, job: asyncio.Future[T]) -> None:
        self._lock.release()
        if not job.cancelled():
            job.exception()  # Or asyncio logs the refusal of a client that has left.
