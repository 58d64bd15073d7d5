"""How the operator creates, repairs and deletes objects. No model is loaded."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from devcluster.demo import OPERATOR_NAMESPACE, RELEASE
from tests.e2e.cluster import SOURCE, Namespace, eventually, manifest, operator_log
from tests.support.hub_stub import COMMIT

IDLE = {"model": {"source": SOURCE}, "replicas": 0}


@pytest.fixture(scope="module")
def chart_flags(hub):
    return [f"--set=runtime.hubEndpoint={hub.url}"]


def test_the_users_object_is_left_as_it_was_applied(ns):
    applied = ns.apply(manifest("llm", IDLE, labels={"app.kubernetes.io/instance": "argo-app"}))
    ns.wait_for("llm", "Ready", "ScaledToZero")
    settled = ns.get("aisvc", "llm")
    for key in ("generation", "labels", "annotations"):
        assert settled["metadata"][key] == applied["metadata"][key]
    assert "finalizers" not in settled["metadata"]
    children = ns.find("deployments,services")
    assert len(children) == 3
    assert "argo-app" not in json.dumps(children)


def test_a_restarted_operator_writes_nothing_for_a_settled_resource(ns):
    resources = {"requests": {"cpu": "0.5", "memory": "1024Mi"}, "limits": {"cpu": 1}}
    template = {"spec": {"hostNetwork": False, "containers": [{"name": "runtime", "envFrom": []}]}}
    ns.apply(manifest("llm", {**IDLE, "resources": resources, "podTemplate": template}))
    ns.wait_for("llm", "Ready", "ScaledToZero")
    eventually(lambda: not ns.find("jobs,pods"))

    def versions():
        objects = [ns.get(kind, "llm") for kind in ("aisvc", "deployment", "service")]
        return [item["metadata"]["resourceVersion"] for item in objects]

    before = versions()
    system = Namespace(OPERATOR_NAMESPACE)
    system.kubectl("rollout", "restart", f"deployment/{RELEASE}-operator")
    system.kubectl("rollout", "status", f"deployment/{RELEASE}-operator")
    # Created after the restart, so it is queued behind the settled one.
    ns.apply(manifest("marker", IDLE))
    ns.wait_for("marker", "Ready", "ScaledToZero")
    assert versions() == before
    assert f"{ns.name}/llm" not in operator_log()


def test_edited_and_deleted_children_are_put_back_and_additions_stay(ns):
    ns.apply(manifest("llm", IDLE))
    ns.wait_for("llm", "Ready", "ScaledToZero")
    ns.kubectl("annotate", "deployment/llm", "team=search")
    ns.kubectl("set", "image", "deployment/llm", "runtime=localhost/other")
    ns.kubectl("delete", "service/llm")
    ns.kubectl("patch", "service/llm-headless", '--patch={"spec": {"selector": {"a": "b"}}}')

    eventually(lambda: ns.get("service", "llm"))
    renumber = '--patch=[{"op": "replace", "path": "/spec/ports/0/port", "value": 80}]'
    ns.kubectl("patch", "service/llm", "--type=json", renumber)
    eventually(lambda: ns.get("service", "llm")["spec"]["ports"][0]["port"] == 8080)
    eventually(lambda: "a" not in ns.get("service", "llm-headless")["spec"]["selector"])
    eventually(lambda: "localhost/other" not in json.dumps(ns.get("deployment", "llm")["spec"]))
    assert ns.get("deployment", "llm")["metadata"]["annotations"]["team"] == "search"


def test_a_field_removed_from_the_spec_leaves_the_pod(ns):
    ns.apply(manifest("llm", {**IDLE, "apiKeySecretRef": {"name": "key"}}))
    ns.wait_for("llm", "Ready", "ScaledToZero")
    assert "ARRIERO_API_KEY" in json.dumps(ns.get("deployment", "llm"))
    ns.edit("llm", {"apiKeySecretRef": None})
    ns.wait_for("llm", "Ready", "ScaledToZero")
    assert "ARRIERO_API_KEY" not in json.dumps(ns.get("deployment", "llm"))


def test_somebody_elses_object_is_never_taken_over(ns):
    ns.kubectl("create", "service", "clusterip", "llm", "--tcp=80")
    theirs = ns.get("service", "llm")
    ns.apply(manifest("llm", IDLE))
    assert 'Service "llm" belongs to' in ns.wait_for("llm", "Stalled", "NameConflict")
    assert ns.get("service", "llm") == theirs
    assert ns.get("deployment", "llm") is None

    ns.kubectl("delete", "service/llm")
    ns.wait_for("llm", "Ready", "ScaledToZero")


def test_a_name_that_no_service_could_have_still_works(ns):
    name = "3.1-llama." + "long" * 40
    ns.apply(manifest(name, IDLE))
    ns.wait_for(name, "Ready", "ScaledToZero")
    (service,) = (each for each in ns.find("services") if each["spec"]["clusterIP"] != "None")
    host = f"{service['metadata']['name']}.{ns.name}.svc"
    assert ns.get("aisvc", name)["status"]["url"] == f"http://{host}:8080"
    eventually(lambda: ("Normal", "ScaledToZero") in ns.events(name))


def test_what_only_the_deployment_can_refuse_is_reported(ns):
    ns.apply(manifest("llm", {**IDLE, "resources": {"requests": {"cpu": 2}, "limits": {"cpu": 1}}}))
    assert "less than or equal to cpu limit" in ns.wait_for("llm", "Stalled", "ApplyFailed")
    ns.edit("llm", {"resources": None, "podTemplate": {"spec": {"hostNetwrok": True}}})
    assert "hostNetwrok" in ns.wait_for("llm", "Stalled", "ApplyFailed")
    ns.edit("llm", {"podTemplate": None})
    ns.wait_for("llm", "Ready", "ScaledToZero")


def test_after_a_restore_that_loses_the_status_the_pin_comes_from_the_workload(ns, hub):
    ns.apply(manifest("llm", IDLE))
    ns.wait_for("llm", "Ready", "ScaledToZero")
    before, pinned = ns.get("deployment", "llm"), ns.get("aisvc", "llm")["status"]["model"]
    # As a backup tool leaves things: the objects are back, with no status and no owners.
    ns.kubectl("delete", "aisvc/llm", "--cascade=orphan")
    hub.commit = "f" * 40
    try:
        restored = ns.apply(manifest("llm", IDLE))
        ns.wait_for("llm", "Ready", "ScaledToZero")
        after = ns.get("deployment", "llm")
        assert ns.get("aisvc", "llm")["status"]["model"] == pinned
        assert after["spec"] == before["spec"]
        assert after["metadata"]["ownerReferences"][0]["uid"] == restored["metadata"]["uid"]

        ns.edit("llm", {"model": {"revision": "main"}})
        ns.wait_for("llm", "Ready", "ScaledToZero")
        assert f"--revision={'f' * 40}" in json.dumps(ns.get("deployment", "llm"))
    finally:
        hub.commit = COMMIT


def test_a_missing_storage_class_does_not_hold_up_deletion(ns):
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "absent",
        "resources": {"requests": {"storage": "1Gi"}},
    }
    metadata = {"name": "cache"}
    ns.apply(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": claim}
    )
    ns.apply(manifest("llm", {"model": {"source": SOURCE}, "cache": {"claimName": "cache"}}))
    assert "PersistentVolumeClaim" in ns.wait_for("llm", "Reconciling", "Unschedulable")
    ns.kubectl("delete", "aisvc/llm", "--cascade=foreground", "--timeout=200s")
    assert not ns.find("deployments,services")


def test_outside_a_pod_it_uses_kubeconfig_and_names_a_taken_port(chart):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        program = Path(sys.executable).with_name("arriero-operator")
        flags = ["--runtime-image=localhost/arriero-runtime:dev", f"--health-address={address}"]
        done = subprocess.run([program, *flags], capture_output=True, text=True)
    assert "Watching InferenceServices" in done.stderr
    assert done.stderr.endswith(f"{address} is in use: choose another --health-address.\n")
