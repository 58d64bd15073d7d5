import pytest

from arriero_operator.api.records import Pool
from arriero_operator.objects import names
from arriero_operator.objects.pods import pool_id
from arriero_operator.rollout.strategy import ALL_AT_ONCE, REPLACE, SURGE, Headroom, choose_strategy
from tests.operator.world import request_of

CPU, GPU = Pool(kind="cpu"), Pool(kind="gpu", count=1)
READY = {"type": "Ready", "status": "True"}
STUCK = {"type": "PodScheduled", "reason": "Unschedulable", "lastTransitionTime": "2026-01-01"}
QUOTA = "exceeded quota: q, requested: cpu={},pods=1, used: cpu=1,pods=1, limited: cpu=2,pods=1"


def pod(digest, *conditions, pool=GPU, **metadata):
    annotations = {names.DIGEST_KEY: digest, names.POOL_KEY: pool.id}
    return {
        "metadata": {"annotations": annotations, **metadata},
        "status": {"conditions": conditions},
    }


def chosen(pods, live="old", before=REPLACE, room=False, pool=GPU, status=(), fit=9, **fields):
    spec = {"template": pod(live), "strategy": {"rollingUpdate": before}}
    deployment = live and {"spec": spec, "status": dict(status)}
    helps = any(pool_id(each) != CPU.id or pool == CPU for each in pods)
    headroom = Headroom(room, helps, fit)
    return choose_strategy(
        request_of(**fields), pool, pod("new"), deployment, pods, lambda: headroom
    )


def test_at_rest_no_pod_may_be_stopped_first_unless_that_is_asked_for():
    assert chosen([], live=None) == SURGE
    assert chosen([], live=None, pool=CPU) == SURGE
    assert chosen([], live=None, rollout={"strategy": "Surge"}) == SURGE
    assert chosen([], live=None, pool=CPU, rollout={"strategy": "Replace"}) == REPLACE
    assert chosen([pod("new", READY)], live="new", before=REPLACE) == SURGE


def test_a_rollout_surges_when_there_is_room():
    serving = [pod("old", READY)]
    assert chosen(serving, room=True) == SURGE
    assert chosen(serving, room=False) == REPLACE
    assert chosen(serving, room=True, one_node=True) == REPLACE
    assert chosen(serving, room=False, rollout={"strategy": "Surge"}) == SURGE


def test_pods_on_other_hardware_serve_until_the_new_ones_do():
    assert chosen([pod("old", READY, pool=CPU)], room=False) == SURGE


def test_pods_that_serve_nothing_are_not_waited_for():
    assert chosen([pod("old"), pod("old", STUCK)]) == ALL_AT_ONCE


@pytest.mark.parametrize(
    ("others", "strategy"),
    [
        ([pod("new", STUCK)], REPLACE),
        ([pod("new")], SURGE),
        ([pod("new", STUCK), pod("old", READY, deletionTimestamp="now")], SURGE),
    ],
)
def test_a_surge_gives_way_only_when_nothing_else_will_make_room(others, strategy):
    assert chosen([pod("old", READY), *others], live="new", before=SURGE) == strategy


def test_a_restart_by_kubectl_that_is_stuck_gives_way_too():
    pods = [pod("new", READY, pool=CPU), pod("new", STUCK, pool=CPU)]
    status = {"replicas": 2, "updatedReplicas": 1}
    assert chosen(pods, live="new", before=SURGE, pool=CPU, status=status) == REPLACE


def test_a_rollout_that_replaces_does_not_turn_back():
    assert chosen([pod("old", READY), pod("new")], live="new", room=True) == REPLACE


@pytest.mark.parametrize(
    ("refusal", "strategy"),
    [
        ("exceeded quota: gpus", REPLACE),
        (QUOTA.format("1500m"), REPLACE),
        (QUOTA.format("15"), SURGE),
        ("violates PodSecurity", SURGE),
    ],
)
def test_a_refused_surge_gives_way_only_if_the_old_pod_holds_the_quota(refusal, strategy):
    status = {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": refusal}]}
    assert chosen([pod("old", READY)], "new", SURGE, room=True, status=status) == strategy


def test_replicas_that_have_no_room_do_not_use_up_the_budget():
    assert chosen([pod("old", READY), pod("old", STUCK)], replicas=3, fit=1)["maxUnavailable"] == 3


def test_a_volume_that_must_move_needs_all_old_pods_gone():
    assert chosen([pod("old", READY, pool=CPU)] * 2, one_node=True, replicas=2) == ALL_AT_ONCE
