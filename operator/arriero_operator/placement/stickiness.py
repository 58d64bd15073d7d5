"""Decides whether a service stays on its pool, or is placed again.

It moves for four reasons only: the user asks; the pool cannot serve the spec, or the chart's
settings; its pods cannot get a node in time; or the pool's nodes are gone. One pod that has a node
is enough to rule out the last two.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from arriero_operator.api.records import GivenUp, Placement, Pool
from arriero_operator.config import Config
from arriero_operator.placement.candidates import allows, rejection_reason, usual_millicores
from arriero_operator.placement.capacity import NodeCapacity, pool_capacity
from arriero_operator.placement.explanation import explain
from arriero_operator.placement.nodes import Node
from arriero_operator.placement.renewal import with_platform_terms
from arriero_operator.placement.search import is_provisionable, options_of, search
from arriero_operator.placement.sizing import PlacementRequest

_RETRY_POOL_AFTER = timedelta(hours=1)  # A cloud that was out of stock may not be now.
_RECHECK_SECONDS = 15


@dataclass(frozen=True)
class PlacementState:
    """What is observed of the cluster, and of the service's own pods."""

    nodes: Collection[Node]
    node_capacities: Callable[[], Sequence[NodeCapacity]]
    """Counts the service's own pods as gone. It is lazy, as a healthy service never needs it."""
    now: datetime
    serving: bool
    """Whether any pod is ready, of this spec or an earlier one."""
    unscheduled_since: datetime | None
    """Since when no pod has had a ready node of the current pool."""
    stuck_since: datetime | None
    """Since when all its pods that need a node have been unschedulable, or refused."""


@dataclass(frozen=True)
class Decision:
    placement: Placement
    deploy: bool = True
    """False when the spec cannot be placed, so the running pods should be left alone."""
    problem: str | None = None
    fits: bool = True
    """Whether some hardware could hold the model, even if none is free now."""
    is_new: bool = False
    """Whether the pool was just chosen, which restarts the scheduling timeout."""
    recheck_seconds: float | None = None


def decide(
    request: PlacementRequest, current: Placement | None, state: PlacementState, config: Config
) -> Decision:
    if current is None or current.pool is None or current.replace != request.replace_digest:
        return _reschedule(request, current, state)
    pool = current.pool
    if request.plan_error(pool):  # Also after an upgrade, if an older release chose it.
        return _reschedule(request, current, state)
    if _is_for_other_settings(request, pool):
        return _reschedule(request, current, state)
    if request.departure_on(pool) and not request.size(pool).can_start:
        # With nowhere else to go it stays, and the pod's own error says what is missing.
        decision = _reschedule(request, current, state)
        if decision.deploy and not decision.problem:
            return decision
    if current.basis != request.basis:
        if not (kept := _kept_after_edit(request, current, pool, state.node_capacities())):
            return _reschedule(request, current, state)
        return Decision(_placed_on(request, kept, current), is_new=True)
    if state.unscheduled_since is None or not request.spec.replicas:
        return Decision(_with_sizes(request, current.model_copy(update={"waiting": False})))

    provisionable, constraints = is_provisionable(request, pool), request.constraints(pool)
    gone = not provisionable and not any(map(constraints.selects, state.nodes))
    left = None
    if state.stuck_since:
        limit = config.provision_seconds if provisionable else config.unschedulable_seconds
        since = max(state.stuck_since, state.unscheduled_since)
        left = limit - (state.now - since).total_seconds()
    overdue = left is not None and left <= 0
    if overdue and (renewed := with_platform_terms(request, pool, state.nodes)):
        return Decision(_placed_on(request, renewed, current), is_new=True)
    if not (current.waiting or gone or overdue):
        return Decision(_with_sizes(request, current), recheck_seconds=left)

    decision = _move_if_better(request, current, pool, state, gone, overdue)
    if decision.problem and not overdue:  # By then, hardware for one context will do.
        decision = replace(decision, recheck_seconds=left)
    # Delay a move to a CPU that the spec does not list: the accelerator's node may come back.
    left = config.provision_seconds - (state.now - state.unscheduled_since).total_seconds()
    target = decision.placement.pool
    to_cpu = target is not None and target.kind == "cpu" and pool.kind != "cpu"
    if to_cpu and not request.spec.hardware and left > 0:
        return Decision(_with_sizes(request, current), recheck_seconds=min(left, _RECHECK_SECONDS))
    return decision


def _is_for_other_settings(request: PlacementRequest, pool: Pool) -> bool:
    """A detected platform does not count, as it changes when nodes come and go."""
    pairs = (pool.architecture, request.architecture), (pool.platform, request.platform)
    return any(recorded and wanted and recorded != wanted for recorded, wanted in pairs)


