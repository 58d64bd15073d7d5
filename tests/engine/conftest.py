import asyncio

import pytest

from arriero.backends.contract import Capacity
from arriero.backends.paged.backend import PagedBackend
from arriero.backends.paged.layout import Shapes
from arriero.backends.scripted import ScriptedBackend
from arriero.engine.engine import Engine
from tests.support.paged import ScriptedRunner
from tests.support.scripted import counting, text_tools


class EngineHarness:
    """An engine over the scripted backend, which raises on any breach of the contract."""

    def __init__(
        self, tokenizer, script=counting, max_drafts=0, run_ahead=None, draft=None, **capacity
    ):
        """If `run_ahead` is True or False, the paged backend is used, with a scripted runner."""
        sizes = {"slots": 4, "sequence_tokens": 512, "total_tokens": 2048, "step_tokens": 32}
        capacity = Capacity(**sizes | {"step_outputs": 8} | capacity)
        self.backend = ScriptedBackend(script, tokenizer.size, capacity)
        if run_ahead is not None:
            self.runner = ScriptedRunner(script, shapes := Shapes(capacity))
            self.backend = PagedBackend(self.runner, shapes, self.backend.description, 8, run_ahead)
        self.engine = Engine(self.backend, tokenizer, max_drafts, draft_model=draft)

    def run(self, *waves):
        """Submits each wave of requests once the one before has ended. Returns their updates."""

        async def run_waves():
            async with self.engine.running():
                return [updates for wave in waves for updates in await self.collect(wave)]

        return asyncio.run(run_waves())

    async def collect(self, requests):
        queue, results = asyncio.Queue(), [[] for _ in requests]
        generations = self.engine.submit(requests, queue.put_nowait)
        while not all(r and (r[-1].finish or r[-1].error) for r in results):
            update = await queue.get()
            results[update.index].append(update)
            if requests[update.index].output_kind == "lockstep" and not update.error:
                self.engine.resume([generations[update.index]])
        return results


@pytest.fixture(scope="session")
def tokenizer(smollm):
    return text_tools(smollm)[0]


@pytest.fixture(scope="session")
def make_engine(tokenizer):
    return lambda *args, **options: EngineHarness(tokenizer, *args, **options)
