"""Adapters in the engine. The scripted backend raises if one meets another's KV."""

import asyncio

import pytest

from arriero.backends.contract import Capacity
from arriero.backends.scripted import ScriptedBackend
from arriero.engine.engine import Engine
from arriero.engine.request import Request
from arriero.engine.spec_decode.draft_runner import DraftModel
from arriero.errors import ModelError, OptionError, RequestError, UnavailableError
from tests.support.scripted import ScriptedAdapter, continuation, counting, text_tools

PROMPT = list(range(2000, 2100))
A, B = ScriptedAdapter("a"), ScriptedAdapter("b")


@pytest.fixture
def run(smollm):
    """Runs `scenario(engine, backend)` on a running engine."""
    tokenizer = text_tools(smollm)[0]

    def run(scenario, slots=4, host_tokens=0, **options):
        capacity = Capacity(slots, 256, 1024, 64, 32, host_tokens=host_tokens, lora_ranks=8)
        backend = ScriptedBackend(counting, tokenizer.size, capacity)
        backend.adapter_scripts = {"a": A, "b": B}
        engine = Engine(backend, tokenizer, **options)

        async def main():
            async with engine.running(), asyncio.timeout(60):
                await scenario(engine, backend)

        asyncio.run(main())

    run.vocab_size = tokenizer.size
    return run


async def answers(engine, *requests):
    """Each request's tokens, and how many of its prompt were cached."""
    updates = asyncio.Queue()
    engine.submit(requests, updates.put_nowait)
    ends = sorted([await updates.get() for _ in requests], key=lambda update: update.index)
    assert [update.error for update in ends] == [None] * len(ends)
    return [([token.id for token in u.tokens], u.finish.cached_tokens) for u in ends]


def ask(adapter=0, prompt=PROMPT, tokens=5, **options):
    return Request(prompt, tokens, **{"output_kind": "final_only", "adapter": adapter} | options)


def test_one_prompt_in_one_step_gets_each_adapters_answer(run):
    async def scenario(engine, backend):
        a, b = await engine.add_adapter(A), await engine.add_adapter(B)
        got = await answers(engine, ask(), ask(a), ask(b), ask(a))
        assert [t for t, _ in got] == [continuation(s, PROMPT, 5) for s in (counting, A, B, A)]
        assert [cached for _, cached in got] == [0, 0, 0, 99]
        assert max(map(len, backend.steps)) >= 3

    run(scenario)


@pytest.mark.parametrize("host_tokens", [0, 4096])
def test_a_cached_prefix_is_reused_only_by_its_own_version(run, host_tokens):
    async def scenario(engine, _):
        async def cached(*args, **options):
            return (await answers(engine, ask(*args, **options)))[0][1]

        a = await engine.add_adapter(A)
        assert [await cached(a), await cached(), await cached(a)] == [0, 0, 99]
        for salt in (f"{a}:", f"{a}", ":", "0:"):
            assert await cached(cache_salt=salt) == 0
        assert await cached(a) == (99 if host_tokens else 0)  # It has left the two slots.
        await engine.remove_adapter(a)
        assert await cached(await engine.add_adapter(A)) == 0

    run(scenario, slots=2, host_tokens=host_tokens)


@pytest.mark.parametrize("cancelled", [False, True])
def test_an_adapter_stays_until_its_last_request_has_ended(run, cancelled):
    async def scenario(engine, backend):
        a, updates = await engine.add_adapter(A), asyncio.Queue()
        running = engine.submit([ask(a, tokens=2, output_kind="lockstep")], updates.put_nowait)
        first = await updates.get()
        removal = asyncio.create_task(engine.remove_adapter(a))
        await answers(engine, ask())
        assert a in backend.adapters
        with pytest.raises(RequestError, match="not loaded"):
            engine.submit([ask(a)], updates.put_nowait)
        if cancelled:
            engine.cancel(running)
        else:
            engine.resume(running)
            tokens = [token.id for token in first.tokens + (await updates.get()).tokens]
            assert tokens == continuation(A, PROMPT, 2)
        await removal
        assert not backend.adapters

    run(scenario)


def test_a_refused_adapter_takes_no_ranks_and_harms_nothing(run):
    async def scenario(engine, _):
        with pytest.raises(ModelError):
            await engine.add_adapter(ScriptedAdapter("unknown", rank=8))
        with pytest.raises(OptionError, match="rank 9, and the backend has room for 8"):
            await engine.add_adapter(ScriptedAdapter("a", rank=9))
        a = await engine.add_adapter(ScriptedAdapter("a", rank=8))
        assert (await answers(engine, ask(a)))[0][0] == continuation(A, PROMPT, 5)

    run(scenario)


def test_a_backend_that_crashes_in_an_addition_ends_the_wait(run):
    async def scenario(engine, backend):
        backend.add_adapter = lambda *_: 1 / 0
        with pytest.raises(UnavailableError, match="ZeroDivisionError"):
            await engine.add_adapter(A)

    run(scenario)


def test_a_draft_model_runs_without_the_adapter(run):
    """Its backend has no adapters, and would raise. Every other draft is the adapter's token."""

    def half_right(tokens):
        return A(tokens) if len(tokens) % 2 else counting(tokens)

    draft = ScriptedBackend(half_right, run.vocab_size, Capacity(4, 256, 1024, 64, 32))

    async def scenario(engine, _):
        steps = []
        engine.on_step = steps.append
        got = await answers(engine, ask(await engine.add_adapter(A), tokens=20), ask(tokens=20))
        assert [t for t, _ in got] == [continuation(s, PROMPT, 20) for s in (A, counting)]
        assert 0 < sum(s.accepted_drafts for s in steps) < sum(s.drafts for s in steps)

    run(scenario, max_drafts=3, draft_model=DraftModel(draft, run.vocab_size))
