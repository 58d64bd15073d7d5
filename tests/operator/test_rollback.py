"""A rollout that must stop a pod first, and what becomes of it when the new spec cannot start."""

import copy
import dataclasses

import pytest

from arriero_operator.api.spec import parse_spec
from arriero_operator.controller.revisions import without_counts
from arriero_operator.kube.client import ApiError
from arriero_operator.objects import names, pods
from tests.operator.simulation import FAULTS, Simulation, fault_of
from tests.operator.specs import GOOD
from tests.operator.world import CONFIG
from tests.support.nodes import cpu, l4

CLAIM = {"cache": {"claimName": "cache"}}
GROUPS = {"hardware": [{"kind": "gpu", "hosts": 2}]}
ONE_POD = {
    "no room": (1, {}),
    "Replace": (2, {"rollout": {"strategy": "Replace"}}),
    "ReadWriteOnce": (2, CLAIM),
    "a group": (2, GROUPS),
}


def serving(devices=1, spec=(), **options):
    sim = Simulation([l4(devices)], dict(spec), **options)
    claim = {"metadata": {"name": "cache"}, "spec": {"accessModes": ["ReadWriteOnce"]}}
    sim.api.create({"kind": "PersistentVolumeClaim", **claim})
    sim.run(40)
    assert sim.health[:2] == ("Ready", "Serving")
    return sim


def uids(sim):
    return [pod["metadata"]["uid"] for pod in sim.servers]


def refuse(sim, when, error):
    def admit(body):
        if when(body):
            raise error

    sim.api.admit = admit


def gone_back(sim, reason="RuntimeFailed"):
    condition, why, message = sim.health
    healthy = sim.servers and all(pods.is_ready(pod) and not fault_of(pod) for pod in sim.servers)
    return healthy and (condition, why) == ("Stalled", reason) and "last one that served" in message


@pytest.mark.parametrize("case", ONE_POD)
@pytest.mark.parametrize(
    ("fault", "reason"), [("typo", "InvalidSpec"), ("image", "ImagePullFailed")]
)
def test_what_a_check_finds_stops_no_pod(case, fault, reason):
    sim = serving(*ONE_POD[case])
    before = uids(sim)
    sim.edit(**FAULTS[fault])
    sim.run(600, step=30)
    assert (uids(sim), sim.health[:2]) == (before, ("Stalled", reason))

    sim.edit(args=["--speculate=0"], podTemplate=None)
    sim.run(120)
    assert sim.health[0] == "Ready"
    assert not set(before) & set(uids(sim))
    assert not sim.api.list("Job")


@pytest.mark.parametrize("case", ONE_POD)
def test_it_goes_back_once_and_stays_there_until_the_next_edit(case):
    sim = serving(*ONE_POD[case])
    sim.edit(**FAULTS["crash"])
    asked = copy.deepcopy(sim.resource["spec"])
    sim.run(200)
    assert gone_back(sim)
    assert "/absent does not exist" in sim.health[2]
    assert [event["reason"] for event in sim.api.list("Event")].count("RolledBack") == 1

    before, writes = uids(sim), len(sim.api.writes)
    sim.api.restart_operator()
    sim.run(6000, step=300)
    assert (uids(sim), sim.api.writes[writes:], sim.resource["spec"]) == (before, [], asked)
    sim.undo()
    sim.run(200)
    assert uids(sim) == before

    sim.edit(replicas=0)
    sim.run(60)
    assert not sim.servers
    sim.edit(replicas=1)
    sim.run(30)
    assert gone_back(sim)

    sim.edit(args=None)
    sim.run(10)
    assert sim.health[0] == "Ready"
    before = uids(sim)
    sim.edit(**FAULTS["crash"])
    sim.run(200)
    assert gone_back(sim)
    assert uids(sim) != before


@pytest.mark.parametrize("case", ["no room", "a group"])
@pytest.mark.parametrize(
    ("fault", "seconds", "reasons"),
    [
        ("pending", 600, ("Unschedulable", "NoCapacity")),
        ("hang", CONFIG.progress_deadline_seconds + 600, ("ProgressDeadlineExceeded",)),
    ],
)
def test_a_pod_that_never_fails_outright_has_its_time(case, fault, seconds, reasons):
    sim = serving(*ONE_POD[case])
    sim.edit(**FAULTS[fault])
    sim.run(100)
    assert sim.health[0] == "Reconciling"
    sim.run(seconds, step=60)
    assert any(gone_back(sim, reason) for reason in reasons), str(sim)


