"""model.adapters, from an edit to the pods and back to the status."""

import json

import pytest

from arriero_operator.api.spec import InvalidSpecError, parse_spec
from arriero_operator.controller.inspection import inspection_key
from arriero_operator.kube.client import ApiError
from arriero_operator.objects import names, pods
from tests.operator.adapter_simulation import (
    CONFIG_MAP,
    FIRST,
    SECOND,
    AdapterSimulation,
    runtime_of,
)
from tests.operator.fake_api import NAMESPACE, clone
from tests.operator.simulation import FAULTS
from tests.operator.specs import adapter, model
from tests.operator.test_rollback import GROUPS, gone_back, uids

SQL, CHAT = adapter("sql"), adapter("chat")
ON_CLAIM = adapter("local", "pvc://tuned/local")
REPLACE = {"rollout": {"strategy": "Replace"}}


def serving(*adapters, **spec):
    sim = AdapterSimulation(adapters, **spec)
    sim.add_claim("tuned")
    sim.run(40)
    assert sim.health[:2] == ("Ready", "Serving")
    return sim


def bookkeeping(sim):
    kinds = "Deployment", "StatefulSet", "ControllerRevision", "Job"
    children = [child["metadata"]["resourceVersion"] for k in kinds for child in sim.api.list(k)]
    return uids(sim), children, sim.resource["status"]["model"], sim.resource["status"]["placement"]


def annotate_replace(sim):
    sim.resource["metadata"]["annotations"] = {names.REPLACE_KEY: "1"}
    sim.api.store(sim.resource)


def test_two_adapters_may_not_share_a_name():
    with pytest.raises(InvalidSpecError, match='named "sql"'):
        parse_spec(model(adapters=[SQL, SQL]))


@pytest.mark.parametrize(
    "spec",
    [
        {"replicas": 2},
        {"replicas": 2, **GROUPS},
        {"replicas": 2, "tgiRouter": {"image": "tgi"}},
        {"replicas": 2, "cache": {"claimName": "tuned"}},
    ],
)
def test_an_edit_reaches_every_replica_and_touches_nothing_else(spec):
    sim = serving(**spec)
    assert sim.condition == ("True", "NoAdapters")
    before, other = clone(bookkeeping(sim)), ON_CLAIM if "cache" in spec else CHAT
    for listed in ([SQL], [SQL, other], [adapter("sql", "s3://bucket/v2")], []):
        sim.list_adapters(*listed)
        sim.run(2, step=1)
        assert sim.lists == [[each["name"] for each in listed]] * len(sim.servers)
        assert sim.states == {each["name"]: ("Ready", 2) for each in listed}
        assert (sim.health[0], sim.condition[0]) == ("Ready", "True")
    assert clone(bookkeeping(sim)) == before
    assert len(sim.events("AdapterReady")) == 3


def test_a_pod_is_changed_twice_as_its_kubelet_may_hear_of_the_list_late():
    sim = serving()
    writes = len(sim.api.writes)
    sim.list_adapters(adapter(source="https://example.com/a.gguf"))
    sim.run(10, step=1)
    assert sim.api.writes[writes:].count(("Pod", "patch")) == 2


def test_a_settled_service_gets_no_writes_and_few_requests_even_after_a_restart():
    sim = serving(SQL, CHAT, replicas=2)
    sim.run(10)
    writes, requests = len(sim.api.writes), sim.requests
    sim.run(60, step=5)
    assert sim.requests - requests == 4
    sim.api.restart_operator()
    sim.run(600, step=60)
    assert sim.api.writes[writes:] == []
    sim.edit(replicas=3)
    sim.run(40)
    assert sim.states == {"sql": ("Ready", 3), "chat": ("Ready", 3)}
    assert len(sim.events("AdapterReady")) == 2


def test_a_replacement_has_the_pinned_adapters_while_the_operator_is_down():
    sim = serving()
    sim.list_adapters(SQL)
    sim.run(10)
    sim.operator_runs, sim.head = False, SECOND
    sim.evict(sim.servers[0])
    sim.run(40)
    [entry] = sim.entries(sim.servers[0])
    assert (entry.name, entry.revision) == ("sql", FIRST)


