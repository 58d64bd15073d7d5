"""Prints the milliseconds that the engine's thread works in a JAX decode step at batch 8.

The first figure is the whole step, less the wait for the device's result. The second is the part
of it inside JAX: launching both programs, and fetching their result.
"""

import asyncio
import itertools
import statistics
import time
from typing import Any

from arriero.backends.jax.devices import start_jax
from arriero.engine.engine import Engine
from arriero.engine.request import Request, Update
from arriero.model.cache import Cache
from arriero.model.checkpoint import load_tokenizer, open_checkpoint
from arriero.planning.hardware import Hardware
from arriero.planning.options import PlanOptions, RequestedLimits
from arriero.planning.plan import make_plan
from benchmarks.peer import CACHE
from benchmarks.servers import DEFAULT_MODEL

BATCH = 8


class TimedRunner:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.seconds = 0.0

    def launch(self, *arguments: Any) -> Any:
        return self._timed(self._runner.launch, *arguments)

    def fetch(self, launched: Any) -> Any:
        return self._timed(self._runner.fetch, launched)

    def _timed(self, call: Any, *arguments: Any) -> Any:
        started = time.thread_time()
        result = call(*arguments)
        self.seconds += time.thread_time() - started
        return result


async def main() -> None:
    devices = start_jax("cpu")
    from arriero.backends.jax import loader

    cache = Cache(CACHE / "tests")
    checkpoint = open_checkpoint(DEFAULT_MODEL, cache)
    tuning = loader.Tuning(64, least_bucket=BATCH, bucket_growth=64, stacked=False, run_ahead=False)
    sizes = RequestedLimits(slots=BATCH, step_tokens=BATCH)
    plan = make_plan(checkpoint.facts, Hardware("cpu"), PlanOptions("jax", limits=sizes))
    backend: Any = loader.load(checkpoint, cache, plan, devices, tuning)
    backend._runner = runner = TimedRunner(backend._runner)
    tokenizer, _ = load_tokenizer(checkpoint, lambda: NotImplemented)
    engine = Engine(backend, tokenizer)

    # The thread's CPU time excludes waiting, and the work of the device's threads.
    marks: list[tuple[float, float]] = []
    engine.on_step = lambda _: marks.append((time.thread_time(), runner.seconds))
    updates: asyncio.Queue[Update] = asyncio.Queue()
    async with engine.running():
        requests = [Request([1000 + n], 100, ignore_eos=True) for n in range(BATCH)]
        engine.submit(requests, updates.put_nowait)
        while engine.in_flight:
            await updates.get()
    for clock in zip(*marks, strict=True):
        print(1000 * statistics.median(now - then for then, now in itertools.pairwise(clock)))


if __name__ == "__main__":
    asyncio.run(main())
