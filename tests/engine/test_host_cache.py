"""Prefixes that leave the KV cache come back from host memory, and are not computed again."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arriero.engine.request import Request
from tests.engine.test_scheduling import computed, ids, prompt
from tests.support.scripted import continuation, counting


def conversations(count, turns):
    """One request at a time, and each conversation in turn."""
    histories, waves = [prompt(1000 * n, 60) for n in range(1, count + 1)], []
    for _ in range(turns):
        for history in histories:
            waves.append([Request(list(history), 10)])
            history += [*continuation(counting, history, 10), *prompt(50, 40)]
    return waves, sum(len(history) - 41 for history in histories)


@pytest.mark.parametrize("shortage", [{"slots": 2}, {"slots": 1}, {"total_tokens": 512}])
def test_more_conversations_than_there_is_room_for_compute_each_token_once(bench, shortage):
    waves, distinct = conversations(count=12, turns=3)
    with_host, without = bench(host_tokens=4096, **shortage), bench(**shortage)
    assert list(map(ids, with_host.run(*waves))) == list(map(ids, without.run(*waves)))
    assert computed(with_host.backend) == distinct
    assert computed(without.backend) > 1.5 * distinct
    assert with_host.engine.stats.host_tokens <= distinct  # No earlier turn is kept beside a later.


def test_the_oldest_goes_when_host_memory_is_full(bench):
    first, second, third, fourth = (Request(prompt(1000 * n, 100), 1) for n in range(1, 5))
    results = bench(slots=1, host_tokens=250).run(
        [first], [second], [third], [fourth], [second], [first]
    )
    assert [updates[-1].finish.cached_tokens for updates in results[4:]] == [99, 0]


def test_a_long_prefix_is_not_restored_for_a_few_of_its_tokens(bench):
    long = prompt(1000, 1000)
    b = bench(slots=1, sequence_tokens=1024, host_tokens=2048)
    waves = long, [7], [*long[:40], 5], [8], [*long[:200], 5]
    results = b.run(*([Request(tokens, 1)] for tokens in waves))
    assert [updates[-1].finish.cached_tokens for updates in results] == [0, 0, 0, 0, 200]


def test_nor_is_it_saved_for_a_few(bench):
    b = bench(slots=2, sequence_tokens=1100, total_tokens=2200, host_tokens=8192)
    b.run(*([Request(prompt(5000, 1000) + prompt(100 * n, 40), 1)] for n in range(1, 6)))
    assert b.engine.stats.host_tokens == 0


def test_a_restore_that_fails_costs_only_time(bench):
    waves, _ = conversations(count=3, turns=2)
    b = bench(slots=1, host_tokens=4096)
    b.backend.restore = lambda slot, saved: False
    assert list(map(ids, b.run(*waves))) == list(map(ids, bench().run(*waves)))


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
def test_under_any_pressure_each_request_gets_its_own_tokens(bench, waves, **sizes):
    b = bench(sequence_tokens=192, **sizes)
    requests = [request for wave in waves for request in wave]
    for request, updates in zip(requests, b.run(*waves), strict=True):
        assert ids(updates) == continuation(counting, request.prompt, request.max_new_tokens)
    assert b.engine.stats.host_tokens <= sizes["host_tokens"]
