"""A single-threaded executor for the slow parts of preparing a request."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class SerialExecutor:
    """Runs one job at a time, as each adds to peak memory and competes for the GIL."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        # Jobs wait on this lock, as the pool's queue would keep the inputs of cancelled requests.
        self._lock = asyncio.Lock()

    async def run(self, work: Callable[[], T]) -> T:
        await self._lock.acquire()
        job = asyncio.get_running_loop().run_in_executor(self._thread, work)
        job.add_done_callback(self._finished)
        try:
            await asyncio.wait([job])  # Cancelling this leaves the lock held until the job ends.
            return job.result()
        finally:
            del job  # An error's traceback would make a cycle, and keep the input.

    def _finished(self, job: asyncio.Future[T]) -> None:
        self._lock.release()
        if not job.cancelled():
            job.exception()  # Otherwise asyncio logs a cancelled request's error as unretrieved.
