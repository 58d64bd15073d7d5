"""Makes and deletes a service's groups, as the Deployment controller does its pods."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from arriero_operator import names
from arriero_operator import pods as pod_state
from arriero_operator.cluster.children import Children
from arriero_operator.cluster.state import ClusterState
from arriero_operator.diagnosis import Phase, Verdict
from arriero_operator.groups import Clocks, Group, Space, as_deployment, choose_changes, read_groups
from arriero_operator.names import Json, Key
from arriero_operator.placement.accelerators import GKE_SLICE
from arriero_operator.placement.record import Pool
from arriero_operator.placement.search import is_declared
from arriero_operator.render.group import render_group
from arriero_operator.scheduling import Scheduling

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 5


@dataclass(frozen=True)
class Outcome:
    hindrance: Verdict | None
    """What no pod can tell, as it is why there are none."""
    recheck_seconds: float | None
    deployment: Json
    """The groups, as `diagnose` reads them."""


def known_groups(children: Children, state: ClusterState, key: Key) -> list[Group]:
    if not (bodies := children.all("StatefulSet")):
        return []
    running = [pod for pod in state.pods_of(key) if not pod_state.has_ended(pod)]
    return read_groups(bodies, running, state.ready_nodes(running))


def converge_groups(
    children: Children,
    scheduling: Scheduling,
    owner: Json,
    pool: Pool,
    template: Json,
    companions: Sequence[Json] = (),
    served: object = None,
    may_stop: Callable[[], bool] = lambda: True,
) -> Outcome:
    """`served` is the digest of the last template that served, which outlasts our clocks."""
    state, config, now = scheduling.state, scheduling.config, scheduling.now
    spec, groups = scheduling.demand.spec, known_groups(children, state, scheduling.key)
    declared = is_declared(scheduling.demand, pool)
    clocks = state.group_clocks.setdefault(scheduling.key, Clocks())
    beside, digest = scheduling.surveys(pool)[0], pod_state.digest(template)
    old_pods = [pod for pod in scheduling.servers if pod_state.digest(pod) != digest]
    limit = (
        config.provision_seconds
        if declared and not beside.replicas
        else config.unschedulable_seconds
    )
    # Just after the placement's own limit, so that it sees the pods that are stuck.
    late = clocks.late(groups, now, limit + _LOOK_SECONDS)
    overdue = [group for group in late if group.holds_nodes]
    if any(group.name not in clocks.proven for group in overdue):
        clocks.paused_until = now + timedelta(seconds=config.unschedulable_seconds)
    for group in overdue:
        logger.info(
            "Only %d of the pods of %s/%s have a node.", group.bound, owner["namespace"], group.name
        )

    existing = {group.name for group in groups}
    gone = [pod for pod in scheduling.servers if pod_state.group_of(pod) not in existing]
    held_back = clocks.is_paused(now)
    space = Space(
        groups=0 if held_back else beside.replicas,
        may_grow=declared and not held_back,
        freeing_helps=scheduling.room_in(pool, old_pods) > beside.replicas and not held_back,
        draining=held_back or bool(state.ready_nodes(gone)),
        stuck={group.name for group in late},
        proven=clocks.proven | {group.name for group in groups if group.digest == served},
    )
    others = [group for group in groups if group not in overdue]
    changes = choose_changes(others, digest, spec.replicas, spec.rollout.strategy, space)

    deleted = list(changes.deleted)
    if changes.replaced and may_stop():
        deleted.append(changes.replaced)
    children.apply(list(companions))  # Not before `may_stop`, which may raise.
    for group in (*overdue, *deleted):
        children.remove("StatefulSet", group.name)
    wanted = {group.name: _slices_of(group) for group in changes.kept}
    # A name is used again only when its last pod has gone, so no host meets one of another group.
    taken = existing | set(map(pod_state.group_of, gone))
    for name in itertools.islice(names.unused_group_names(owner["name"], taken), changes.new):
        wanted[name] = _slices_among(scheduling, pool, list(beside.places))
    children.apply([render_group(owner, n, template, pool, each) for n, each in wanted.items()])

    hindrance = None
    if changes.roomless and not (space.draining and not held_back):
        why = "one was only partly scheduled, and has given its devices back"
        message = f"No group of {pool.hosts} hosts can start now: "
        message += f"{why if held_back else _lack(beside.reason, beside.replicas)}."
        hindrance = Verdict(Phase.TROUBLED, "Unschedulable", message)
    elif short := next((g for g in changes.kept if not g.pods), None):
        message = f"A group has no pods; `kubectl describe statefulset {short.name}` says why."
        hindrance = Verdict(Phase.PROGRESSING, "Progressing", message)
        if short in late:
            hindrance = Verdict(Phase.STALLED, "PodsRefused", message)
    ticking = len(clocks.short_since) > len(late) or clocks.is_paused(now) or deleted
    slowest = max((clocks.seconds_starting(group, now) for group in changes.kept), default=0)
    expired = slowest >= config.progress_deadline_seconds
    groups = known_groups(children, state, scheduling.key)
    deployment = as_deployment(groups, template, spec.replicas, bool(spec.autoscaling), expired)
    recheck: float | None = _LOOK_SECONDS if ticking else None
    if clocks.starting_since and not (ticking or expired):  # A pod that hangs brings no news.
        recheck = config.progress_deadline_seconds - slowest
    return Outcome(hindrance, recheck, deployment)


def _lack(reason: str, replicas: int) -> str:
    return "there is no room for more" if replicas else reason


def _slices_of(group: Group) -> list[str]:
    return list(
        filter(None, group.body["metadata"]["annotations"].get(names.SLICES_KEY, "").split(","))
    )


def _slices_among(scheduling: Scheduling, pool: Pool, nodes: list[str]) -> list[str]:
    found = (scheduling.state.ledger.nodes.get(name) for name in nodes if pool.is_slice)
    return sorted({node.labels.get(GKE_SLICE, "") for node in found if node} - {""})
