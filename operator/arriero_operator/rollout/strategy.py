"""Chooses how a Deployment replaces its pods.

Surging waits for ever when the old pod holds the only device, and replacing first means downtime.
So the choice is made when a rollout starts, and is changed only if that rollout gets stuck.

The Deployment controller stops unready old pods before ready ones, and no ready one while at most
`replicas - maxUnavailable` are ready. Each strategy here sets that floor.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from arriero_operator.api.records import Pool
from arriero_operator.objects import pods as pod_state
from arriero_operator.objects.names import Json
from arriero_operator.objects.quantities import amount
from arriero_operator.placement.sizing import PlacementRequest

SURGE: Json = {"maxSurge": 1, "maxUnavailable": 0}
REPLACE: Json = {"maxSurge": 0, "maxUnavailable": 1}
ALL_AT_ONCE: Json = {"maxSurge": 0, "maxUnavailable": "100%"}

# kube-scheduler's messages for a node that could take the pod once another has stopped.
_LACKS_CAPACITY = re.compile(
    "Insufficient|Too many pods|free ports|anti-affinity|topology spread|ReadWriteOncePod"
    "|max volume count|no available disk|cannot allocate all claims"
)


@dataclass(frozen=True)
class Headroom:
    may_surge: bool
    """Whether one more pod should get a node while the serving pods stay."""
    freeing_helps: bool
    """Whether the serving pods hold capacity that the new ones could use."""
    replicas: int
    """How many replicas there is room for once the old pods have gone."""
    settling: bool = False
    """Whether a pod of ours has just left, so that a quota's refusal may be out of date."""


def stops_first(strategy: Json) -> bool:
    return not strategy.get("maxSurge", 1)


def strategy_of(deployment: Json) -> Json:
    return dict(deployment["spec"].get("strategy", {}).get("rollingUpdate", {}))


def choose_strategy(
    request: PlacementRequest,
    pool: Pool,
    template: Json,
    live: Json | None,
    pods: list[Json],
    headroom: Callable[[], Headroom],
    is_rollback: bool = False,
) -> Json:
    """The rollingUpdate to apply. `is_rollback` is set for the last spec that served."""
    asked, replicas = request.spec.rollout.strategy, request.spec.replicas
    # Between rollouts keep maxUnavailable=0, so `kubectl rollout undo` cannot stop a ready pod.
    at_rest = REPLACE if asked == "Replace" and not is_rollback else SURGE
    if live is None:
        return at_rest
    status, digest = live.get("status", {}), pod_state.digest(template)
    present = [pod for pod in pods if not pod_state.has_ended(pod)]
    staying = [pod for pod in present if not pod_state.is_terminating(pod)]
    ready = [pod for pod in staying if pod_state.is_ready(pod)]
    outdated = [pod for pod in staying if pod_state.digest(pod) != digest]
    if not outdated and status.get("updatedReplicas", 0) >= status.get("replicas", 0):
        return at_rest

    under_way, before = pod_state.digest(live["spec"]["template"]) == digest, strategy_of(live)
    surging = under_way and not stops_first(before)
    pending = [p for p in staying if p not in outdated and pod_state.unschedulable_since(p)]
    failure = pod_state.condition(live, "ReplicaFailure")
    stuck = bool(pending) or "exceeded quota" in failure.get("message", "")
    if outdated and not ready and (stuck or not surging):
        return ALL_AT_ONCE  # There is nothing to keep serving.

    # On a scale-down, pods beyond maxSurge are removed from all revisions alike, ready or not.
    surge = SURGE | {"maxSurge": max(1, len(staying) - replicas)}
    # With the floor at the pods that are ready, the controller stops only those that are not.
    clear = surge | {"maxUnavailable": max(0, replicas - len(ready))}
    idle = [pod for pod in outdated if pod not in ready]
    if len(idle) == len(outdated) and (idle or not under_way):
        # An old pod that restarts while the first new one loads may be the only one that works.
        return clear if idle and ready else surge
    if asked == "Surge":
        return clear if stuck and idle else surge
    moving = any(pod_state.pool_id(pod) != pool.id for pod in ready)
    if request.one_node and moving:
        return ALL_AT_ONCE  # The volume cannot follow until the last old pod has gone.

    room = headroom()
    # Replicas that have no room are always unavailable, and would use up a budget of one.
    unplaced = max(0, replicas - room.replicas) if room.replicas else 0
    replace = REPLACE | {"maxUnavailable": 1 + unplaced}
    if asked == "Replace" or request.one_node:
        return replace
    if len(ready) > replicas or replicas < live["spec"].get("replicas", replicas):
        return surge  # The pods that are no longer wanted make room.
    if under_way and not surging:
        return ALL_AT_ONCE if before == ALL_AT_ONCE else replace
    if surging:
        if stuck and idle:
            return clear
        if not stuck or len(pending) + len(ready) < len(present):
            return surge  # A pod is loading or terminating, so the rollout is progressing.
        if not pending:
            helps = room.freeing_helps and _fits_an_empty_quota(failure["message"])
            return replace if helps and not room.settling else surge
        if not any(map(lacks_capacity, pending)):
            return surge
    return replace if room.freeing_helps and not room.may_surge else surge


def _fits_an_empty_quota(refusal: str) -> bool:
    """Whether the pod would fit the quota if nothing else used it.

    `refusal` reads "requested: pods=1,requests.cpu=4, used: ..., limited: pods=1,requests.cpu=2".
    """
    found = (re.search(rf"{part}: (\S+)", refusal) for part in ("requested", "limited"))
    asked, most = (dict(re.findall(r"([^,=]+)=([^,]+)", each[1] if each else "")) for each in found)
    return all(
        amount("cpu", asked[name]) <= amount("cpu", most[name]) for name in asked.keys() & most
    )


def lacks_capacity(pod: Json) -> bool:
    why = pod_state.condition(pod, "PodScheduled").get("message")
    return not why or bool(_LACKS_CAPACITY.search(why))
