"""Prints the milliseconds that the engine's thread works in a JAX decode step at batch 8.

That is the whole step, with dispatching both programs, less the wait for the device's result.
"""

import asyncio
import itertools
import statistics
import time
from typing import Any

from arriero.backends.jax.devices import start_jax
from arriero.backends.loading import Sizes
from arriero.engine.engine import Engine
from arriero.engine.request import Request, Update
from arriero.engine.worker import StepReport
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint, text_of
from benchmarks.peer import CACHE
from benchmarks.servers import DEFAULT_MODEL

BATCH = 8


async def main() -> None:
    devices = start_jax("cpu")
    from arriero.backends.jax import loader

    cache = Cache(CACHE / "tests")
    checkpoint = open_checkpoint(DEFAULT_MODEL, cache)
    tuning = loader.Tuning(64, least_bucket=BATCH, bucket_growth=64, stacked=False, run_ahead=False)
    sizes = Sizes(slots=BATCH, step_tokens=BATCH)
    backend: Any = loader.load(checkpoint, cache, "cpu", devices, sizes, "F32", tuning)
    tokenizer, _ = text_of(checkpoint, lambda: NotImplemented)
    engine = Engine(backend, tokenizer)

    # The thread's own processor time leaves out the waiting, and the device's threads.
    marks: list[tuple[StepReport, float]] = []
    engine.on_step = lambda report: marks.append((report, time.thread_time()))
    updates: asyncio.Queue[Update] = asyncio.Queue()
    async with engine.running():
        requests = [Request([1000 + n], 100, ignore_eos=True) for n in range(BATCH)]
        engine.submit(requests, updates.put_nowait)
        while engine.in_flight:
            await updates.get()
    steps = itertools.pairwise(marks)
    print(1000 * statistics.median(now - then for (_, then), (_, now) in steps))


if __name__ == "__main__":
    asyncio.run(main())
