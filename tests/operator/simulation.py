"""The real reconcile, with Kubernetes' controllers, a scheduler and kubelets, in simulated time."""

import contextlib
import dataclasses
import json
import random
from collections import Counter
from datetime import datetime, timedelta
from unittest import mock

from arriero_operator.api.health import BlockedError
from arriero_operator.api.records import InspectedModel
from arriero_operator.api.spec import parse_spec
from arriero_operator.controller import reconcile
from arriero_operator.controller.inspection import inspection_key
from arriero_operator.kube.client import ApiError
from arriero_operator.objects import names, pods
from arriero_operator.objects.quantities import amounts, pod_requests
from tests.operator.controllers import CONTROLLERS, undo
from tests.operator.fake_api import NAMESPACE, RESTARTED_KEY, FakeApi
from tests.operator.specs import model
from tests.operator.world import CONFIG
from tests.support.llamas import FACTS_8B

KEY = NAMESPACE, "llm"
LOAD_SECONDS, RESTART_SECONDS = 20, 10
HOSTS = 2  # Of a group.

_NOWHERE = {"labelSelector": {"matchLabels": {"app": "absent"}}, "topologyKey": "zone"}
_AFFINITY = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_NOWHERE]}}
# Edits whose pods never serve. A check can find only the first two.
FAULTS = {
    "typo": {"args": ["--max-model-length=1024"]},
    "image": {"podTemplate": {"spec": {"containers": [{"name": "runtime", "image": "absent"}]}}},
    "crash": {"args": ["--generation-config=/absent"]},
    "hang": {"args": ["--cache-dir=/frozen"]},
    "pending": {"podTemplate": {"spec": {"affinity": _AFFINITY}}},
}
CHECKABLE = ("typo", "image")
_SIGNS = {"typo": "max-model-length", "image": '"image": "absent"', "crash": "=/absent"}
_SIGNS |= {"hang": "/frozen", "pending": '"app": "absent"'}


def fault_of(pod):
    text = json.dumps(pod["spec"])
    return next((fault for fault, sign in _SIGNS.items() if sign in text), None)


def requests_of(pod):
    return Counter(pod_requests(pod["spec"]))