@pytest.mark.parametrize("name", GOOD)
def test_the_spec_that_is_kept_reads_back_the_same(name):
    spec = parse_spec(GOOD[name])
    counts = {"replicas": spec.replicas, "autoscaling": spec.autoscaling}
    assert parse_spec(without_counts(spec)).model_copy(update=counts) == spec


def test_the_replace_annotation_asks_for_another_try():
    sim = serving()
    sim.edit(**FAULTS["crash"])
    sim.run(200)
    sim.resource["metadata"]["annotations"] = {names.REPLACE_KEY: "1"}
    sim.api.store(sim.resource)
    sim.run(20)
    assert list(map(fault_of, sim.servers)) == ["crash"]


def test_the_checks_own_pod_does_not_change_the_spec_that_it_checks():
    """Half of 16 free cores is 8, and half of 16 less the check's 10m rounds down to 7."""
    cluster = Simulation([cpu(memory="16Gi")], {})
    cluster.run(60)
    cluster.edit(limits={"maxBatchSize": 100})
    cluster.run(300)
    assert cluster.health[:2] == ("Ready", "Serving")


def test_an_image_with_no_check_holds_nothing_up():
    sim = serving()
    sim.has_check = False
    sim.edit(args=["--speculate=0"])
    sim.run(80)
    assert sim.health[0] == "Ready"
    sim.edit(**FAULTS["typo"])
    sim.run(200)
    assert gone_back(sim)


def test_an_edit_that_cannot_be_deployed_does_not_leave_a_broken_one_in_place():
    for edit in ({"backend": "vllm"}, {"cache": {"claimName": "absent"}}, GROUPS):
        sim = serving()
        sim.edit(**FAULTS["hang"])
        sim.run(100)
        assert not sim.ready()
        sim.edit(**edit)
        sim.run(100)
        assert (len(sim.ready()), sim.health[0]) == (1, "Stalled")


def test_an_upgrade_goes_back_to_the_image_of_a_release_that_kept_no_revision():
    sim = serving()
    sim.api.remove(*sim.api.list("ControllerRevision"))
    sim.config = dataclasses.replace(
        CONFIG, cuda_image="runtime:2", hub_endpoint="https://a=/absent"
    )
    sim.api.restart_operator()
    sim.run(200)
    assert gone_back(sim)
    assert sim.servers[0]["spec"]["containers"][0]["image"] == "runtime:1-cuda"

    sim.config = dataclasses.replace(CONFIG, cuda_image="runtime:3")
    sim.api.restart_operator()
    sim.run(100)
    assert sim.health[0] == "Ready"


def test_a_surge_that_fails_stays_until_it_costs_a_replica():
    sim = serving(2)
    sim.edit(**FAULTS["crash"])
    sim.run(200)
    assert list(map(fault_of, sim.servers)) == [None, "crash"]
    sim.edit(replicas=2)
    sim.run(100)
    assert gone_back(sim)
    assert len(sim.ready()) == 2


def test_a_broken_pod_that_is_slow_to_stop_does_not_use_up_the_new_ones_time():
    sim = serving(2, drain_seconds=CONFIG.unschedulable_seconds + 30)
    [old] = sim.ready()
    sim.edit(**FAULTS["hang"])
    sim.run(20)
    sim.edit(args=["--speculate=0"])
    for _ in range(30):
        sim.run(10)
        assert sim.ready()
    assert (sim.health[0], old in sim.servers) == ("Ready", False)