@pytest.mark.parametrize("change", ["entry", "annotation"])
def test_a_revision_is_pinned_until_the_user_asks_for_another(change):
    sim = serving(SQL, CHAT)
    before, sim.head = uids(sim), SECOND
    del sim.resource["status"]["adapters"]  # As after a restore from a backup.
    sim.api.store(sim.resource)
    sim.api.restart_operator()
    sim.run(20)
    assert [each["revision"] for each in sim.adapters.values()] == [FIRST, FIRST]
    if change == "entry":
        sim.list_adapters(SQL | {"revision": "main"}, CHAT)
    else:
        annotate_replace(sim)
    sim.run(20)
    expected = [SECOND, FIRST if change == "entry" else SECOND]
    assert [each["revision"] for each in sim.adapters.values()] == expected
    assert [entry.revision for entry in sim.entries(sim.servers[0])] == expected
    assert (uids(sim), sim.condition) == (before, ("True", "Loaded"))


def test_a_bad_adapter_fails_alone_and_its_signature_stays_out_of_sight():
    sim = serving(SQL, ON_CLAIM)
    before = uids(sim)
    signed = adapter("signed", "https://example.com/absent.gguf?sig=SECRET")
    bad = [signed, adapter("typo", "pvc://tuned/absent"), adapter("lost", "pvc://nowhere/a")]
    sim.list_adapters(SQL, ON_CLAIM, *bad)
    sim.run(120)
    assert (sim.health[0], uids(sim)) == ("Ready", before)
    assert sim.condition == ("False", "AdapterFailed")
    assert [state for state, _ in sim.states.values()] == ["Ready"] * 2 + ["Failed"] * 3
    assert sim.adapters["lost"]["reason"] == "ClaimNotFound"
    assert (sim.adapters["typo"]["reason"], sim.adapters["typo"]["message"]) == (
        "ModelNotFound",
        "pvc://tuned/absent was not found; check the adapter's revision.",
    )
    assert len(sim.events("AdapterFailed")) == 3
    assert "SECRET" not in json.dumps([sim.resource["status"], sim.api.list("Event")])
    assert not any(entry.id in str(sim.resource) for entry in sim.entries(sim.servers[0]))


def test_a_new_claim_is_a_rollout_and_an_unused_one_stays_until_the_next():
    sim = serving(SQL)
    first = uids(sim)
    sim.list_adapters(SQL, ON_CLAIM)
    sim.run(10)
    assert sim.adapters["local"]["reason"] == "AwaitingRollout"
    sim.run(100)
    second = uids(sim)
    assert second != first
    assert (sim.condition, sim.events("AdapterFailed")) == (("True", "Loaded"), [])

    for listed in ([SQL], [ON_CLAIM], []):
        sim.list_adapters(*listed)
        sim.run(60)
        assert (uids(sim), sim.health[0]) == (second, "Ready")
    sim.edit(args=["--speculate=0"])
    sim.run(100)
    assert "tuned" not in json.dumps(sim.servers[0]["spec"])


def test_deleting_an_unused_claim_releases_it():
    sim = serving(ON_CLAIM)
    sim.list_adapters()
    sim.run(10)
    sim.api.objects["PersistentVolumeClaim", "tuned"]["metadata"]["deletionTimestamp"] = "now"
    sim.run(240, step=20)
    assert sim.health[0] == "Ready"
    assert "tuned" not in json.dumps([pod["spec"] for pod in sim.servers])


@pytest.mark.parametrize("from_the_start", [False, True])
@pytest.mark.parametrize(
    ("claim", "spec", "reason"),
    [
        (["ReadWriteOncePod"], {"replicas": 2}, "ClaimNotShared"),
        (["ReadWriteOnce"], {"replicas": 2}, "ClaimNotShared"),
        (["ReadWriteOnce"], GROUPS, "ClaimNotShared"),
        (["ReadWriteOnce", "Pending"], {}, "ClaimNotBound"),
        (["ReadOnlyMany", "Lost"], {}, "ClaimNotBound"),
    ],
)
def test_a_claim_that_would_hold_up_pods_fails_only_its_adapter(
    claim, spec, reason, from_the_start
):
    sim = AdapterSimulation(**spec) if from_the_start else serving(**spec)
    before = uids(sim)
    sim.add_claim("single", *claim)
    sim.list_adapters(adapter(source="pvc://single/a"), CHAT)
    sim.run(60)
    assert (sim.health[0], sim.adapters["chat"]["state"]) == ("Ready", "Ready")
    assert sim.adapters["sql"]["reason"] == reason
    assert from_the_start or uids(sim) == before


