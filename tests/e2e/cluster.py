"""Drives the cluster as a user would, with kubectl and Helm."""

import dataclasses
import json
import os
import subprocess
import time

from arriero_operator.api.records import InspectedModel
from arriero_operator.api.spec import parse_spec
from arriero_operator.controller.inspection import inspection_key
from devcluster.common import MODEL, ROOT, VALUES_VARIABLE, SetupError, run
from devcluster.demo import OPERATOR_NAMESPACE, RELEASE

CHART = ROOT / "charts/arriero"
SOURCE = f"hf://{MODEL}"
PATIENCE_SECONDS = 240
OVERALL = ("Ready", "Reconciling", "Stalled")


def eventually(probe, explain=lambda: ""):
    """Returns the probe's first true result."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := probe()):
        assert time.monotonic() < deadline, f"Gave up waiting. {explain()}"
        time.sleep(0.5)
    return result


def install_chart(*flags):
    where = [f"--namespace={OPERATOR_NAMESPACE}", "--create-namespace"]
    values = f"--values={os.environ[VALUES_VARIABLE]}"
    run("helm", "upgrade", "--install", RELEASE, CHART, *where, values, "--wait", *flags)


def uninstall_chart():
    where = f"--namespace={OPERATOR_NAMESPACE}"
    run("helm", "uninstall", RELEASE, where, "--ignore-not-found")
    eventually(lambda: not Namespace(OPERATOR_NAMESPACE).find("deployments,pods"))


def operator_log():
    return Namespace(OPERATOR_NAMESPACE).kubectl("logs", f"deployment/{RELEASE}-operator")


def check_operator_log(log):
    assert "Traceback" not in log
    assert "is invalid: [status" not in log  # The CRD and the operator disagree.


def allowed(user, verb, resource, namespace="default"):
    command = ["kubectl", "auth", "can-i", verb, resource, f"--as={user}", "-n", namespace]
    answer = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return {"yes": True, "no": False}[answer]


def manifest(name, spec, **metadata):
    return {
        "apiVersion": "arriero.dev/v1alpha1",
        "kind": "InferenceService",
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


def inspected(spec, facts):
    key = inspection_key({"metadata": {}}, parse_spec(spec))
    return InspectedModel(inspected_for=key, **dataclasses.asdict(facts)).to_json()


class Namespace:
    def __init__(self, name):
        self.name = name

    def create(self):
        run("kubectl", "create", "namespace", self.name)
        level = "pod-security.kubernetes.io/enforce=restricted"
        run("kubectl", "label", "namespace", self.name, level)
        eventually(lambda: self.get("serviceaccount", "default"))

    def kubectl(self, *arguments, stdin=""):
        return run("kubectl", f"--namespace={self.name}", *arguments, stdin=stdin)

    def apply(self, body, *flags):
        text = json.dumps(body, ensure_ascii=False)
        return json.loads(self.kubectl("apply", "--filename=-", "-ojson", *flags, stdin=text))

    def refusal(self, body):
        """What the API server says of an object that it must not accept."""
        try:
            self.apply(body, "--dry-run=server")
        except SetupError as error:
            return str(error).partition("\n")[2]
        raise AssertionError(f"Accepted: {body}")

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-ojson", "--ignore-not-found") or "null")

    def find(self, kinds):
        return json.loads(self.kubectl("get", kinds, "-ojson"))["items"]

    def edit(self, name, spec):
        self.kubectl("patch", "aisvc", name, "--type=merge", "--patch", json.dumps({"spec": spec}))

    def wait_for(self, name, condition, reason):
        """Waits until the condition is true of the current spec, and returns its message."""

        def probe():
            resource = self.get("aisvc", name)
            if resource["status"]["observedGeneration"] != resource["metadata"]["generation"]:
                return None
            overall = (item for item in resource["status"]["conditions"] if item["type"] in OVERALL)
            (true,) = (item for item in overall if item["status"] == "True")
            return (true["type"], true["reason"]) == (condition, reason) and true

        return eventually(probe, lambda: self.kubectl("get", "aisvc,pods", "-owide"))["message"]

    def apply_inspected(self, name, spec, facts):
        """Applies a spec with the inspect Job's result, for a model that the Hub stub lacks."""
        applied = self.apply(manifest(name, spec))
        status = {"status": {"model": inspected(spec, facts)}}
        flags = ["--subresource=status", "--type=merge", "--patch", json.dumps(status)]
        self.wait_for(name, "Reconciling", "Inspecting")
        self.kubectl("patch", "aisvc", name, *flags)
        return applied

    def bind_claim(self, name, folder, mode="ReadWriteOnce"):
        """The restricted level forbids hostPath in a pod, but not behind a claim."""
        volume = f"{self.name}-{name}"
        common = {"accessModes": [mode], "storageClassName": ""}
        size = {"storage": "1Gi"}
        specs = {
            ("PersistentVolume", volume): {"capacity": size, "hostPath": {"path": str(folder)}},
            ("PersistentVolumeClaim", name): {
                "resources": {"requests": size},
                "volumeName": volume,
            },
        }
        for (kind, title), spec in specs.items():
            body = {"kind": kind, "metadata": {"name": title}, "spec": common | spec}
            self.apply({"apiVersion": "v1", **body})

    def address(self, service):
        return self.get("service", service)["spec"]["clusterIP"]

    def events(self, name):
        selector = f"involvedObject.kind=InferenceService,involvedObject.name={name}"
        found = json.loads(self.kubectl("get", "events", "--field-selector", selector, "-ojson"))
        return {(event["type"], event["reason"]) for event in found["items"]}
