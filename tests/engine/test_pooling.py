import asyncio
import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arriero.backends.pooling.contract import PoolingCapacity
from arriero.engine.pooling.engine import PoolingEngine
from arriero.engine.pooling.job import Job
from arriero.engine.pooling.scheduler import PoolingScheduler
from arriero.errors import GenerationError, RequestError, UnavailableError
from arriero.model.pooling.config import Encoding
from tests.support.pooling_server import ScriptedPooling, summary
from tests.support.scripted import Gate


def job(*lengths, token=5, priority=0):
    return Job([Encoding([token] * length) for length in lengths], priority)


def scheduler_with(*jobs):
    scheduler = PoolingScheduler(PoolingCapacity(16, 16, 8))
    for each in jobs:
        scheduler.add(each)
    return scheduler


def jobs_of(step):
    return {each for each, _ in step}


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(1, 16), min_size=1, max_size=12), max_size=6))
def test_each_input_runs_once_and_no_step_leaves_room_for_a_waiting_one(requests):
    jobs = [job(*lengths) for lengths in requests]
    waiting = {
        (each, index): length
        for each, lengths in zip(jobs, requests, strict=True)
        for index, length in enumerate(lengths)
    }
    for step in iter(scheduler_with(*jobs).schedule, []):
        room = 16 - sum(waiting.pop(item) for item in step)
        assert room >= 0
        assert len(step) <= 8
        assert len(step) == 8 or all(length > room for length in waiting.values())
    assert not waiting


@pytest.mark.parametrize("head_start", [0, 1])
def test_a_query_overtakes_uploads_that_fill_every_step(head_start):
    scheduler, query = scheduler_with(*(job(*[16] * 100) for _ in range(5))), job(3)
    for _ in range(head_start):
        scheduler.schedule()
    scheduler.add(query)
    assert query in jobs_of(scheduler.schedule() + scheduler.schedule())


def test_long_inputs_get_every_second_step_under_a_flood_of_short_ones():
    scheduler = scheduler_with(upload := job(16, 16, 16))
    for _ in range(6):
        for _ in range(20):
            scheduler.add(job(2))
        scheduler.schedule()
    assert upload.waiting_tokens == 0


def test_only_a_single_input_takes_a_step_past_the_packed_size():
    scheduler = PoolingScheduler(PoolingCapacity(100, 100, 50), packed_tokens=10)
    scheduler.add(upload := job(100, 40, *[3] * 6))
    scheduler.add(job(1))
    steps = iter(scheduler.schedule, [])
    sizes = [[len(each.inputs[index].tokens) for each, index in step] for step in steps]
    assert (sizes, upload.waiting_tokens) == ([[100], [1, 3, 3, 3], [40], [3, 3, 3]], 0)


def test_equal_requests_run_one_after_another():
    jobs = [job(8, 8, 8, 8) for _ in range(3)]
    order = [each for step in iter(scheduler_with(*jobs).schedule, []) for each, _ in step]
    assert [each for each, _ in itertools.groupby(order)] == jobs


def test_a_lower_priority_value_goes_first():
    scheduler = scheduler_with(job(16), urgent := job(16, 16, priority=-1))
    assert jobs_of(scheduler.schedule() + scheduler.schedule()) == {urgent}


def on_engine(scenario, script=summary, **options):
    """Runs the scenario while the engine is held in a first step, until the gate is opened."""
    gate = Gate(script)
    backend = ScriptedPooling(gate)
    engine = PoolingEngine(backend, **options)

    async def submit(each):
        task = asyncio.create_task(engine.run(each))
        await asyncio.sleep(0)
        return task

    async def main():
        async with engine.running():
            first = await submit(job(1))
            assert await asyncio.to_thread(gate.reached.wait, 60)
            try:
                await scenario(engine, submit, gate.open.set)
            finally:
                gate.open.set()
                await asyncio.gather(first, return_exceptions=True)

    asyncio.run(main())
    return backend


def test_requests_share_a_step_and_get_their_own_results_in_order():
    async def scenario(engine, submit, release):
        jobs = [job(2, 7, 4, token=3), job(6, 1, token=9)]
        tasks = [await submit(each) for each in jobs]
        assert (engine.in_flight, engine.started, engine.pending_inputs) == (3, 1, 6)
        release()
        for each, task in zip(jobs, tasks, strict=True):
            assert list(map(list, await task)) == [summary(one.tokens) for one in each.inputs]

    assert list(map(len, on_engine(scenario).steps)) == [1, 5]


def test_a_cancelled_request_does_not_run():
    async def scenario(engine, submit, release):
        dropped, kept = await submit(job(4, 4, token=7)), await submit(job(2))
        dropped.cancel()
        await asyncio.wait([dropped])
        release()
        await kept

    assert on_engine(scenario).seen == [[5], [5, 5]]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_result_that_is_not_finite_ends_only_its_request(value):
    async def scenario(engine, submit, release):
        good = await submit(job(3))
        bad = await submit(Job([*job(*[8] * 20).inputs, Encoding([7] * 9)]))
        release()
        with pytest.raises(GenerationError, match="input 20 is not a finite"):
            await bad
        assert [list(vector) for vector in await good] == [[1]]
        assert await engine.run(job(2))

    backend = on_engine(scenario, lambda tokens: [value if 7 in tokens else 1])
    assert len(backend.seen) < 10


def test_a_backend_that_raises_fails_every_request_for_good():
    async def scenario(engine, submit, release):
        waiting = await submit(job(3))
        release()
        for request in (waiting, engine.run(job(1))):
            with pytest.raises(UnavailableError, match="ZeroDivisionError"):
                await request

    on_engine(scenario, lambda _: 1 / 0)


def test_a_stuck_step_fails_the_engine():
    async def scenario(engine, submit, release):
        with pytest.raises(UnavailableError, match="stuck"):
            await engine.run(job(3))

    on_engine(scenario, step_timeout=0.05)


@pytest.mark.parametrize("lengths", [(), (3, 0), (17,)])
def test_what_no_step_could_hold_is_refused(lengths):
    async def scenario(engine, submit, release):
        with pytest.raises(RequestError, match="1 to 16 tokens"):
            await engine.run(job(*lengths))

    on_engine(scenario)
