"""Routing and scaling, which are pure."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arriero_gateway.affinity import choose, is_warm, prefix_key
from arriero_gateway.scaling import Policy, Reading
from arriero_operator.api.spec import Autoscaling

URLS = [f"http://10.0.0.{n}:8080" for n in range(5)]
KEYS = [prefix_key({"prompt": f"text {n}"}) for n in range(500)]
LIMITS = Autoscaling(min_replicas=0, max_replicas=4, target_concurrency=4, idle_seconds=30)


def test_gateways_agree_and_a_lost_replica_moves_only_its_own_keys():
    homes = [choose(key, dict.fromkeys(URLS, 0)) for key in KEYS]
    assert min(Counter(homes)[url] for url in URLS) > 70
    for key, home in zip(KEYS, homes, strict=True):
        assert choose(key, dict.fromkeys(reversed(URLS), 0)) == home
        assert choose(key, dict.fromkeys(URLS[1:], 0)) == home or home == URLS[0]


@pytest.mark.parametrize(("warm", "most"), [(False, 28), (True, 31)])
def test_one_hot_prefix_spills_over(warm, most):
    loads = dict.fromkeys(URLS, 0)
    for _ in range(100):
        loads[choose(KEYS[0], loads, warm=warm)] += 1
    assert max(loads.values()) == most


@pytest.mark.parametrize(
    ("messages", "warm"),
    [
        ([{"role": "system"}, {"role": "user"}], False),
        ([{"role": "user"}, {"role": "assistant"}, {"role": "user"}], True),
        ([None, "assistant", {"role": ["assistant"]}], False),
        ({"role": "assistant"}, False),
        (None, False),
    ],
)
def test_a_chat_is_warm_once_it_holds_an_answer(messages, warm):
    assert is_warm({"messages": messages}) == warm


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ({"prompt": "a" * 256 + "b"}, {"prompt": ["a" * 256 + "c", "d"]}, True),
        ({"prompt": [1] * 64 + [2]}, {"prompt": [[1] * 64]}, True),
        ({"prompt": "a"}, {"prompt": "b"}, False),
        ({"prompt": "a", "prompt_cache_key": "k"}, {"messages": [], "prompt_cache_key": "k"}, True),
    ],
)
def test_the_key_is_the_prompts_start(first, second, same):
    assert (prefix_key(first) == prefix_key(second)) == same


def simulate(loads, current=1, limits=LIMITS, starts=(0,), ready_after=0):
    """A count for each second. A gateway joins at each of `starts`."""
    policies, counts, awake_since = [], [], 0
    for now, load in enumerate(loads):
        policies += [Policy()] * (now in starts)
        for policy in policies:
            awake_since = awake_since if current else now
            ready = bool(current) and now - awake_since >= ready_after
            current = policy.decide(now, limits, current, Reading(load, ready and load > 0, ready))
        counts.append(current)
    return counts


def test_it_wakes_at_once_rises_within_seconds_and_falls_only_after_the_delay():
    counts = simulate([0, *[12] * 10, *[3] * 50, *[0] * 50], current=0)
    assert counts[:6] == [0, 1, 2, 2, 3, 3]
    assert set(counts[5:41]) == {3}
    assert set(counts[46:91]) == {1}
    assert counts[96:] == [0] * 15


def test_one_burst_starts_no_pod_and_the_limits_hold():
    assert max(simulate([1, 1, 14, 1, 1, 1])) == 1
    assert max(simulate([1000] * 10)) == 4
    floor = LIMITS.model_copy(update={"min_replicas": 2})
    assert set(simulate([0] * 90, current=0, limits=floor)) == {2}


def test_a_model_that_loads_slowly_is_not_put_back_to_sleep():
    counts = simulate([1, *[0] * 150], current=0, ready_after=100)
    assert counts.index(0) == 130


def test_a_new_gateway_takes_nothing_away_at_once():
    assert simulate([0] * 40, current=3).index(0) == 31


@given(st.lists(st.integers(0, 30), max_size=20), st.sets(st.integers(0, 60), max_size=4))
def test_gateways_that_start_at_different_times_do_not_fight(busy, starts):
    counts = simulate([*busy, *[0] * 60], starts={0, *starts})[len(busy) + 5 :]
    assert counts == sorted(counts, reverse=True)
    assert counts[-1] == 0
