"""The simulation, with kubelets that project the adapters' ConfigMap and pods that report on it."""

import asyncio
import contextlib
import json
from unittest import mock
from urllib.parse import parse_qs, urlsplit

from arriero.errors import ModelError, Reason, Setting
from arriero.planning.adapters import AdapterState, decode_entries, encode_states
from arriero.planning.reports import encode_error
from arriero_operator.controller import adapter_poller
from arriero_operator.objects import pods
from tests.operator.simulation import Simulation
from tests.operator.specs import model
from tests.support.nodes import h100

CONFIG_MAP = "ConfigMap", "llm-adapters"
FIRST, SECOND = "a" * 40, "b" * 40


def runtime_of(pod):
    containers = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    return next(each for each in containers if each["name"] == "runtime")


class AdapterSimulation(Simulation):
    """A kubelet here reads the ConfigMap only when the pod is new, or its annotations change."""

    def __init__(self, adapters=(), devices=8, **spec):
        super().__init__([h100(devices)], model(adapters=list(adapters)) | spec)
        self.head, self.is_reachable, self.operator_runs, self.requests = FIRST, True, True, 0
        self._volumes, self._poller = {}, None

    def list_adapters(self, *adapters, **fields):
        self.edit(model=self.resource["spec"]["model"] | {"adapters": list(adapters)} | fields)

    def add_claim(self, name, mode="ReadOnlyMany", phase="Bound"):
        body = {"metadata": {"name": name}, "spec": {"accessModes": [mode]}}
        self.api.create({"kind": "PersistentVolumeClaim", "status": {"phase": phase}, **body})

    def entries(self, pod):
        """The list in the file that the pod's runtime follows."""
        flags = dict(each.split("=", 1) for each in runtime_of(pod)["args"] if "=" in each)
        _, files = self._volumes[pod["metadata"]["uid"]]
        return decode_entries(files[flags["--lora-file"].rpartition("/")[2]].encode())

    @property
    def lists(self):
        return [[entry.name for entry in self.entries(pod)] for pod in self.servers]

    @property
    def adapters(self):
        return {each["name"]: each for each in self.resource["status"].get("adapters", ())}

    @property
    def states(self):
        return {name: (a["state"], a["readyReplicas"]) for name, a in self.adapters.items()}

    @property
    def condition(self):
        found = pods.condition(self.resource, "AdaptersReady")
        return found.get("status"), found.get("reason")

    def events(self, reason):
        return [each["message"] for each in self.api.list("Event") if each["reason"] == reason]

    def _status_of(self, pod, age):
        return super()._status_of(pod, age) | {"podIP": f"pod-{pod['metadata']['uid']}"}

    def _run_kubelets(self, api):
        super()._run_kubelets(api)
        for pod in self.servers:
            uid, annotations = pod["metadata"]["uid"], dict(pod["metadata"]["annotations"])
            if self._volumes.get(uid, [None])[0] != annotations and CONFIG_MAP in api.objects:
                self._volumes[uid] = annotations, dict(api.objects[CONFIG_MAP]["data"])

    def _run_operator(self, api):
        if not self.operator_runs:
            return
        if api.state.adapters is not self._poller:  # The operator has started.
            self._poller = api.state.adapters = adapter_poller.AdapterPoller(
                lambda: api.now.timestamp()
            )
        super()._run_operator(api)
        news = []
        network = {"fetch": self._fetch, "pod_session": contextlib.nullcontext}
        with mock.patch.multiple(adapter_poller, **network):
            asyncio.run(self._poller.poll(news.append))
        if news:
            api.has_events = True
            super()._run_operator(api)

    async def _fetch(self, session, url, status, max_bytes):
        self.requests += 1
        parts = urlsplit(url)
        pod = next((p for p in self.servers if p["status"].get("podIP") == parts.hostname), None)
        if not (pod and self.is_reachable):
            return None
        asked = parse_qs(parts.query)["id"]
        states = (self._load(pod, entry) for entry in self.entries(pod) if entry.id in asked)
        return encode_states(states).encode()

    def _load(self, pod, entry):
        mounts = [f"{each['mountPath']}/" for each in runtime_of(pod)["volumeMounts"]]
        is_local = entry.source.startswith("/")
        if "absent" in entry.source or (is_local and not entry.source.startswith(tuple(mounts))):
            parts = f"{entry.source} was not found; check ", Setting("revision"), "."
            report = json.loads(encode_error(ModelError(*parts, reason=Reason.MODEL_NOT_FOUND)))
            report["parts"][0] = parts[0]  # With its query, as from a runtime that forgot.
            return AdapterState(entry.id, "Failed", error=json.dumps(report))
        revision = entry.revision if entry.revision in (FIRST, SECOND) else self.head
        return AdapterState(entry.id, "Ready", None if is_local else revision, rank=8)