def test_replicas_that_are_tied_to_one_node_anyway_take_a_claim_for_one_node():
    sim = serving()
    for name in ("first", "second"):
        sim.add_claim(name, "ReadWriteOnce")
    first = adapter("first", "pvc://first/a")
    sim.list_adapters(first)
    sim.run(100)
    sim.edit(replicas=2)
    sim.list_adapters(first, adapter("second", "pvc://second/a"))
    sim.run(200)
    assert sim.states == {"first": ("Ready", 2), "second": ("Ready", 2)}


@pytest.mark.parametrize(("replicas", "reason"), [(0, "NoReplicaServing"), (1, "AwaitingRollout")])
def test_a_claims_failure_ends_when_the_claim_is_made(replicas, reason):
    sim = serving()
    sim.edit(replicas=replicas)
    sim.list_adapters(adapter(source="pvc://late/a"))
    sim.run(60)
    sim.add_claim("late")
    sim.run(20)
    assert (sim.adapters["sql"]["reason"], len(sim.events("AdapterFailed"))) == (reason, 1)


@pytest.mark.parametrize("senior", [SQL, ON_CLAIM])
def test_a_new_pod_gives_room_first_to_the_adapters_that_have_served(senior):
    sim = serving(senior)
    sim.list_adapters(adapter("new", "hf://org/absent"), senior)
    sim.run(10)
    sim.api.restart_operator()
    sim.evict(sim.servers[0])
    sim.run(40)
    assert (sim.lists, [*sim.adapters]) == ([[senior["name"], "new"]], ["new", senior["name"]])


def test_without_the_right_to_config_maps_removing_the_field_ends_the_stall(monkeypatch):
    sim = serving(**model())
    before, get = uids(sim), sim.api.get

    def refuse(kind, *key):
        if kind == "ConfigMap":
            raise ApiError(403, "configmaps is forbidden")
        return get(kind, *key)

    monkeypatch.setattr(sim.api, "get", refuse)
    sim.list_adapters(SQL)
    sim.run(20)
    assert sim.health[:2] == ("Stalled", "ApplyFailed")
    sim.edit(**model())
    sim.run(20)
    assert (sim.health[0], sim.condition, uids(sim)) == ("Ready", (None, None), before)


def test_a_policy_that_undoes_a_write_to_the_config_map_causes_no_loop(monkeypatch):
    sim = serving(SQL)
    live, apply, tries = sim.api.objects[CONFIG_MAP], sim.api.apply, []
    live["metadata"]["labels"]["app.kubernetes.io/managed-by"] = "policy"

    def undo(body, *args, **options):
        if body["kind"] != "ConfigMap":
            return apply(body, *args, **options)
        tries.append(body)
        return clone(live)

    monkeypatch.setattr(sim.api, "apply", undo)
    sim.run(sim.config.resync_seconds + 20, step=2)
    assert len(tries) == 1


def test_edits_reach_a_spec_that_was_rolled_back_to_and_retry_nothing():
    sim = serving(SQL, ON_CLAIM, **REPLACE)
    sim.edit(**FAULTS["crash"])
    sim.run(200)
    assert gone_back(sim)
    before = uids(sim)
    sim.list_adapters(CHAT)
    sim.run(100)
    assert gone_back(sim)
    assert (uids(sim), sim.lists, sim.states) == (before, [["chat"]], {"chat": ("Ready", 1)})


@pytest.mark.parametrize("fault", [FAULTS["hang"], {"limits": {"maxBatchSize": 5000}}])
def test_edits_reach_the_old_pods_of_a_spec_that_does_not_start(fault):
    sim = serving(SQL)
    sim.edit(**fault)
    sim.run(30)
    sim.list_adapters(SQL, CHAT)
    sim.run(2, step=1)
    assert sim.lists == [["sql", "chat"]] * len(sim.servers)
    assert sim.states["chat"] == ("Ready", 1)


