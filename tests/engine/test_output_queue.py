"""Fast steps share one wake-up of the event loop, and no token waits for a slow step."""

import asyncio
import threading

from arriero.engine import output_queue
from arriero.engine.request import Request
from tests.support.scripted import counting


def test_buffered_tokens_arrive_while_the_next_step_hangs(make_engine):
    release = threading.Event()

    def script(tokens):
        assert len(tokens) <= 20 or release.wait(60)
        return counting(tokens)

    async def read():
        engine, queue = make_engine(script).engine, asyncio.Queue()
        async with engine.running():
            engine.submit([Request([5], 30)], queue.put_nowait)
            updates = [await asyncio.wait_for(queue.get(), 30) for _ in range(20)]
            release.set()
            return updates + [await queue.get() for _ in range(10)]

    assert [bool(update.finish) for update in asyncio.run(read())] == [False] * 29 + [True]


def test_a_first_token_and_an_end_do_not_wait(make_engine, monkeypatch):
    monkeypatch.setattr(output_queue, "_INTERVAL_SECONDS", 3600)
    steps = threading.Semaphore(0)

    def script(tokens):
        assert steps.acquire(timeout=60)
        return counting(tokens)

    async def read():
        engine, queue = make_engine(script).engine, asyncio.Queue()
        async with engine.running():
            engine.submit([Request([5], 4)], queue.put_nowait)
            for _ in range(2):  # The second step tells the queue that steps are fast.
                steps.release()
                await asyncio.wait_for(queue.get(), 30)
            steps.release()
            await asyncio.sleep(0.2)
            assert queue.empty()
            steps.release()
            assert [await asyncio.wait_for(queue.get(), 30) for _ in range(2)][-1].finish
            engine.submit([Request([6], 4)], queue.put_nowait)
            steps.release()
            assert (await asyncio.wait_for(queue.get(), 30)).tokens
            steps.release(3)

    asyncio.run(read())
