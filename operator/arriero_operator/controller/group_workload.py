"""Creates and deletes a service's groups, as the Deployment controller does with pods."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from arriero_operator.api.accelerators import GKE_SLICE
from arriero_operator.api.health import Health, Phase
from arriero_operator.api.records import Pool
from arriero_operator.controller.placer import Placer
from arriero_operator.controller.state import ClusterState
from arriero_operator.kube.children import Children
from arriero_operator.objects import names
from arriero_operator.objects import pods as pod_state
from arriero_operator.objects.names import Json, Key
from arriero_operator.placement.search import is_provisionable
from arriero_operator.render.group import render_group
from arriero_operator.rollout.groups import (
    Group,
    GroupCapacity,
    GroupTimers,
    as_deployment,
    choose_changes,
    read_groups,
)

logger = logging.getLogger(__name__)

_RECHECK_SECONDS = 5


@dataclass(frozen=True)
class GroupsResult:
    blocker: Health | None
    """Why pods are missing, which no pod's status can say."""
    recheck_seconds: float | None
    deployment: Json
    """The groups in the shape of a Deployment, for `diagnose`."""


def known_groups(children: Children, state: ClusterState, key: Key) -> list[Group]:
    if not (bodies := children.all("StatefulSet")):
        return []
    running = [pod for pod in state.cache.pods_of(key) if not pod_state.has_ended(pod)]
    return read_groups(bodies, running, state.capacity.ready_nodes(running))


def converge_groups(
    children: Children,
    placer: Placer,
    owner: Json,
    pool: Pool,
    template: Json,
    supporting: Sequence[Json] = (),
    last_good_digest: object = None,
    may_stop: Callable[[], bool] = lambda: True,
) -> GroupsResult:
    """`served` is the digest of the last template that served, which survives a restart."""
    state, config, now = placer.state, placer.config, placer.now
    spec, groups = placer.request.spec, known_groups(children, state, placer.key)
    provisionable = is_provisionable(placer.request, pool)
    timers = state.capacity.group_timers.setdefault(placer.key, GroupTimers())
    free, digest = placer.capacities(pool)[0], pod_state.digest(template)
    old_pods = [pod for pod in placer.servers if pod_state.digest(pod) != digest]
    limit = (
        config.provision_seconds
        if provisionable and not free.replicas
        else config.unschedulable_seconds
    )
    # A little longer than placement's own timeout, so that placement sees the stuck pods first.
    late = timers.late(groups, now, limit + _RECHECK_SECONDS)
    overdue = [group for group in late if group.holds_nodes]
    if any(group.name not in timers.was_ready for group in overdue):
        timers.paused_until = now + timedelta(seconds=config.unschedulable_seconds)
    for group in overdue:
        logger.info(
            "Only %d of the pods of %s/%s have a node.", group.bound, owner["namespace"], group.name
        )

    existing = {group.name for group in groups}
    gone = [pod for pod in placer.servers if pod_state.group_of(pod) not in existing]
    paused = timers.is_paused(now)
    capacity = GroupCapacity(
        groups=0 if paused else free.replicas,
        may_grow=provisionable and not paused,
        freeing_helps=placer.replicas_that_fit(pool, old_pods) > free.replicas and not paused,
        draining=paused or bool(state.capacity.ready_nodes(gone)),
        stuck={group.name for group in late},
        was_ready=timers.was_ready
        | {group.name for group in groups if group.digest == last_good_digest},
    )
    others = [group for group in groups if group not in overdue]
    changes = choose_changes(others, digest, spec.replicas, spec.rollout.strategy, capacity)

    deleted = list(changes.deleted)
    if changes.replaced and may_stop():
        deleted.append(changes.replaced)
    children.apply(list(supporting))  # Not before `may_stop`, which may raise.
    for group in (*overdue, *deleted):
        children.remove("StatefulSet", group.name)
    wanted = {group.name: _slices_of(group) for group in changes.kept}
    # A name is used again only when its last pod has gone, so no host meets one of another group.
    taken = existing | set(map(pod_state.group_of, gone))
    for name in itertools.islice(names.unused_group_names(owner["name"], taken), changes.new):
        wanted[name] = _slices_among(placer, pool, list(free.pods_per_node))
    children.apply([render_group(owner, n, template, pool, each) for n, each in wanted.items()])

    blocker = None
    if changes.unplaced and not (capacity.draining and not paused):
        why = "one was only partly scheduled, and has given its devices back"
        message = f"No group of {pool.hosts} hosts can start now: "
        message += f"{why if paused else _shortage(free.reason, free.replicas)}."
        blocker = Health(Phase.DEGRADED, "Unschedulable", message)
    elif short := next((g for g in changes.kept if not g.pods), None):
        message = f"A group has no pods; `kubectl describe statefulset {short.name}` says why."
        blocker = Health(Phase.PROGRESSING, "Progressing", message)
        if short in late:
            blocker = Health(Phase.STALLED, "PodsRefused", message)
    timer_running = len(timers.unscheduled_since) > len(late) or timers.is_paused(now) or deleted
    slowest = max((timers.seconds_starting(group, now) for group in changes.kept), default=0)
    expired = slowest >= config.progress_deadline_seconds
    groups = known_groups(children, state, placer.key)
    deployment = as_deployment(groups, template, spec.replicas, bool(spec.autoscaling), expired)
    recheck: float | None = _RECHECK_SECONDS if timer_running else None
    if timers.starting_since and not (timer_running or expired):  # A hung pod causes no event.
        recheck = config.progress_deadline_seconds - slowest
    return GroupsResult(blocker, recheck, deployment)


def _shortage(reason: str, replicas: int) -> str:
    return "there is no room for more" if replicas else reason


def _slices_of(group: Group) -> list[str]:
    return list(
        filter(None, group.body["metadata"]["annotations"].get(names.SLICES_KEY, "").split(","))
    )


def _slices_among(placer: Placer, pool: Pool, nodes: list[str]) -> list[str]:
    found = (placer.state.capacity.reservations.nodes.get(name) for name in nodes if pool.is_slice)
    return sorted({node.labels.get(GKE_SLICE, "") for node in found if node} - {""})
