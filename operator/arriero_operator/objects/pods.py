"""Questions about one pod's state."""

from collections.abc import Mapping
from datetime import datetime

from arriero_operator.objects import names
from arriero_operator.objects.names import Json


def condition(resource: Json, kind: str) -> Json:
    """The condition of this type on a pod or any other object, or {}."""
    conditions: list[Json] = resource.get("status", {}).get("conditions", [])
    return next((item for item in conditions if item["type"] == kind), {})


def digest(pod: Json) -> object:
    """The template's hash, from the annotations of a pod, a pod template or a Job."""
    return pod["metadata"].get("annotations", {}).get(names.DIGEST_KEY)


def pool_id(pod: Json) -> object:
    return pod["metadata"].get("annotations", {}).get(names.POOL_KEY)


def is_server(pod: Json) -> bool:
    return bool(pod["metadata"].get("labels", {}).get(names.COMPONENT_KEY) == "server")


def is_check(pod: Json) -> bool:
    return bool(pod["metadata"].get("labels", {}).get(names.COMPONENT_KEY) == "check")


def group_of(pod: Json) -> str | None:
    name: str | None = pod["metadata"].get("labels", {}).get(names.GROUP_KEY)
    return name


def is_follower(pod: Json) -> bool:
    """Whether it is in a group, and not the one that takes the requests."""
    return bool(pod["metadata"].get("labels", {}).get(names.POD_INDEX_KEY, "0") != "0")


def annotating(pod: Json, changes: Mapping[str, str | None]) -> Json:
    """A merge patch for this very pod. None removes an annotation."""
    identity = {field: pod["metadata"][field] for field in ("name", "namespace", "uid")}
    return {"kind": "Pod", "metadata": identity | {"annotations": dict(changes)}}


def replica_set_of(pod: Json) -> str | None:
    references: list[Json] = pod["metadata"].get("ownerReferences", [])
    return next((each["name"] for each in references if each["kind"] == "ReplicaSet"), None)


def has_ended(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def is_terminating(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def is_ready(pod: Json) -> bool:
    return condition(pod, "Ready").get("status") == "True"


def is_serving(pod: Json) -> bool:
    return is_ready(pod) and not is_terminating(pod) and not has_ended(pod)


def unschedulable_since(pod: Json) -> datetime | None:
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("reason") != "Unschedulable":
        return None
    since = scheduled.get("lastTransitionTime") or pod["metadata"]["creationTimestamp"]
    return datetime.fromisoformat(since)


def containers(pod: Json) -> list[Json]:
    """The containers' statuses, in the order in which they start."""
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def last_termination(container: Json) -> Json | None:
    """How a container last ended, even if it is running again by now."""
    states = (container.get(key, {}).get("terminated") for key in ("state", "lastState"))
    return next(filter(None, states), None)
