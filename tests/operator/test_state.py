"""The informer cache and the reservations, when events come late, twice or not at all."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arriero_operator.controller.liveness import Liveness
from arriero_operator.kube.store import Store
from arriero_operator.objects.quantities import pod_requests
from tests.operator.world import World
from tests.support.nodes import l4

KEY = ("team", "a")


def body(version, name="a"):
    return {"metadata": {"namespace": "team", "name": name, "resourceVersion": str(version)}}


@pytest.fixture
def store():
    return Store(lambda item: item["metadata"]["resourceVersion"], lambda key, *_: {key})


def test_a_late_event_neither_undoes_a_change_nor_brings_back_a_deleted_object(store):
    assert store.put(body(10)) == {KEY}
    assert store.put(body(9)) == store.put(body(10)) == store.drop(KEY, 8) == set()
    assert store.drop(KEY, 11) == {KEY}
    store.put(body(10))
    assert store.values == {}
    store.keep_only(set(), None, 12)
    store.put(body(10))
    assert store.values == {}


def test_a_list_removes_what_it_lacks_unless_that_is_newer(store):
    store.put(body(5))
    store.put(body(20, "newer"))
    assert store.keep_only(set(), "other", 10) == set()
    assert store.keep_only(set(), None, 10) == {KEY}
    assert list(store.values) == [("team", "newer")]


def test_a_watch_that_stays_behind_the_list_fails_liveness_and_one_that_catches_up_does_not():
    now = [0]
    liveness = Liveness(60, lambda: now[0])
    liveness.missed(("Pod", None), 7)
    liveness.missed(("Node", None), 8)
    liveness.saw_event(("Pod", None), 9)
    liveness.saw_event(("Node", None), 7)
    assert liveness.problem() is None
    now[0] = 61
    assert "Node" in liveness.problem()
    liveness.saw_event(("Node", None), 8)
    assert liveness.problem() is None
    now[0] = 301
    assert "could not be listed" in liveness.problem()


def test_a_pods_requests_are_counted_as_the_scheduler_counts_them():
    def container(cpu, **more):
        return {"resources": {"limits": {"cpu": cpu}}, **more}

    starters = [container(1, restartPolicy="Always"), container(4)]
    spec = {"containers": [container(2)], "initContainers": starters, "overhead": {"cpu": "100m"}}
    assert pod_requests(spec) == {"cpu": 5100, "pods": 1}
    assert pod_requests(spec | {"containers": [container(9)]})["cpu"] == 10100


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(range(6)))))
def test_no_room_is_lost_whatever_happens(steps):
    nodes = [l4(), l4(2)]
    world, pods = World(*nodes), []
    for name, action in steps:
        if action < 3:
            world.place(name, replicas=action)
        elif action < 5 and name in world.placements:
            pods.append(world.start_pod(nodes[action - 3], name))
        elif pods:
            world.delete(pods.pop(0))
    for pod in pods:
        world.delete(pod)
    for name in "abc":
        world.place(name, replicas=0)
    node_capacities = world.state.capacity.reservations.node_capacities(
        ("team", "other"), without_its_pods=False
    )
    assert [each.free for each in node_capacities] == [
        each.node.allocatable for each in node_capacities
    ]


def test_a_node_that_lost_its_devices_under_a_pod_still_takes_reservations():
    node = l4()
    node["spec"]["taints"] = []
    world = World(node)
    world.occupy(node)
    node["status"]["allocatable"]["nvidia.com/gpu"] = "0"
    world.put(node)
    world.place(hardware=[{"kind": "cpu"}])
    world.occupy(node, cpu="1")
    assert world.state.capacity.reservations.reserved(("team", "llm")) == 1
