"""Replicas that span hosts, each a StatefulSet: which to create and which to delete. Pure.

A group is never changed, as its hosts must all run the same spec. Another takes its place.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime

from arriero_operator.api.health import PAST_DEADLINE
from arriero_operator.objects import names
from arriero_operator.objects import pods as pod_state
from arriero_operator.objects.names import Json


@dataclass(frozen=True)
class Group:
    body: Json
    hosts: int
    pods: list[Json]
    bound: int
    """How many of its pods have a ready node."""

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def digest(self) -> object:
        return pod_state.digest(self.body["spec"]["template"])

    @property
    def holds_nodes(self) -> bool:
        return any(pod["spec"]["nodeName"] for pod in self.pods)

    @property
    def is_ready(self) -> bool:
        staying = (pod for pod in self.pods if not pod_state.is_terminating(pod))
        return self.bound >= self.hosts <= sum(map(pod_state.is_ready, staying))


def read_groups(
    stateful_sets: list[Json], pods: list[Json], ready_nodes: Collection[str]
) -> list[Group]:
    members = defaultdict(list)
    for pod in pods:
        members[pod_state.group_of(pod)].append(pod)
    groups = []
    for body in stateful_sets:
        own = members[body["metadata"]["name"]]
        bound = sum(pod["spec"]["nodeName"] in ready_nodes for pod in own)
        groups.append(Group(body, max(1, body["spec"]["replicas"]), own, bound))
    return groups


@dataclass
class GroupTimers:
    """The timers of one service's groups, by name. A restart of the operator resets them."""

    unscheduled_since: dict[str, datetime] = field(default_factory=dict)
    """Since when each group has lacked a node for some of its pods."""
    was_ready: set[str] = field(default_factory=set)
    """The groups that have been ready at some time."""
    starting_since: dict[str, datetime] = field(default_factory=dict)
    """Since when each group that has never been ready has been starting."""
    paused_until: datetime | None = None
    """A backoff after a group could not be scheduled, so other services can get its devices."""

    def late(self, groups: list[Group], now: datetime, limit: int) -> list[Group]:
        """Updates the timers. Returns the groups that have lacked a node for `limit` seconds."""
        self.was_ready = {g.name for g in groups if g.is_ready or g.name in self.was_ready}
        starting = (group.name for group in groups if group.name not in self.was_ready)
        self.starting_since = {name: self.starting_since.get(name, now) for name in starting}
        short = [group for group in groups if group.bound < group.hosts]
        since = self.unscheduled_since = {
            g.name: self.unscheduled_since.get(g.name, now) for g in short
        }
        return [group for group in short if (now - since[group.name]).total_seconds() >= limit]

    def seconds_starting(self, group: Group, now: datetime) -> float:
        return (now - self.starting_since.get(group.name, now)).total_seconds()

    def is_paused(self, now: datetime) -> bool:
        return self.paused_until is not None and now < self.paused_until


@dataclass(frozen=True)
class GroupCapacity:
    groups: int
    """How many more groups there is room for, beside those that are bound."""
    may_grow: bool
    """Whether an autoscaler may add nodes when it sees pending pods."""
    freeing_helps: bool
    """Whether stopping the old groups would make room for new ones."""
    draining: bool
    """Whether the pods of a deleted group still hold their nodes."""
    stuck: Collection[str]
    """Groups that have waited too long for their first node."""
    was_ready: Collection[str]


@dataclass(frozen=True)
class Changes:
    kept: list[Group]
    """The groups of the current spec that stay."""
    deleted: list[Group]
    new: int
    unplaced: int
    """Replicas that are wanted, and have no group of any spec."""
    replaced: Group | None
    """An old group that must stop before a new one can start."""


def choose_changes(
    groups: list[Group], digest: object, wanted: int, strategy: str, capacity: GroupCapacity
) -> Changes:
    best_first = sorted(groups, key=lambda group: (not group.is_ready, -group.bound, group.name))
    kept = [group for group in best_first if group.digest == digest][:wanted]
    serving = sum(group.is_ready for group in kept)
    # An old group that has served may only be restarting, and the new spec may never work.
    old = [g for g in best_first if g.digest != digest and g.name in capacity.was_ready]
    old = old[: wanted - serving]
    deleted = [group for group in groups if group not in kept and group not in old]

    room = max(0, capacity.groups - sum(group.bound < group.hosts for group in kept))
    possible = wanted if capacity.may_grow else room
    gap = max(0, wanted - len(kept) - len(old))
    new = min(gap, possible)
    replaced = None
    # One group rolls at a time, and only when all before it serve.
    stuck = sum(group.name in capacity.stuck for group in kept)
    if old and not (new or deleted or capacity.draining) and serving + stuck == len(kept):
        may_stop = strategy != "Surge" or not old[-1].is_ready
        must_stop_first = may_stop and capacity.freeing_helps and not capacity.groups
        if (
            must_stop_first
            if stuck
            else strategy == "Replace" or (must_stop_first and not capacity.may_grow)
        ):
            replaced = old[-1]
        elif not stuck:
            new = min(1, possible)
    return Changes(kept, deleted, new, max(0, gap - new), replaced)


def as_deployment(
    groups: list[Group], template: Json, wanted: int, autoscaled: bool, expired: bool = False
) -> Json:
    """The groups in the shape of a Deployment, with each counted as one pod."""
    ready, digest = sum(group.is_ready for group in groups), pod_state.digest(template)
    counts = {"replicas": len(groups), "readyReplicas": ready, "availableReplicas": ready}
    counts["updatedReplicas"] = sum(group.digest == digest for group in groups)
    conditions = [{"type": "Progressing", "reason": PAST_DEADLINE}] if expired else []
    return {
        "metadata": {
            "generation": 0,
            "annotations": {names.AUTOSCALING_KEY: ""} if autoscaled else {},
        },
        "spec": {"replicas": wanted, "template": template},
        "status": {**counts, "conditions": conditions},
    }
