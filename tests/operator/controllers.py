"""Kubernetes' workload controllers, on the objects of a `FakeApi`.

The Deployment's follows pkg/controller/deployment: sync.go for scaling, rolling.go for the rest.
"""

import copy
import math
from datetime import datetime

from arriero_operator.objects import names, pods

REVISION = "deployment.kubernetes.io/revision"


def is_active(pod):
    return not (pods.is_terminating(pod) or pods.has_ended(pod))


def size(*replica_sets):
    return sum(each["spec"]["replicas"] for each in replica_sets)


def make_pod(api, owner, name=None, labels=()):
    template = copy.deepcopy(owner["spec"]["template"])
    metadata = template["metadata"] | {"namespace": owner["metadata"]["namespace"]}
    metadata["name"] = name or f"{owner['metadata']['name']}-{api.next_number()}"
    metadata["labels"] |= dict(labels)
    metadata["ownerReferences"] = [{"kind": owner["kind"], **api.identity(owner)}]
    api.create({"kind": "Pod", "metadata": metadata, "spec": template["spec"], "status": {}})


def sync_deployments(api):
    for deployment in api.list("Deployment"):
        sets, spec = api.dependents(deployment, "ReplicaSet"), deployment["spec"]
        new = next((each for each in sets if each["spec"]["template"] == spec["template"]), None)
        old = [each for each in sets if each is not new]
        if any(size(each) and each["desired"] != spec["replicas"] for each in sets):
            _scale(api, deployment, new, old)
        else:
            new = _newest(api, deployment, new, old)
            _roll(api, deployment, new, old)
        _report(api, deployment, new, old)


def undo(api, deployment):
    """`kubectl rollout undo`, which brings back that revision's annotations too."""
    sets = sorted(api.dependents(deployment, "ReplicaSet"), key=lambda each: each[REVISION])
    if len(sets) > 1:
        deployment["spec"]["template"] = copy.deepcopy(sets[-2]["spec"]["template"])
        deployment["metadata"]["annotations"] = dict(sets[-2]["copied"])
        fields = {}
        for key in (names.DIGEST_KEY, "annotations", "metadata", "template", "spec"):
            fields = {f"f:{key}": fields}
        deployment["metadata"]["managedFields"] = [{"manager": "kubectl", "fieldsV1": fields}]
        deployment["metadata"]["generation"] += 1
        api.store(deployment)


def _budget(deployment):
    """The most pods that there may be, and the fewest that must be ready."""
    wanted, rolling = deployment["spec"]["replicas"], deployment["spec"]["strategy"]
    surge, down = (rolling["rollingUpdate"][key] for key in ("maxSurge", "maxUnavailable"))
    assert surge or down, "The API server refuses two zeros."
    return wanted + surge, 0 if down == "100%" else max(0, wanted - down)


def _resize(api, deployment, replica_set, replicas):
    replica_set["spec"]["replicas"] = replicas
    replica_set |= {"desired": deployment["spec"]["replicas"], "most": _budget(deployment)[0]}
    api.store(replica_set)


def _scale(api, deployment, new, old):
    wanted, sets = deployment["spec"]["replicas"], [*old, *filter(None, [new])]
    active = sorted(filter(size, sets), key=lambda each: int(each["metadata"]["uid"]))
    if len(active) == 1:
        return _resize(api, deployment, active[0], wanted)
    if new and size(new) == new["desired"] == new["available"] == wanted:
        for each in old:
            _resize(api, deployment, each, 0)
        return None
    allowed = _budget(deployment)[0] if wanted else 0
    change = left = allowed - size(*active)
    active = sorted(active[::-1] if change > 0 else active, key=size, reverse=True)
    sizes = []
    for each in active:
        share = math.floor(size(each) * allowed / each["most"] + 0.5) - size(each)
        share = 0 if not left else min(share, left) if change > 0 else max(share, left)
        sizes.append(size(each) + share)
        left -= share
    sizes[0] = max(0, sizes[0] + left)
    for each, replicas in zip(active, sizes, strict=True):
        _resize(api, deployment, each, replicas)
    return None


