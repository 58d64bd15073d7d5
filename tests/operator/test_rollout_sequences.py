"""Any sequence of edits, crashes, scaling and undo, against the real reconcile."""

import sys

import pytest
from hypothesis import Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

from arriero_operator.objects import names, pods
from tests.operator.simulation import CHECKABLE, FAULTS, Simulation, fault_of
from tests.operator.world import CONFIG
from tests.support.nodes import cpu, l4

EXAMPLES = 15  # Raise it after a change to rollouts. Each takes about a quarter of a second.
PAUSES = st.sampled_from([0, 10, 40, 200])
LONG_ENOUGH = CONFIG.progress_deadline_seconds + 1200


def nodes_of(kind, zone, room):
    nodes = {"cpu": [cpu(4 * room + 1)], "gpu": [l4(room)], "groups": [l4(2 * room)]}[kind]
    for node in nodes:
        node["metadata"]["labels"]["zone"] = zone
    return nodes


def hardware(kind, zone):
    option = {"cpu": {"kind": "cpu", "count": 4}, "gpu": {"kind": "gpu"}}.get(kind)
    return [(option or {"kind": "gpu", "hosts": 2}) | {"nodeSelector": {"zone": zone}}]


def version_of(pod):
    flags = dict(each.partition("=")[::2] for each in pod["spec"]["containers"][0]["args"])
    return int(flags["--max-new-tokens"])


