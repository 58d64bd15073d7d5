"""How far a service's new replicas are, from their pods' states and from what they say. Pure."""

from collections.abc import Mapping
from typing import NamedTuple

from arriero.planning.reports import LOAD_PHASES, Stage
from arriero_operator.api.health import Health
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json

_SCHEDULING, _STARTING = Stage("Scheduling"), Stage("Starting")
_ORDER = (_SCHEDULING.phase, _STARTING.phase, *LOAD_PHASES)
_VAGUE_REASONS = ("Progressing", "Scaling")  # Any other says more than a stage would.


class Target(NamedTuple):
    """One run of a pod's runtime, as what it said does not hold after a restart."""

    url: str
    pod_uid: str
    restarts: int


def starting_pods(health: Health, servers: list[Json]) -> list[Json]:
    """The pods of the newest template that have yet to start, if nothing else is wrong."""
    staying = [pod for pod in servers if not (pods.is_terminating(pod) or pods.has_ended(pod))]
    if health.reason not in _VAGUE_REASONS or not staying:
        return []
    newest = max(staying, key=lambda pod: pod["metadata"]["creationTimestamp"])
    current = (pod for pod in staying if pods.digest(pod) == pods.digest(newest))
    return [pod for pod in current if not (pods.is_ready(pod) or _has_started(pod))]


def target_of(pod: Json) -> Target | None:
    """Where to ask, while the pod's runtime is loading."""
    if not _is_running(pod) or _runtime(pod).get("started") or pods.is_follower(pod):
        return None
    return target_at(pod, "/health")


def target_at(pod: Json, path: str) -> Target | None:
    status, runtime = pod.get("status", {}), _runtime(pod)
    if not ((address := status.get("podIP")) and runtime):
        return None
    is_sidecar = runtime in status.get("initContainerStatuses", ())
    port = names.PORT_BEHIND_ROUTER if is_sidecar else names.HTTP_PORT
    host = f"[{address}]" if ":" in address else address
    return Target(f"http://{host}:{port}{path}", pod["metadata"]["uid"], runtime["restartCount"])


def slowest_stage(starting: list[Json], said: Mapping[Target, Stage]) -> Stage | None:
    """The service is Ready only when its last replica is."""

    def stage_of(pod: Json) -> Stage:
        if target := target_of(pod):
            return said.get(target, _STARTING)
        return _STARTING if pod["spec"].get("nodeName") else _SCHEDULING

    # A follower answers only once its group serves, so the leader speaks for those that run.
    stages = (stage_of(pod) for pod in starting if not (pods.is_follower(pod) and _is_running(pod)))
    return min(stages, key=lambda s: (_ORDER.index(s.phase), s.percent or 0), default=None)


def _runtime(pod: Json) -> Json:
    return next((each for each in pods.containers(pod) if each["name"] == names.CONTAINER), {})


def _is_running(pod: Json) -> bool:
    return "running" in _runtime(pod).get("state", {})


def _has_started(pod: Json) -> bool:
    containers = pod.get("status", {}).get("containerStatuses")
    return bool(containers) and all(each.get("started") for each in containers)