class Simulation:
    """The order in which the parts take their turns comes from `seed`."""

    def __init__(self, nodes, spec, seed=0, drain_seconds=30):
        self.api, self.config, self._random = FakeApi(), CONFIG, random.Random(seed)
        self.drain_seconds, self.has_check = drain_seconds, True
        self._recheck, self._started = None, {}
        for node in nodes:
            self.api.create(node)
        key = inspection_key({"metadata": {}}, parse_spec(model()))
        facts = InspectedModel(inspected_for=key, **dataclasses.asdict(FACTS_8B)).to_json()
        metadata = {"namespace": NAMESPACE, "name": KEY[1]}
        body = {"kind": names.KIND, "metadata": metadata, "spec": model() | spec}
        self.api.create(body | {"status": {"model": facts}})
        self.resource = self.api.objects[names.KIND, KEY[1]]

    def edit(self, **fields):
        spec = {k: v for k, v in (self.resource["spec"] | fields).items() if v is not None}
        self.resource["spec"] = spec
        self.resource["metadata"]["generation"] += 1
        self.api.store(self.resource)

    def undo(self):
        for deployment in self.api.list("Deployment"):
            undo(self.api, deployment)

    def restart(self):
        """`kubectl rollout restart`."""
        for deployment in self.api.list("Deployment"):
            annotations = deployment["spec"]["template"]["metadata"]["annotations"]
            annotations[RESTARTED_KEY] = self.api.now.isoformat()
            deployment["metadata"]["generation"] += 1
            self.api.store(deployment)

    def crash(self, pod):
        """Once. The kubelet starts it again."""
        self._started[pod["metadata"]["uid"]] = self.api.now
        self._run_kubelets(self.api)

    def evict(self, pod):
        self.api.remove(pod)
        self._run_kubelets(self.api)

    @property
    def servers(self):
        return [p for p in self.api.list("Pod") if pods.is_server(p) and not pods.is_terminating(p)]

    def ready(self):
        """The pods that the Service sends requests to."""
        selector = self.api.objects["Service", KEY[1]]["spec"]["selector"].items()
        ready = filter(pods.is_ready, self.servers)
        return [pod for pod in ready if selector <= pod["metadata"]["labels"].items()]

    @property
    def health(self):
        true = (each for each in self.resource["status"]["conditions"] if each["status"] == "True")
        first = next(true)
        return first["type"], first["reason"], first["message"]

    def __str__(self):
        states = (
            (p["metadata"]["name"], fault_of(p), p["spec"].get("nodeName"), pods.is_ready(p))
            for p in self.servers
        )
        return f"At {self.api.now:%X}, {self.health} with {list(states)}"

    def run(self, seconds, step=10):
        for _ in range(seconds // step):
            self.settle()
            self.api.now += timedelta(seconds=step)
        self.settle()

    def settle(self):
        parts = [*CONTROLLERS, self._run_operator, self._run_scheduler, self._run_kubelets]
        for _ in range(100):
            before = self.api.version
            for part in self._random.sample(parts, len(parts)):
                part(self.api)
            if self.api.version == before:
                return
        raise AssertionError(f"It flaps: {self.api.writes[-10:]}")

    def _run_operator(self, api):
        due = self._recheck is not None and api.now >= self._recheck
        if not (api.state.capacity.services_to_retry() or api.has_events or due):
            return
        api.has_events, seconds = False, 5
        clock = mock.patch.object(reconcile, "datetime", _Clock(api.now))
        with clock, contextlib.suppress(BlockedError, ApiError):
            seconds = reconcile.reconcile(api, api.state, self.config, KEY)
        self._recheck = None if seconds is None else api.now + timedelta(seconds=seconds)

    def room_for(self, pod, bound):
        """How many such pods each node could take, if only `bound` were on the nodes."""
        room, wanted = {}, requests_of(pod)
        for node in self.api.list("Node"):
            name, labels = node["metadata"]["name"], node["metadata"]["labels"]
            if pod["spec"].get("nodeSelector", {}).items() <= labels.items():
                free = Counter(amounts(node["status"]["allocatable"]))
                for other in bound:
                    if other["spec"].get("nodeName") == name:
                        free.subtract(requests_of(other))
                room[name] = min(free[resource] // n for resource, n in wanted.items())
        return room

    def _run_scheduler(self, api):
        for pod in api.list("Pod"):
            if "nodeName" in pod["spec"]:
                continue
            room = self.room_for(pod, [p for p in api.list("Pod") if not pods.has_ended(p)])
            why = "Insufficient resources"
            if fault_of(pod) == "pending":
                why = "node(s) didn't match pod affinity rules"
            elif any(room.values()):
                pod["spec"]["nodeName"], pod["status"] = max(room, key=room.get), {}
                self._started[pod["metadata"]["uid"]] = api.now
                api.store(pod)
                continue
            if not pod["status"]:
                stuck = {"type": "PodScheduled", "reason": "Unschedulable", "message": why}
                stuck["lastTransitionTime"] = api.now.isoformat()
                api.set_status(pod, {"conditions": [stuck]})

    def _run_kubelets(self, api):
        for pod in api.list("Pod"):
            if stopped := pod["metadata"].get("deletionTimestamp"):
                seconds = self.drain_seconds if pods.is_server(pod) else 1
                if api.now >= datetime.fromisoformat(stopped) + timedelta(seconds=seconds):
                    api.remove(pod)
            elif pod["metadata"]["uid"] in self._started:
                started = max(self._started.get(uid, api.now) for uid in self._group_of(pod))
                api.set_status(pod, self._status_of(pod, (api.now - started).total_seconds()))

    def _group_of(self, pod):
        """A group's pods start together, and so restart."""
        if not (name := pods.group_of(pod)):
            return [pod["metadata"]["uid"]]
        members = (self.api.objects.get(("Pod", f"{name}-{index}")) for index in range(HOSTS))
        return [each and each["metadata"]["uid"] for each in members]

    def _status_of(self, pod, age):
        fault, ready, phase = fault_of(pod), False, "Running"
        container = {"name": "runtime", "image": "image", "state": {}, "restartCount": 0}
        words = (
            "No such option: --max-model-length" if fault == "typo" else "/absent does not exist"
        )
        if fault == "image":
            container["state"] = {"waiting": {"reason": "ImagePullBackOff"}}
        elif pods.is_server(pod):
            ready = fault is None and age >= LOAD_SECONDS
            if fault in ("typo", "crash"):
                container["lastState"] = {"terminated": {"exitCode": 1, "message": words}}
                container["restartCount"] = min(3, int(age // RESTART_SECONDS))
        elif age and not self.has_check:
            container["state"] = {"terminated": {"exitCode": 2, "message": "No such command"}}
        elif age and fault == "typo":
            refusal = json.dumps({"reason": "ModelUnusable", "error": words})
            container["state"] = {"terminated": {"exitCode": 1, "message": refusal}}
        elif age:
            container["state"], phase = {"terminated": {"exitCode": 0}}, "Succeeded"
        conditions = [{"type": "Ready", "status": str(ready)}]
        statuses = [container | {"ready": ready}]
        return {"phase": phase, "conditions": conditions, "containerStatuses": statuses}


@dataclasses.dataclass
class _Clock:
    time: datetime

    def now(self, zone):
        return self.time