def _move_if_better(
    request: PlacementRequest,
    current: Placement,
    pool: Pool,
    state: PlacementState,
    gone: bool,
    overdue: bool,
) -> Decision:
    node_capacities, now = state.node_capacities(), state.now
    given_up = [entry for entry in current.given_up if now - entry.time < _RETRY_POOL_AFTER]
    if not (current.waiting or gone):
        failure = GivenUp(
            pool=pool.id, nodes=pool_capacity(request, pool, node_capacities).fingerprint, time=now
        )
        given_up = [*(entry for entry in given_up if entry.pool != pool.id), failure]
    failures = {(entry.pool, entry.nodes) for entry in given_up}
    result = search(request, node_capacities, failures, overdue)
    moved = current.model_copy(update={"passed_over": result.passed_over, "given_up": given_up})
    if result.pool and not result.waiting:
        return Decision(_placed_on(request, result.pool, moved), is_new=True)
    # Pending pods stay, so that an autoscaler sees them and the scheduler takes the first room.
    if gone and result.pool:
        moved = _placed_on(request, result.pool, moved)
    waiting = _with_sizes(request, moved.model_copy(update={"waiting": True}))
    return Decision(waiting, problem=explain(request, result), fits=result.pool is not None)


def _reschedule(
    request: PlacementRequest, current: Placement | None, state: PlacementState
) -> Decision:
    # While pods serve, none is made to wait for a full pool, so that wait would never time out.
    result = search(request, state.node_capacities(), overdue=state.serving)
    waiting = result.waiting and request.spec.replicas > 0
    if result.pool is None or (waiting and state.serving):
        left = (current or Placement()).model_copy(update={"passed_over": result.passed_over})
        return Decision(left, False, explain(request, result), fits=result.pool is not None)
    placement = _placed_on(request, result.pool, Placement(passed_over=result.passed_over))
    problem = explain(request, result) if waiting else None
    return Decision(placement.model_copy(update={"waiting": waiting}), problem=problem, is_new=True)


def _kept_after_edit(
    request: PlacementRequest,
    current: Placement,
    pool: Pool,
    node_capacities: Sequence[NodeCapacity],
) -> Pool | None:
    """A pool that was taken for one context need not hold four, but gets them if it now can."""
    pools = [pool.model_copy(update={"contexts": None}), pool] if pool.contexts else [pool]
    kept = (_current_pool_if_it_fits(request, current, each, node_capacities) for each in pools)
    return next(filter(None, kept), None)


def _current_pool_if_it_fits(
    request: PlacementRequest,
    current: Placement,
    pool: Pool,
    node_capacities: Sequence[NodeCapacity],
) -> Pool | None:
    option = next((option for option in options_of(request) if allows(option, pool)), None)
    if option is None or rejection_reason(request, pool):
        return None
    resize = False
    if pool.kind == "cpu" and not option.count:
        # A new memory request restarts the pods anyway, so their cores are chosen again too.
        memory = request.size(pool).resources["requests"]["memory"]
        if resize := memory != current.requests.get("memory"):
            pool = pool.model_copy(update={"millicores": usual_millicores(request, option)})
    capacity = pool_capacity(request, pool, node_capacities, resize)
    has_room = capacity.replicas or (option.is_provisionable and capacity.awaits_node)
    return capacity.pool if has_room else None


def _placed_on(request: PlacementRequest, pool: Pool, before: Placement) -> Placement:
    changes = {
        "pool": pool,
        "waiting": False,
        "basis": request.basis,
        "kv_cache_tokens": None,
        "replace": request.replace_digest,
    }
    return _with_sizes(request, before.model_copy(update=changes))


def _with_sizes(request: PlacementRequest, placement: Placement) -> Placement:
    assert placement.pool
    size, expected = request.size(placement.pool), request.expected_plan(placement.pool)
    departure = request.departure_on(placement.pool)
    others = [each for each in request.departures if each != departure]
    # What an earlier release stored stays until it is placed again: its pods may still be running.
    stored = placement.kv_cache_tokens
    kv_tokens = stored if stored == size.default_step_kv_tokens else size.kv_tokens
    summary = {
        "hardware": str(placement.pool),
        "backend": expected.backend,
        "weight_type": expected.weight_type,
        "departure": departure,
        "other_departures": others or None,
        "context_tokens": size.context_tokens,
        "kv_cache_tokens": kv_tokens or None,
        "needed_bytes": size.needed_bytes,
        "requests": size.resources["requests"],
    }
    return placement.model_copy(update=summary)
