"""Decides whether a service stays where it is.

It moves for four reasons only: the user asks; the spec outgrows the pool; its pods cannot get a
node in time; or the pool's nodes are gone. One pod that has a node is enough to rule out the last
two.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from arriero_operator.config import Config
from arriero_operator.placement.candidates import allows, candidates, misfit
from arriero_operator.placement.nodes import Node
from arriero_operator.placement.record import GivenUp, Placement, Pool
from arriero_operator.placement.search import explain, is_declared, options_of, search
from arriero_operator.placement.sizing import Demand
from arriero_operator.placement.survey import Room, survey

_FORGIVEN_AFTER = timedelta(hours=1)  # A cloud that was out of stock may not be now.
_LOOK_SECONDS = 15


@dataclass(frozen=True)
class Situation:
    nodes: Collection[Node]
    rooms: Callable[[], Sequence[Room]]
    """With the service's own pods counted as gone. A healthy service never needs it."""
    now: datetime
    serving: bool
    """Whether any pod is ready, of this spec or an earlier one."""
    homeless_since: datetime | None
    """From when no pod has had a ready node of the current pool."""
    stuck_since: datetime | None
    """From when all its pods that need a node have been unschedulable, or refused."""


@dataclass(frozen=True)
class Decision:
    placement: Placement
    deploy: bool = True
    """False when the spec has no place, so that whatever runs is best left as it is."""
    problem: str | None = None
    fits: bool = True
    """Whether there is hardware that could hold it, if not now."""
    is_new: bool = False
    """The pool was chosen just now, so its pods' time starts again."""
    recheck_seconds: float | None = None


def decide(
    demand: Demand, current: Placement | None, situation: Situation, config: Config
) -> Decision:
    if current is None or current.pool is None or current.replace != demand.replace:
        return _afresh(demand, current, situation)
    pool = current.pool
    if current.basis != demand.basis:
        if not (kept := _still_suits(demand, current, pool, situation.rooms())):
            return _afresh(demand, current, situation)
        return Decision(_settled(demand, kept, current), is_new=True)
    if situation.homeless_since is None or not demand.spec.replicas:
        return Decision(_described(demand, current.model_copy(update={"waiting": False})))

    declared, constraints = is_declared(demand, pool), demand.constraints(pool)
    gone = not declared and not any(map(constraints.selects, situation.nodes))
    left = None
    if situation.stuck_since:
        limit = config.provision_seconds if declared else config.unschedulable_seconds
        since = max(situation.stuck_since, situation.homeless_since)
        left = limit - (situation.now - since).total_seconds()
    overdue = left is not None and left <= 0
    if not (current.waiting or gone or overdue):
        return Decision(_described(demand, current), recheck_seconds=left)

    decision = _move_if_better(demand, current, pool, situation, gone)
    # Nobody asked for a CPU, and the cluster's only accelerator may be about to be replaced.
    left = config.provision_seconds - (situation.now - situation.homeless_since).total_seconds()
    to_cpu = decision.placement.hardware == "cpu" and pool.kind != "cpu"
    if to_cpu and not demand.spec.hardware and left > 0:
        return Decision(_described(demand, current), recheck_seconds=min(left, _LOOK_SECONDS))
    return decision


def _move_if_better(
    demand: Demand, current: Placement, pool: Pool, situation: Situation, gone: bool
) -> Decision:
    rooms, now = situation.rooms(), situation.now
    given_up = [entry for entry in current.given_up if now - entry.time < _FORGIVEN_AFTER]
    if not (current.waiting or gone):
        failure = GivenUp(pool=pool.id, nodes=survey(demand, pool, rooms).fingerprint, time=now)
        given_up = [*(entry for entry in given_up if entry.pool != pool.id), failure]
    outcome = search(demand, rooms, {(entry.pool, entry.nodes) for entry in given_up})
    moved = current.model_copy(update={"passed_over": outcome.passed_over, "given_up": given_up})
    if outcome.pool and not outcome.waiting:
        return Decision(_settled(demand, outcome.pool, moved), is_new=True)
    # Pending pods stay, so that an autoscaler sees them and the scheduler takes the first room.
    if gone and outcome.pool:
        moved = _settled(demand, outcome.pool, moved)
    waiting = _described(demand, moved.model_copy(update={"waiting": True}))
    return Decision(waiting, problem=explain(demand, outcome), fits=outcome.pool is not None)


def _afresh(demand: Demand, current: Placement | None, situation: Situation) -> Decision:
    outcome = search(demand, situation.rooms())
    waiting = outcome.waiting and demand.spec.replicas > 0
    if outcome.pool is None or (waiting and situation.serving):
        left = (current or Placement()).model_copy(update={"passed_over": outcome.passed_over})
        return Decision(left, False, explain(demand, outcome), fits=outcome.pool is not None)
    placement = _settled(demand, outcome.pool, Placement(passed_over=outcome.passed_over))
    problem = explain(demand, outcome) if waiting else None
    return Decision(placement.model_copy(update={"waiting": waiting}), problem=problem, is_new=True)


def _still_suits(
    demand: Demand, current: Placement, pool: Pool, rooms: Sequence[Room]
) -> Pool | None:
    option = next((option for option in options_of(demand) if allows(option, pool)), None)
    if option is None or misfit(demand, pool):
        return None
    resize = False
    if pool.kind == "cpu" and not option.count:
        # Pods that need other memory restart anyway, so their cores are chosen again too.
        memory = demand.size(pool).resources["requests"]["memory"]
        if resize := memory != current.requests.get("memory"):
            [pool] = candidates(demand, option, ()).pools
    seen = survey(demand, pool, rooms, resize)
    return seen.pool if seen.replicas or (option.is_declared and not seen.capable) else None


def _settled(demand: Demand, pool: Pool, before: Placement) -> Placement:
    changes = {"pool": pool, "waiting": False, "basis": demand.basis, "replace": demand.replace}
    return _described(demand, before.model_copy(update=changes))


def _described(demand: Demand, placement: Placement) -> Placement:
    assert placement.pool
    size = demand.size(placement.pool)
    summary = {
        "hardware": str(placement.pool),
        "backend": size.backend,
        "weight_type": size.weight_type,
        "context_tokens": size.context_tokens,
        "kv_cache_tokens": size.kv_tokens,
        "needed_bytes": size.needed_bytes,
        "requests": size.resources["requests"],
    }
    return placement.model_copy(update=summary)
