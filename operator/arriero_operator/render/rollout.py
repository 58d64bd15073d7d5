"""Chooses how a Deployment replaces its pods.

Surging waits for ever when the old pod holds the only device, and replacing first means downtime.
So the choice is made when a rollout starts, and is changed only if that rollout gets stuck.
"""

from collections.abc import Callable
from dataclasses import dataclass

from arriero_operator import pods as pod_state
from arriero_operator.names import Json
from arriero_operator.placement.record import Pool
from arriero_operator.placement.sizing import Demand

SURGE: Json = {"maxSurge": 1, "maxUnavailable": 0}
REPLACE: Json = {"maxSurge": 0, "maxUnavailable": 1}
ALL_AT_ONCE: Json = {"maxSurge": 0, "maxUnavailable": "100%"}


@dataclass(frozen=True)
class Headroom:
    may_surge: bool
    """One more pod should get a node, with the old ones still there."""
    freeing_helps: bool
    """The old pods hold room that the new ones could use."""
    replicas: int
    """How many there is room for, once the old ones have gone."""


def choose_strategy(
    demand: Demand,
    pool: Pool,
    template: Json,
    live: Json | None,
    pods: list[Json],
    headroom: Callable[[], Headroom],
) -> Json:
    asked = {"Surge": SURGE, "Replace": REPLACE}.get(demand.spec.rollout.strategy)
    # A volume may have to move between nodes, and `kubectl rollout restart` may find no device.
    at_rest = asked or (SURGE if pool.kind == "cpu" and not demand.one_node else REPLACE)
    if live is None:
        return at_rest
    status, digest = live.get("status", {}), pod_state.digest(template)
    present = [pod for pod in pods if not pod_state.has_ended(pod)]
    staying = [pod for pod in present if not pod_state.is_leaving(pod)]
    ready = [pod for pod in staying if pod_state.is_ready(pod)]
    outdated = any(pod_state.digest(pod) != digest for pod in staying)
    if not outdated and status.get("updatedReplicas", 0) >= status.get("replicas", 0):
        return at_rest
    if outdated and not ready:
        return ALL_AT_ONCE  # There is nothing to keep serving.
    if asked == SURGE:
        return SURGE
    moving = any(pod_state.pool_id(pod) != pool.id for pod in ready)
    if demand.one_node and moving:
        return ALL_AT_ONCE  # The volume cannot follow until the last old pod has gone.

    room = headroom()
    # Replicas that have no room are always unavailable, and would use up a budget of one.
    roomless = max(0, demand.spec.replicas - room.replicas) if room.replicas else 0
    replace = REPLACE | {"maxUnavailable": 1 + roomless}
    if asked or demand.one_node:
        return replace
    if pod_state.digest(live["spec"]["template"]) == digest:  # The rollout is under way.
        before = live["spec"].get("strategy", {}).get("rollingUpdate")
        if before != SURGE:
            return ALL_AT_ONCE if before == ALL_AT_ONCE else replace
        pending = [pod for pod in present if pod_state.unschedulable_since(pod)]
        if len(pending) + len(ready) < len(present):
            return SURGE  # A pod is loading or leaving, so it moves.
        if not pending:
            refusal = pod_state.condition(live, "ReplicaFailure").get("message", "")
            return replace if "exceeded quota" in refusal and room.freeing_helps else SURGE
    return replace if room.freeing_helps and not room.may_surge else SURGE
