"""How much room a pool has for a model's replicas, and if none, why."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from arriero_operator import names
from arriero_operator.placement.accelerators import GKE_SLICE
from arriero_operator.placement.nodes import Node
from arriero_operator.placement.record import Pool
from arriero_operator.placement.sizing import Demand
from arriero_operator.quantities import DISK, Amounts, spoken

_LEAST_MILLICORES = 250


@dataclass(frozen=True)
class Room:
    node: Node
    free: Amounts


@dataclass(frozen=True)
class Survey:
    pool: Pool
    nodes: int
    """That have the pool's labels."""
    capable: int
    """Replicas that they could hold once they are empty and uncordoned."""
    replicas: int
    """That there is room for now."""
    fingerprint: str
    """Of the nodes that have room."""
    reason: str
    places: dict[str, int]
    """Pods that there is room for, by node. A slice's nodes are together, or are left out."""


def how_many(requests: Amounts, free: Amounts) -> int:
    return max(0, min(free.get(name, 0) // n for name, n in requests.items() if n))


def survey(demand: Demand, pool: Pool, rooms: Sequence[Room], resize: bool = False) -> Survey:
    """With `resize`, the pool that comes back has no more cores than its nodes can spare."""
    constraints = demand.constraints(pool)
    rooms = [room for room in rooms if constraints.selects(room.node)]
    if pool.resource:
        rooms = [room for room in rooms if room.node.expected.get(pool.resource)]
    else:  # That accelerator nodes keep CPU pods off is no news.
        rooms = [r for r in rooms if not (r.node.devices and constraints.foreign_taint(r.node))]
    causes: Counter[str] = Counter()
    usable = []
    for room in rooms:
        if taint := constraints.foreign_taint(room.node):
            causes[f"tainted {taint}"] += 1
        elif pool.is_slice and GKE_SLICE not in room.node.labels:
            causes[f"without the label {GKE_SLICE}"] += 1
        elif pool.is_slice and room.node.expected[pool.resource or ""] != pool.per_host:
            causes["a slice by itself"] += 1
        else:
            usable.append(room)
    counts_disk = not usable or any(DISK in room.node.allocatable for room in usable)
    if counts_disk != pool.counts_disk:
        pool = pool.model_copy(update={"counts_disk": counts_disk})
    if resize and usable:
        pool = _with_spare_cores(demand, pool, usable)

    requests = demand.pod_requests(demand.size(pool))
    if_empty, places = {}, {}
    for room in usable:
        node = room.node
        if short := _lacking(requests, node.expected):
            causes[f"too small for {spoken(short, requests[short])}"] += 1
            continue
        if_empty[node.name] = how_many(requests, node.expected)
        if not node.schedulable:
            causes["cordoned or not ready"] += 1
        elif pool.resource and not node.allocatable.get(pool.resource):
            causes[f"not yet offering {pool.resource}"] += 1
        elif short := _lacking(requests, room.free):
            causes[f"without {spoken(short, requests[short])} free"] += 1
        else:
            places[node.name] = how_many(requests, room.free)
    spare = len(places)
    if pool.is_slice:
        if_empty, places = (_in_whole_slices(pool, usable, each) for each in (if_empty, places))
    pods = max(places.values(), default=0) if demand.one_node else sum(places.values())
    capable, replicas = sum(if_empty.values()) // pool.hosts, pods // pool.hosts
    if spare and not replicas:
        causes[f"free, but no {'slice' if pool.is_slice else 'group'} of {pool.hosts} is"] = spare
    reason = ", ".join(
        f"{count} node{'s are' if count > 1 else ' is'} {cause}"
        for cause, count in sorted(causes.items())
    )
    if replicas:
        reason = f"it has room for only {replicas} of the replicas"
    fingerprint = names.digest(sorted(places))
    reason = reason or "no node matches"
    return Survey(pool, len(rooms), capable, replicas, fingerprint, reason, places)


def _in_whole_slices(pool: Pool, rooms: list[Room], places: dict[str, int]) -> dict[str, int]:
    slices = defaultdict(list)
    for room in rooms:
        if room.node.name in places:
            slices[room.node.labels[GKE_SLICE]].append(room.node.name)
    whole = (nodes[: pool.hosts] for nodes in slices.values() if len(nodes) >= pool.hosts)
    return {name: 1 for nodes in whole for name in nodes}


def _lacking(requests: Amounts, there: Amounts) -> str | None:
    short = [name for name, n in requests.items() if n > there.get(name, 0)]
    return max(short, key=lambda name: "/" in name) if short else None  # Devices say the most.


def _with_spare_cores(demand: Demand, pool: Pool, rooms: list[Room]) -> Pool:
    """At most half of what a node has free, which leaves room for a rollout."""
    others = demand.pod_requests(demand.size(pool))
    others.pop("cpu", None)
    free = [room.free for room in rooms if room.node.schedulable and how_many(others, room.free)]
    # With no room anywhere, it waits for a node like the ones that there are.
    spare = [each.get("cpu", 0) for each in free or (room.node.allocatable for room in rooms)]
    pods = max(1, demand.spec.replicas) * pool.hosts if free else 1
    cores = min(pool.millicores or 0, max(spare) // 2)
    while cores > _LEAST_MILLICORES and sum(cpu // cores for cpu in spare) < pods:
        cores //= 2
    cores -= cores % (1000 if cores >= 1000 else _LEAST_MILLICORES)
    return pool.model_copy(update={"millicores": max(cores, _LEAST_MILLICORES)})
