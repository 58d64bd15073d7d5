"""The pooling engine's thread. It goes from step to step without waiting for the event loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from arriero.backends.pooling.contract import PoolingBackend
from arriero.engine.lifecycle import Core
from arriero.engine.pooling.job import Job
from arriero.engine.pooling.scheduler import PoolingScheduler, Step
from arriero.errors import GenerationError, Setting

Ended = dict[Job, GenerationError | None]


@dataclass(frozen=True)
class PoolingStepStats:
    inputs: int
    tokens: int
    forward_seconds: float
    total_seconds: float


class PoolingCore(Core):
    def __init__(
        self,
        backend: PoolingBackend,
        on_ended: Callable[[Ended], None],
        on_step: Callable[[PoolingStepStats], None],
        on_failure: Callable[[str], None],
        packed_tokens: int | None,
    ) -> None:
        """The callbacks run on the engine's thread."""
        super().__init__(on_failure)
        self._backend = backend
        self._scheduler = PoolingScheduler(backend.capacity, packed_tokens)
        self._on_ended = on_ended
        self._on_step = on_step

    def add(self, job: Job) -> None:
        self._input_queue.put(partial(self._scheduler.add, job))

    def remove(self, job: Job) -> None:
        self._input_queue.put(partial(self._scheduler.remove, job))

    def _step(self) -> bool:
        started = time.monotonic()
        step = self._scheduler.schedule()
        if not step:
            return False
        for job, _ in step:
            job.started_at = job.started_at or started
        inputs = [job.inputs[index] for job, index in step]
        before = time.monotonic()
        vectors = self._backend.pool(inputs)
        forward_seconds = time.monotonic() - before
        for (job, index), vector in zip(step, vectors, strict=True):
            job.results[index] = vector
        ended = self._ended(step)
        tokens = sum(len(each.tokens) for each in inputs)
        total_seconds = time.monotonic() - started
        self._on_step(PoolingStepStats(len(step), tokens, forward_seconds, total_seconds))
        if ended:  # Only then is the loop woken, which takes a core from the model.
            self._on_ended(ended)
        return True

    def _ended(self, step: Step) -> Ended:
        ended: Ended = {job: None for job, _ in step if job.is_done}
        for job, index in step:
            # A sum of float32 values cannot overflow a double.
            if not math.isfinite(sum(job.results[index])):
                self._scheduler.remove(job)
                ended[job] = GenerationError(
                    f"The model's result for input {index} is not a finite number; serve it with ",
                    Setting("dtype", "float32"),
                    ", or check its weights.",
                )
        return ended