class Rollouts(RuleBasedStateMachine):
    """There are two zones, each with room for some replicas of its kind of hardware."""

    kinds = None

    @initialize(
        a=st.integers(1, 3),
        b=st.integers(1, 2),
        replicas=st.integers(1, 2),
        seed=st.integers(0, 999),
        drain=st.sampled_from([10, 100]),
    )
    def start(self, a, b, replicas, seed, drain):
        self.room = {"a": a, "b": b}
        nodes = [
            node for zone, n in self.room.items() for node in nodes_of(self.kinds[zone], zone, n)
        ]
        self.versions = [(None, "a")]
        self.sim = Simulation(nodes, {"replicas": replicas}, seed, drain)
        self._ask_for(0)
        self.sim.run(30)
        assert len(self.sim.ready()) == min(replicas, a)
        self.floor = min(replicas, a)
        self.sim.api.before_stop = self._judge

    def _ask_for(self, version):
        self.version = version
        fault, zone = self.versions[version]
        fields = {"args": None, "podTemplate": None} | FAULTS.get(fault, {})
        limits = {"maxNewTokens": version + 1}
        self.sim.edit(**fields, hardware=hardware(self.kinds[zone], zone), limits=limits)

    def _judge(self, pod):
        """A replica that serves is about to be stopped."""
        ready, wanted = self.sim.ready(), self.sim.resource["spec"]["replicas"]
        if pod not in ready or len(ready) > min(wanted, self.floor):
            return
        fault, zone = self.versions[self.version]
        in_zone = [each for each in ready if each["spec"]["nodeSelector"]["zone"] == zone]
        assert version_of(pod) != self.version + 1, "It ran the spec that is asked for."
        assert len(in_zone) >= self.room[zone], "There was room to start the new one first."
        assert pod in in_zone, "Its room is no use."
        assert fault not in CHECKABLE, "A check would have refused the new one."
        self.floor = len(ready) - 1

    def _wait(self, seconds, step=10):
        """Runs the simulation, and checks that no step loses a wanted replica that served."""
        for _ in range(max(1, seconds // step)):
            self.floor = len(self.sim.ready())
            self.sim.run(min(seconds, step), step)
            routed = [p["metadata"]["labels"].get(names.POD_INDEX_KEY) for p in self.sim.ready()]
            assert set(routed) <= {None, "0"}, "A follower is sent requests."
            assert len(routed) >= min(self.floor, self.sim.resource["spec"]["replicas"])

    @rule(fault=st.sampled_from([None, None, *FAULTS]), move=st.integers(0, 3), pause=PAUSES)
    def edit(self, fault, move, pause):
        zone = self.versions[self.version][1]
        self.versions.append((fault, "ab".replace(zone, "") if move == 3 else zone))
        self._ask_for(len(self.versions) - 1)
        self._wait(pause)

    @rule(steps=st.integers(1, 2), pause=PAUSES)
    def revert_the_edit(self, steps, pause):
        self._ask_for(max(0, self.version - steps))
        self._wait(pause)

    @rule(replicas=st.integers(0, 3), pause=PAUSES)
    def scale(self, replicas, pause):
        self.sim.edit(replicas=replicas)
        self._wait(pause)

    @rule(pause=PAUSES)
    def undo(self, pause):
        self.sim.undo()
        self._wait(pause)

    @rule(which=st.integers(0, 3), evict=st.booleans(), pause=PAUSES)
    def lose_a_pod(self, which, evict, pause):
        if bound := [pod for pod in self.sim.servers if "nodeName" in pod["spec"]]:
            (self.sim.evict if evict else self.sim.crash)(bound[which % len(bound)])
        self._wait(pause)

    @rule()
    def restart_the_operator(self):
        self.sim.api.restart_operator()
        self._wait(0)

    def teardown(self):
        """In the end all that has room serves, and nothing changes any more."""
        if not hasattr(self, "floor"):
            return
        try:
            if not sys.exception():
                self.check_the_end()
        finally:
            note(str(self.sim))

    def check_the_end(self):
        sim, (fault, zone) = self.sim, self.versions[self.version]
        self._wait(900, step=30)
        self._wait(LONG_ENOUGH, step=600)
        self._wait(300, step=30)
        ready, wanted = sim.ready(), sim.resource["spec"]["replicas"]
        if fault is None:
            new = [p for p in sim.servers if pods.is_ready(p) and version_of(p) == self.version + 1]
            replicas = {pods.group_of(pod) or pod["metadata"]["name"] for pod in new}
            assert len(ready) >= len(replicas) == min(wanted, self.room[zone])
            assert (sim.health[0] == "Ready") == (len(replicas) == wanted)
        elif wanted:
            assert ready
            last = max(ready, key=lambda pod: int(pod["metadata"]["uid"]))
            assert len(ready) >= min(wanted, self.room[last["spec"]["nodeSelector"]["zone"]])
            assert sim.health[0] == "Stalled"
        before = [pod["metadata"]["uid"] for pod in sim.servers if pods.is_ready(pod)]
        assert not any(fault_of(pod) for pod in ready)
        sim.api.restart_operator()
        self._wait(300, step=60)
        assert [pod["metadata"]["uid"] for pod in sim.servers if pods.is_ready(pod)] == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a", "b"), [("cpu", "gpu"), ("gpu", "groups"), ("groups", "gpu"), ("groups", "groups")]
)
def test_no_ready_pod_is_given_up_while_there_is_a_way_to_keep_it(a, b):
    machine = type("Rollouts", (Rollouts,), {"kinds": {"a": a, "b": b}})
    quick = settings(
        max_examples=EXAMPLES,
        stateful_step_count=8,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(machine, settings=quick)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu", "gpu", "groups"])
@pytest.mark.parametrize("fault", FAULTS)
def test_after_a_bad_edit_neither_another_nor_an_undo_nor_a_good_one_costs_the_pod(kind, fault):
    machine = type("Rollouts", (Rollouts,), {"kinds": {"a": kind, "b": kind}})()
    machine.start(a=2, b=1, replicas=1, seed=0, drain=10)
    healthy = machine.sim.ready()
    machine.edit(fault, move=0, pause=200)
    machine.edit("typo", move=0, pause=40)
    machine.undo(pause=40)
    assert machine.sim.ready() == healthy
    machine.edit(None, move=0, pause=60)
    machine.undo(pause=40)
    assert machine.sim.health[0] == "Ready"


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_an_old_pod_that_stays_on_other_hardware_outlives_later_edits(fault):
    machine = type("Rollouts", (Rollouts,), {"kinds": {"a": "cpu", "b": "gpu"}})()
    machine.start(a=2, b=1, replicas=2, seed=0, drain=10)
    machine.edit(None, move=3, pause=200)
    [stays] = [pod for pod in machine.sim.ready() if version_of(pod) == 1]
    machine.edit(fault, move=0, pause=200)
    machine.check_the_end()
    assert stays in machine.sim.ready()
    assert sorted(map(version_of, machine.sim.ready())) == [1, 2 if fault else 3]