def test_the_pods_of_an_earlier_base_keep_its_adapters_and_get_later_edits():
    sim = serving(SQL)
    [old] = sim.servers
    newer = adapter("sql", "hf://org/sql-for-v2")
    sim.list_adapters(newer, revision="v2")
    sim.run(30)
    assert sim.adapters["sql"]["reason"] == "AwaitingRollout"
    sim.list_adapters(newer, CHAT)
    annotate_replace(sim)
    sim.run(10)
    assert [entry.source for entry in sim.entries(old)] == [SQL["source"], CHAT["source"]]

    key = inspection_key(sim.resource, parse_spec(sim.resource["spec"]))
    sim.resource["status"]["model"]["inspectedFor"] = key  # The inspection has ended.
    sim.api.store(sim.resource)
    sim.run(120)
    [new] = sim.servers
    assert [entry.source for entry in sim.entries(new)] == [newer["source"], CHAT["source"]]
    assert (len(sim.api.objects[CONFIG_MAP]["data"]), sim.condition[0]) == (1, "True")


def test_at_zero_replicas_the_list_waits_for_the_first_pod():
    sim = serving(SQL)
    sim.edit(replicas=0)
    sim.run(60)
    sim.list_adapters(SQL, CHAT)
    sim.run(10)
    assert sim.states == {"sql": ("Ready", 0), "chat": ("Loading", 0)}
    assert (sim.health[0], sim.condition) == ("Ready", ("False", "NoReplicaServing"))
    sim.edit(replicas=1)
    sim.run(40)
    assert sim.states == {"sql": ("Ready", 1), "chat": ("Ready", 1)}


def test_a_pod_that_cannot_be_asked_is_reported_as_that():
    sim = serving(SQL)
    sim.is_reachable = False
    sim.list_adapters(SQL, CHAT)
    sim.run(30)
    assert sim.states["sql"] == ("Ready", 1)
    assert sim.adapters["chat"]["reason"] == "ReplicaUnreachable"
    sim.is_reachable = True
    sim.run(30)
    assert sim.condition == ("True", "Loaded")


@pytest.mark.parametrize("drift", ["deleted", "emptied", "garbled"])
def test_the_config_map_is_repaired(drift):
    sim = serving(SQL)
    live = sim.api.objects[CONFIG_MAP]
    before = dict(live["data"])
    if drift == "deleted":
        sim.api.remove(live)
    else:
        live["data"] = dict.fromkeys(before, "[]" if drift == "emptied" else "{")
    sim.run(sim.config.resync_seconds)
    assert sim.api.objects[CONFIG_MAP]["data"] == before


def test_a_users_config_map_is_left_alone_and_no_pod_mounts_it():
    sim = AdapterSimulation([SQL])
    metadata = {"namespace": NAMESPACE, "name": CONFIG_MAP[1]}
    theirs = sim.api.create({"kind": "ConfigMap", "metadata": metadata, "data": {"a": "b"}})
    sim.run(20)
    assert (sim.health[:2], sim.servers) == (("Stalled", "NameConflict"), [])
    sim.edit(**model())
    sim.run(40)
    assert (sim.health[0], sim.api.objects[CONFIG_MAP]) == ("Ready", theirs)


@pytest.mark.parametrize("limits", [{}, {"maxTotalLoraRank": 32}])
def test_no_pod_restarts_when_server_side_apply_drops_the_emptied_list(limits):
    sim = serving(SQL, ON_CLAIM, limits=limits)
    before = clone(bookkeeping(sim))
    sim.edit(**model())
    sim.run(60)
    assert (sim.lists, clone(bookkeeping(sim))) == ([[]], before)
    sim.list_adapters(CHAT)
    sim.run(60)
    assert (sim.lists, clone(bookkeeping(sim))) == ([["chat"]], before)


def test_the_field_comes_with_a_rollout_and_once_released_leaves_nothing_behind():
    sim = serving(**model())
    template = clone(sim.api.list("Deployment")[0]["spec"]["template"])
    assert (sim.condition, sim.api.list("ConfigMap")) == ((None, None), [])
    assert "lora" not in json.dumps(template)

    sim.list_adapters(SQL)
    sim.run(100)
    assert "--max-total-lora-rank=128" in runtime_of(sim.servers[0])["args"]
    assert sim.states == {"sql": ("Ready", 1)}

    sim.edit(**model())
    annotate_replace(sim)
    sim.run(100)
    assert pods.digest(sim.servers[0]) == pods.digest(template)
    assert (sim.condition, sim.api.list("ConfigMap"), sim.adapters) == ((None, None), [], {})
