"""The pooling engine's interface for the event loop."""

import asyncio
import contextlib
from collections.abc import Callable

from arriero.backends.pooling.contract import PoolingBackend
from arriero.engine.lifecycle import BaseEngine
from arriero.engine.pooling.core import Ended, PoolingCore, PoolingStepStats
from arriero.engine.pooling.job import Job, Vector
from arriero.errors import ArrieroError, RequestError, UnavailableError


class PoolingEngine(BaseEngine):
    _core: PoolingCore

    def __init__(
        self, backend: PoolingBackend, step_timeout: float = 600.0, packed_tokens: int | None = None
    ) -> None:
        super().__init__(backend.description, step_timeout)
        self.capacity = backend.capacity
        self.on_step: Callable[[PoolingStepStats], None] = lambda _: None
        """Called on the engine's thread."""
        self._active: dict[Job, asyncio.Future[ArrieroError | None]] = {}
        self._core = PoolingCore(
            backend,
            on_ended=lambda ended: self._call_on_loop(lambda: self._deliver(ended)),
            on_step=lambda stats: self.on_step(stats),
            on_failure=lambda reason: self._call_on_loop(lambda: self._fail(reason)),
            packed_tokens=packed_tokens,
        )

    @property
    def in_flight(self) -> int:
        """Requests, whatever their count of inputs."""
        return len(self._active)

    @property
    def started(self) -> int:
        """The requests in flight that have had an input in a step."""
        return sum(job.started_at is not None for job in self._active)

    @property
    def pending_inputs(self) -> int:
        return sum(len(job.inputs) - len(job.results) for job in self._active)

    async def run(self, job: Job) -> list[Vector]:
        """The results, in the inputs' order. Cancelling this drops the inputs that have not run."""
        if self.failure:
            raise UnavailableError(self.failure)
        longest = self.capacity.sequence_tokens
        # Anything else would never be scheduled, or would fail other requests' step.
        if not job.inputs or not all(0 < len(each.tokens) <= longest for each in job.inputs):
            raise RequestError(f"Give at least one input, each of 1 to {longest} tokens.")
        self._active[job] = self._loop.create_future()
        self._core.add(job)
        try:
            if error := await self._active[job]:
                raise error
        finally:
            error = None  # Its traceback would make a cycle, and keep the inputs.
            del self._active[job]
            if not job.is_done:
                self._core.remove(job)
        return [job.results[index] for index in range(len(job.inputs))]

    def _attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # A step may outlast the loop at shutdown.
            self._loop.call_soon_threadsafe(callback)

    def _deliver(self, ended: Ended) -> None:
        for job, error in ended.items():
            self._end(job, error)

    def _end(self, job: Job, error: ArrieroError | None) -> None:
        if (waiter := self._active.get(job)) and not waiter.done():
            waiter.set_result(error)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._core.stop()
        for job in self._active:
            self._end(job, UnavailableError(reason))
