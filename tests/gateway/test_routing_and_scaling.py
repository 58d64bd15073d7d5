"""Routing and scaling, which are pure."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arriero_gateway.affinity import choose, is_follow_up, prefix_key
from arriero_gateway.scaling import LoadReading, ScalingPolicy
from arriero_operator.api.spec import Autoscaling

URLS = [f"http://10.0.0.{n}:8080" for n in range(5)]
KEYS = [prefix_key({"prompt": f"text {n}"}) for n in range(500)]
LIMITS = Autoscaling(min_replicas=0, max_replicas=4, target_concurrency=4, idle_seconds=30)


def test_gateways_agree_and_a_lost_replica_moves_only_its_own_keys():
    chosen = [choose(key, dict.fromkeys(URLS, 0)) for key in KEYS]
    assert min(Counter(chosen)[url] for url in URLS) > 70
    for key, replica in zip(KEYS, chosen, strict=True):
        assert choose(key, dict.fromkeys(reversed(URLS), 0)) == replica
        assert choose(key, dict.fromkeys(URLS[1:], 0)) == replica or replica == URLS[0]


@pytest.mark.parametrize(("follow_up", "most"), [(False, 28), (True, 31)])
def test_one_hot_prefix_spills_over(follow_up, most):
    loads = dict.fromkeys(URLS, 0)
    for _ in range(100):
        loads[choose(KEYS[0], loads, follow_up=follow_up)] += 1
    assert max(loads.values()) == most


@pytest.mark.parametrize(
    ("messages", "follow_up"),
    [
        ([{"role": "system"}, {"role": "user"}], False),
        ([{"role": "user"}, {"role": "assistant"}, {"role": "user"}], True),
        ([None, "assistant", {"role": ["assistant"]}], False),
        ({"role": "assistant"}, False),
        (None, False),
    ],
)
def test_a_chat_is_a_follow_up_once_it_has_an_assistant_message(messages, follow_up):
    assert is_follow_up({"messages": messages}) == follow_up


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


def blocks(*texts, **more):
    return [{"type": "text", "text": text} | more for text in texts]


def test_an_anthropic_conversation_keeps_its_key_while_its_hints_change():
    def body(turn, system="Be brief", question="Why?"):
        content = blocks("a" * 2000, question, cache_control=turn or None)
        later = [{"role": "assistant", "content": "So."}, {"role": "user", "content": "Oh"}] * turn
        return {
            "system": blocks(f"x-anthropic-billing-header: cch={turn};", system),
            "messages": [{"role": "user", "content": content}, *later],
        }

    assert prefix_key(body(0)) == prefix_key(body(1))
    assert len({prefix_key(b) for b in (body(0), body(0, "Be long"), body(0, question="?"))}) == 3


def test_a_conversation_of_responses_keeps_its_key():
    first = {"instructions": "Be brief", "input": "Why?"}
    items = [{"role": "user", "content": blocks("Why?")}, {"type": "function_call"}]
    later = first | {"input": items}
    assert prefix_key(first) == prefix_key(later)
    assert (is_follow_up(first), is_follow_up(later)) == (False, True)
    others = first | {"instructions": "Be long"}, first | {"input": "How?"}
    assert len({prefix_key(body) for body in (first, *others)}) == 3


def simulate(loads, current=1, limits=LIMITS, starts=(0,), ready_after=0):
    """Returns the replica count at each second. A gateway pod joins at each of `starts`."""
    policies, counts, started_at = [], [], 0
    for now, load in enumerate(loads):
        policies += [ScalingPolicy()] * (now in starts)
        for policy in policies:
            started_at = started_at if current else now
            ready = bool(current) and now - started_at >= ready_after
            current = policy.decide(
                now, limits, current, LoadReading(load, ready and load > 0, ready)
            )
        counts.append(current)
    return counts


def test_it_scales_from_zero_at_once_up_within_seconds_and_down_after_the_window():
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


def test_a_model_that_loads_slowly_is_not_scaled_back_to_zero():
    counts = simulate([1, *[0] * 150], current=0, ready_after=100)
    assert counts.index(0) == 130


def test_a_new_gateway_waits_a_full_window_to_scale_down():
    assert simulate([0] * 40, current=3).index(0) == 31


@given(st.lists(st.integers(0, 30), max_size=20), st.sets(st.integers(0, 60), max_size=4))
def test_gateways_that_start_at_different_times_do_not_flap(busy, starts):
    counts = simulate([*busy, *[0] * 60], starts={0, *starts})[len(busy) + 5 :]
    assert counts == sorted(counts, reverse=True)
    assert counts[-1] == 0
