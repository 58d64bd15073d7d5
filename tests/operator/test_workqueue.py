import asyncio

from arriero_operator.controller.workqueue import Result, WorkQueue

A, B = ("ns", "a"), ("ns", "b")


async def run_workers(queue, until, workers):
    tasks = [asyncio.create_task(queue.run_worker()) for _ in range(workers)]
    await until.wait()
    for _ in range(20):  # Whatever else is queued gets its turn.
        await asyncio.sleep(0)
    for task in tasks:
        task.cancel()


def test_a_key_added_while_it_runs_waits_and_runs_once_more():
    log, done = [], asyncio.Event()

    async def work(key):
        log.append(("start", key))
        if len(log) == 1:
            for _ in range(3):
                queue.add(A)
            queue.add(B)
            while ("end", B) not in log:  # noqa: ASYNC110
                await asyncio.sleep(0)
        log.append(("end", key))
        if log.count(("end", A)) == 2:
            done.set()
        return Result(True)

    queue = WorkQueue(work)
    queue.add(A)
    queue.add(A)
    asyncio.run(run_workers(queue, done, workers=3))
    assert log == [("start", A), ("start", B), ("end", B), ("end", A), ("start", A), ("end", A)]


def test_a_key_comes_again_after_a_failure_or_when_it_asks_to():
    outcomes = [Result(False), Result(True, requeue_after=0.001), Result(False), Result(True)]
    done = asyncio.Event()

    async def work(key):
        if len(outcomes) == 1:
            done.set()
        return outcomes.pop(0)

    queue = WorkQueue(work, first_delay=0.001)
    queue.add(A)
    asyncio.run(run_workers(queue, done, workers=1))
    assert outcomes == []