@pytest.mark.parametrize(
    ("before", "after"), [({}, GROUPS), (GROUPS, {"hardware": [{"kind": "gpu", "hosts": 1}]})]
)
@pytest.mark.parametrize("devices", [2, 3])
def test_a_move_to_or_from_groups_stops_the_old_kind_first_only_for_room(before, after, devices):
    sim = serving(devices, before)
    old = uids(sim)
    sim.edit(**FAULTS["typo"], **after)
    sim.run(200)
    assert set(old) <= set(uids(sim))
    sim.edit(**FAULTS["crash"])
    sim.run(200)
    assert gone_back(sim) if devices == 2 else set(old) <= set(uids(sim))
    assert len(sim.ready()) == 1

    sim.edit(args=None)
    for _ in range(12):
        sim.run(10)
        assert sim.ready() or devices == 2
    assert sim.health[0] == "Ready"
    assert len(sim.servers) == (2 if after is GROUPS else 1)
    assert len(sim.api.list("Deployment") + sim.api.list("StatefulSet")) == 1


@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (GROUPS, {}),
        ({}, GROUPS),
        (GROUPS, {"hardware": [{"kind": "gpu", "hosts": 1}]}),
        ({}, {"tgiRouter": {"image": "tgi"}}),
    ],
)
def test_a_template_that_the_api_server_refuses_changes_nothing(before, after, devices):
    sim = serving(devices, before)
    old, runtime = uids(sim), {"name": "runtime", "imagePulPolicy": "Always"}
    error = ApiError(500, "failed to create typed patch object")
    refuse(sim, lambda body: "imagePulPolicy" in str(body), error)
    sim.edit(podTemplate={"spec": {"containers": [runtime]}}, **after)
    sim.run(60)
    writes = len(sim.api.writes)
    sim.run(60)
    assert (uids(sim), sim.health[:2]) == (old, ("Stalled", "ApplyFailed"))
    assert not sim.api.writes[writes:]


@pytest.mark.parametrize(("before", "condition"), [(GROUPS, "Ready"), ({}, "Stalled")])
def test_a_quota_on_groups_holds_a_rollout_up_only_if_stopping_one_would_not_help(
    before, condition
):
    sim = serving(2, before)
    most = len(sim.api.list("StatefulSet"))

    def is_one_too_many(body):
        is_new = (body["kind"], body["metadata"]["name"]) not in sim.api.objects
        return body["kind"] == "StatefulSet" and is_new and len(sim.api.list(body["kind"])) >= most

    refuse(sim, is_one_too_many, ApiError(403, "exceeded quota: count/statefulsets.apps"))
    old = uids(sim)
    sim.edit(args=["--speculate=0"], **GROUPS)
    sim.run(120)
    assert (sim.health[0], uids(sim) == old) == (condition, condition == "Stalled")


def test_a_check_whose_job_is_refused_holds_nothing_up():
    sim = serving()
    refuse(sim, lambda body: body["kind"] == "Job", ApiError(403, "exceeded quota: count/jobs"))
    sim.edit(args=["--speculate=0"])
    sim.run(80)
    assert sim.health[0] == "Ready"


def test_an_inspection_that_cannot_run_does_not_leave_a_broken_spec_in_place():
    sim = serving()
    sim.edit(**FAULTS["hang"])
    sim.run(100)
    assert not sim.ready()
    nowhere = {"spec": {"nodeSelector": {"zone": "absent"}}}
    sim.edit(model={"source": "hf://another/model"}, podTemplate=nowhere)
    sim.run(100)
    assert (len(sim.ready()), sim.health[1]) == (1, "Unschedulable")


def test_an_undo_costs_no_pod_of_a_deployment_that_was_once_restarted():
    sim = serving()
    first = uids(sim)
    sim.restart()
    sim.run(100)
    assert uids(sim) != first
    assert sim.health[0] == "Ready"
    sim.edit(args=["--speculate=0"])
    sim.run(100)
    before = uids(sim)
    sim.undo()
    sim.run(100)
    assert (uids(sim), sim.health[0]) == (before, "Ready")


def test_an_undo_does_not_bring_back_autoscaling():
    sim = serving(2)
    sim.edit(limits={"maxNewTokens": 9})
    sim.run(100)
    first = sim.api.list("ReplicaSet")[0]
    first["copied"][names.AUTOSCALING_KEY] = '{"maxReplicas": 4}'
    sim.undo()
    sim.run(60)
    [deployment] = sim.api.list("Deployment")
    assert names.AUTOSCALING_KEY not in deployment["metadata"]["annotations"]
