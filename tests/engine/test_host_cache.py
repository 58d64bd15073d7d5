"""Prefixes that leave the KV cache come back from host memory, and are not computed again."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arriero.backends import mapped
from arriero.backends.contract import Backend, Capacity, supports_host_cache
from arriero.backends.scripted import ScriptedBackend
from arriero.engine.engine import Engine
from arriero.engine.request import Request
from tests.engine.test_scheduling import computed, ids, prompt
from tests.support.scripted import continuation, counting


def conversations(count, turns):
    """Returns one wave for each turn, round-robin, and the number of distinct tokens in them."""
    histories, waves = [prompt(1000 * n, 60) for n in range(1, count + 1)], []
    for _ in range(turns):
        for history in histories:
            waves.append([Request(list(history), 10)])
            history += [*continuation(counting, history, 10), *prompt(50, 40)]
    return waves, sum(len(history) - 41 for history in histories)


@pytest.mark.parametrize("shortage", [{"slots": 2}, {"slots": 1}, {"total_tokens": 512}])
def test_more_conversations_than_fit_compute_each_token_once(make_engine, shortage):
    waves, distinct = conversations(count=12, turns=3)
    with_host, without = make_engine(host_tokens=4096, **shortage), make_engine(**shortage)
    assert list(map(ids, with_host.run(*waves))) == list(map(ids, without.run(*waves)))
    assert computed(with_host.backend) == distinct
    assert computed(without.backend) > 1.5 * distinct
    assert with_host.engine.stats.host_tokens <= distinct  # A later turn replaces the earlier one.


def test_the_oldest_prefix_is_evicted_when_host_memory_is_full(make_engine):
    first, second, third, fourth = (Request(prompt(1000 * n, 100), 1) for n in range(1, 5))
    results = make_engine(slots=1, host_tokens=250).run(
        [first], [second], [third], [fourth], [second], [first]
    )
    assert [updates[-1].finish.cached_tokens for updates in results[4:]] == [99, 0]


def test_a_long_prefix_is_not_restored_for_a_few_of_its_tokens(make_engine):
    long = prompt(1000, 1000)
    harness = make_engine(slots=1, sequence_tokens=1024, host_tokens=2048)
    waves = long, [7], [*long[:40], 5], [8], [*long[:200], 5]
    results = harness.run(*([Request(tokens, 1)] for tokens in waves))
    assert [updates[-1].finish.cached_tokens for updates in results] == [0, 0, 0, 0, 200]


def test_a_prefix_is_not_saved_when_another_slot_holds_most_of_it(make_engine):
    harness = make_engine(slots=2, sequence_tokens=1100, total_tokens=2200, host_tokens=8192)
    harness.run(*([Request(prompt(5000, 1000) + prompt(100 * n, 40), 1)] for n in range(1, 6)))
    assert harness.engine.stats.host_tokens == 0


def test_a_restore_that_fails_costs_only_time(make_engine):
    waves, _ = conversations(count=3, turns=2)
    harness = make_engine(slots=1, host_tokens=4096)
    harness.backend.restore = lambda slot, saved: False
    assert list(map(ids, harness.run(*waves))) == list(map(ids, make_engine().run(*waves)))


class WithoutHostCache:
    """A third-party backend with only the required methods."""

    def __init__(self, inner):
        self.capacity, self.description = inner.capacity, inner.description
        self.step, self.share, self.truncate = inner.step, inner.share, inner.truncate
        self.release, self.close = inner.release, inner.close


class WithHostCache(WithoutHostCache, Backend):
    """One that has save and restore, but does not name `SupportsHostCache`."""

    capacity = description = None

    def __init__(self, inner):
        super().__init__(inner)
        self.save, self.restore = inner.save, inner.restore


@pytest.fixture(params=["plain", "guarded"])
def wrap(request):
    with contextlib.ExitStack() as stack:

        def guard(backend):
            return stack.enter_context(contextlib.closing(mapped.guard(backend, [], print)))

        yield guard if request.param == "guarded" else lambda backend: backend


@pytest.mark.parametrize(("kind", "host_tokens"), [(WithHostCache, 4096), (WithoutHostCache, 0)])
def test_save_and_restore_are_optional(make_engine, tokenizer, wrap, kind, host_tokens):
    waves, distinct = conversations(count=3, turns=2)
    harness = make_engine(slots=1, host_tokens=host_tokens)
    backend = wrap(kind(harness.backend))
    harness.engine = Engine(backend, tokenizer)
    assert supports_host_cache(backend) == bool(host_tokens)
    assert list(map(ids, harness.run(*waves))) == list(map(ids, make_engine().run(*waves)))
    assert (computed(harness.backend) == distinct) == bool(host_tokens)


def test_host_tokens_without_save_and_restore_is_refused_at_start(tokenizer, wrap):
    inner = ScriptedBackend(counting, 8, Capacity(1, 64, 64, 8, 8, host_tokens=64))
    with pytest.raises(TypeError, match=r"scripted backend .*host_tokens.* SupportsHostCache"):
        Engine(wrap(WithoutHostCache(inner)), tokenizer)


_request = st.builds(
    lambda topic, length, count: Request(prompt(1000 * topic, length), count),
    st.integers(1, 5),
    st.integers(30, 150),
    st.integers(1, 40),
)


@settings(max_examples=60)
@given(
    waves=st.lists(st.lists(_request, min_size=1, max_size=4), min_size=3, max_size=8),
    slots=st.integers(1, 4),
    total_tokens=st.sampled_from([192, 400]),
    host_tokens=st.sampled_from([100, 2000]),
    page_tokens=st.sampled_from([1, 16]),
)
def test_under_any_pressure_each_request_gets_its_own_tokens(make_engine, waves, **sizes):
    harness = make_engine(sequence_tokens=192, **sizes)
    requests = [request for wave in waves for request in wave]
    for request, updates in zip(requests, harness.run(*waves), strict=True):
        assert ids(updates) == continuation(counting, request.prompt, request.max_new_tokens)
    assert harness.engine.stats.host_tokens <= sizes["host_tokens"]