def _newest(api, deployment, new, old):
    if new is None:
        metadata = api.metadata_under(deployment, f"rs{api.next_number()}")
        spec = {"replicas": 0, "template": copy.deepcopy(deployment["spec"]["template"])}
        body = {"kind": "ReplicaSet", "metadata": metadata, "spec": spec, "available": 0}
        api.create(body | {REVISION: 0, "desired": 0, "most": 0})
        new = api.objects["ReplicaSet", metadata["name"]]
    new[REVISION] = max(new[REVISION], max((each[REVISION] for each in old), default=0) + 1)
    new["copied"] = dict(deployment["metadata"]["annotations"])
    return new


def _roll(api, deployment, new, old):
    wanted, (most, fewest) = deployment["spec"]["replicas"], _budget(deployment)
    target = min(wanted, size(new) + max(0, most - size(new, *old)))
    if target != size(new):
        return _resize(api, deployment, new, target)
    budget = size(new, *old) - fewest - (size(new) - new["available"])
    if budget <= 0:
        return None
    for each in filter(size, old):  # The oldest first, and first what is not ready.
        if each["available"] > size(each):
            return None  # Its status lags, which the controller takes for an error.
        if cut := min(budget, size(each) - each["available"]):
            _resize(api, deployment, each, size(each) - cut)
            budget -= cut
    spare = sum(each["available"] for each in (new, *old)) - fewest
    for each in filter(size, old):
        if (cut := min(spare, size(each))) > 0:
            _resize(api, deployment, each, size(each) - cut)
            spare -= cut
    return None


def _report(api, deployment, new, old):
    before, sets = deployment.get("status", {}), [*old, *filter(None, [new])]
    ready = sum(each["available"] for each in sets)
    counts = {"readyReplicas": ready, "availableReplicas": ready}
    counts["replicas"] = sum(each.get("pods", 0) for each in sets)
    counts["updatedReplicas"] = new.get("pods", 0) if new else 0
    progress = pods.condition(deployment, "Progressing")
    moved = any(before.get(key) != n for key, n in counts.items())
    of = new and new["metadata"]["name"]
    if moved or not progress or progress["of"] != of:
        progress = {"type": "Progressing", "lastUpdateTime": api.now.isoformat(), "of": of}
    idle = api.now - datetime.fromisoformat(progress["lastUpdateTime"])
    done = set(counts.values()) == {deployment["spec"]["replicas"]}
    if not done and idle.total_seconds() > deployment["spec"]["progressDeadlineSeconds"]:
        progress = progress | {"reason": "ProgressDeadlineExceeded"}
    generation = deployment["metadata"]["generation"]
    api.set_status(
        deployment, counts | {"observedGeneration": generation, "conditions": [progress]}
    )


def sync_replica_sets(api):
    for replica_set in api.list("ReplicaSet"):
        own = [pod for pod in api.dependents(replica_set, "Pod") if is_active(pod)]
        own.sort(key=lambda pod: ("nodeName" in pod["spec"], pods.is_ready(pod)))
        for pod in own[: max(0, len(own) - size(replica_set))]:
            api.stop(pod)
        for _ in range(size(replica_set) - len(own)):
            make_pod(
                api, replica_set, labels={"pod-template-hash": replica_set["metadata"]["name"]}
            )
        own = [pod for pod in api.dependents(replica_set, "Pod") if is_active(pod)]
        counts = {"pods": len(own), "available": sum(map(pods.is_ready, own))}
        if not counts.items() <= replica_set.items():
            replica_set |= counts
            api.store(replica_set)


def sync_stateful_sets(api):
    for group in api.list("StatefulSet"):
        for index in range(size(group)):
            name = f"{group['metadata']['name']}-{index}"
            if ("Pod", name) not in api.objects:
                make_pod(api, group, name, {names.POD_INDEX_KEY: str(index)})


def sync_jobs(api):
    for job in api.list("Job"):
        if not api.dependents(job, "Pod"):
            label = {"batch.kubernetes.io/controller-uid": job["metadata"]["uid"]}
            make_pod(api, job, labels=label)


def collect_garbage(api):
    alive = {body["metadata"]["uid"] for body in api.objects.values()}
    for body in list(api.objects.values()):
        if any(each["uid"] not in alive for each in body["metadata"].get("ownerReferences", ())):
            (api.stop if body["kind"] == "Pod" else api.remove)(body)


CONTROLLERS = (sync_deployments, sync_replica_sets, sync_stateful_sets, sync_jobs, collect_garbage)
