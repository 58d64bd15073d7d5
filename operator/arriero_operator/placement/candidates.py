"""The pools that one hardware option allows and that the model fits, smallest first.

Those of one host come before those of several.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from arriero.planning import memory
from arriero_operator.hardware import HardwareOption
from arriero_operator.placement import accelerators as known
from arriero_operator.placement.nodes import Devices, Node
from arriero_operator.placement.record import PassedOver, Pool
from arriero_operator.placement.sizing import Demand
from arriero_operator.quantities import GIB, MIB

_MAX_CORES = 16  # Decoding is bound by memory bandwidth, which more cores do not add.
_MAX_GPUS = 16  # On a host.
_MAX_GPU_HOSTS = 16


@dataclass
class Candidates:
    pools: list[Pool] = field(default_factory=list)
    misfits: list[PassedOver] = field(default_factory=list)


def candidates(demand: Demand, option: HardwareOption, nodes: Sequence[Node]) -> Candidates:
    found = Candidates()
    if obstacle := demand.obstacle(option.kind, option.hosts or 1):
        return Candidates([], [PassedOver(option=str(option), reason=obstacle)])
    if option.kind == "cpu":
        pool = Pool(
            kind="cpu",
            hosts=option.hosts or 1,
            node_selector=option.node_selector,
            millicores=_cpu(demand, option),
        )
        if problem := misfit(demand, pool):
            return Candidates([], [PassedOver(option=str(option), reason=problem)])
        return Candidates([pool])

    declared, is_there = None, False
    if option.is_declared:
        declared, problem = _smallest_fit(demand, option, _imagined(option, nodes))
        if problem:
            return Candidates([], [PassedOver(option=str(option), reason=problem)])
        # Its selectors are those that an autoscaler knows, so they stand for the nodes they match.
        declared = declared.model_copy(update={"match_type": option.kind == "gpu"})
        selects = demand.constraints(declared).selects
        others = [node for node in nodes if not (_has_whole(node, declared) and selects(node))]
        is_there, nodes = len(others) < len(nodes), others
    offers = _offers(option, nodes)
    for devices, having in offers:
        pool, problem = _smallest_fit(demand, option, devices)
        if problem and (groups := _gpu_groups(option, devices, having)):
            found.misfits.append(PassedOver(option=str(pool), reason=problem))
            pool, problem = _first_fit(demand, groups)
        if problem:
            found.misfits.append(PassedOver(option=str(pool), reason=problem))
        else:
            found.pools.append(pool)
    whole = [pool for pool in found.pools if not pool.fraction]
    if declared and (is_there or not whole):
        found.pools.append(declared)
    elif not offers:
        found.misfits.append(PassedOver(option=str(option), reason="no node has it"))
    found.pools.sort(
        key=lambda p: (p.hosts > 1, p.count * (p.device_memory_bytes or 0), p.count, p.id)
    )
    if declared and whole and not is_there and all(pool.hosts > declared.hosts for pool in whole):
        found.pools.append(declared)  # While those groups are busy, an autoscaler may make it.
    return found


def _has_whole(node: Node, pool: Pool) -> bool:
    return any(
        not devices.fraction and (devices.kind != "tpu" or devices.count == pool.per_host)
        for devices in node.devices
    )


def allows(option: HardwareOption, pool: Pool) -> bool:
    count = pool.hosts * (pool.millicores or 0) / 1000 if pool.kind == "cpu" else pool.count
    return (
        (option.kind, option.node_selector) == (pool.kind, pool.node_selector)
        and option.short_name in (None, pool.type)
        and option.count in (None, count)
        and (option.hosts or (1 if pool.kind == "cpu" else pool.hosts)) == pool.hosts
        and option.topology in (None, pool.topology)
    )


def misfit(demand: Demand, pool: Pool) -> str | None:
    """Why the model does not fit the pool's devices, whatever their hosts are like."""
    if problem := demand.obstacle(pool.kind, pool.hosts):
        return problem
    if pool.kind != "cpu" and not pool.device_memory_bytes:
        return "no label tells its memory; install GPU feature discovery, or give its type"
    # JAX pads heads, llama.cpp splits by layer, and torch-xla uses one chip.
    splits_heads = demand.backend(pool.kind, pool.hosts) == "torch"
    if splits_heads and not memory.can_shard(demand.facts, pool.ways):
        return f"the model's {demand.facts.heads} heads cannot be split {pool.ways} ways"
    if not pool.device_memory_bytes:
        return _over_limit(demand, pool)
    needed = demand.size(pool).needed_bytes
    if needed > pool.device_memory_bytes:
        return (
            f"the model needs {pool.count * needed / GIB:.1f} GiB, and that has "
            f"{pool.count * pool.device_memory_bytes / GIB:.1f}"
        )
    return None


def _cpu(demand: Demand, option: HardwareOption) -> int:
    """A core for each gibibyte of weights, in millicores. The search lowers it to what is free."""
    hosts = option.hosts or 1
    weights = memory.stored_as(demand.facts, demand.weight_type("cpu", hosts)).weight_bytes / hosts
    usual = min(_MAX_CORES, max(2, math.ceil(weights / GIB)))
    return 1000 * (option.count // hosts if option.count else usual)


def _over_limit(demand: Demand, pool: Pool) -> str | None:
    size = demand.size(pool)
    if size.needed_bytes > size.limits.get("memory", size.needed_bytes):
        return f"the model needs {size.needed_bytes / GIB:.2f} GiB, over resources.limits.memory"
    return None


def _offers(option: HardwareOption, nodes: Iterable[Node]) -> list[tuple[Devices, int]]:
    """Each kind of device once: the most of them that one node has, and how many nodes do."""
    offers: defaultdict[object, list[Devices]] = defaultdict(list)
    for node in nodes:
        if not option.node_selector.items() <= node.labels.items():
            continue
        for devices in node.devices:
            if devices.kind != option.kind:
                continue
            if option.type and option.node_selector and not devices.type and not devices.memory:
                # No label names them, so take the user's word.
                devices = replace(devices, type=option.short_name, memory=_imagined(option).memory)
            whole_host = devices.count if devices.kind == "tpu" else None
            if (
                option.short_name in (None, devices.type)
                and option.topology in (None, devices.topology)
                and (whole_host is None or _is_its_slice(option, devices))
                and (not devices.fraction or {option.count, option.hosts} <= {None, 1})
            ):
                key = devices.resource, whole_host, *devices.labels.items()
                offers[key].append(devices)
    largest = [(max(alike, key=lambda d: d.count), alike) for alike in offers.values()]
    return [(most, sum(d.count == most.count for d in alike)) for most, alike in largest]


def _is_its_slice(option: HardwareOption, devices: Devices) -> bool:
    hosts = devices.hosts or 1
    return option.count in (None, hosts * devices.count) and option.hosts in (None, hosts)


def _imagined(option: HardwareOption, nodes: Sequence[Node] = ()) -> Devices:
    """What one host has, for an option with a type and a count."""
    name, count = option.short_name or "", option.count or 1
    if option.kind == "gpu":
        gpu = known.GPUS[name]
        largest = max([gpu.most_per_host, *(offer.count for offer, _ in _offers(option, nodes))])
        most = count if count <= largest else known.USUAL_HOST_GPUS
        return Devices("gpu", known.GPU_RESOURCE, most, name, gpu.mebibytes * MIB, {})
    tpu = known.TPUS[name]
    topology = option.topology or tpu.topologies.get(count) or tpu.slices.get(count)
    labels = {known.GKE_TPU: tpu.labels[0], known.GKE_TOPOLOGY: topology or ""}
    one_host = tpu.topologies.get(count) == topology and option.hosts in (None, 1)
    chips = count if one_host else known.SLICE_HOST_CHIPS
    return Devices(
        "tpu", known.TPU_RESOURCE, chips, name, tpu.mebibytes * MIB, labels, (), topology
    )


def _smallest_fit(
    demand: Demand, option: HardwareOption, devices: Devices
) -> tuple[Pool, str | None]:
    if devices.kind == "tpu":  # GKE gives a pod all of a host's chips, and a slice works as one.
        hosts = devices.hosts or 1
        pool = _pool(option, devices, hosts * devices.count, hosts)
        is_slice = devices.hosts and _is_its_slice(option, devices)
        return pool, misfit(demand, pool) if is_slice else "no TPU slice has that shape"
    if count := option.count:
        hosts = option.hosts or math.ceil(count / devices.count)
        return _first_fit(demand, [_pool(option, devices, count, 1 if count % hosts else hosts)])
    hosts, most = option.hosts or 1, 1 if devices.fraction else min(devices.count, _MAX_GPUS)
    return _first_fit(
        demand, [_pool(option, devices, n * hosts, hosts) for n in range(1, most + 1)]
    )


def _gpu_groups(option: HardwareOption, devices: Devices, nodes: int) -> list[Pool]:
    """Of whole nodes, where the option leaves the size to us."""
    if devices.kind != "gpu" or devices.fraction or option.count or option.hosts:
        return []
    sizes = range(2, min(nodes, _MAX_GPU_HOSTS) + 1) if devices.memory else ()
    return [_pool(option, devices, hosts * devices.count, hosts) for hosts in sizes]


def _first_fit(demand: Demand, pools: list[Pool]) -> tuple[Pool, str | None]:
    """Or else the last, and why even that will not do."""
    for pool in pools:
        if not (problem := misfit(demand, pool)):
            break
    return pool, problem


def _pool(option: HardwareOption, devices: Devices, count: int, hosts: int) -> Pool:
    return Pool(
        kind=devices.kind,
        type=devices.type,
        count=count,
        hosts=hosts,
        topology=devices.topology,
        fraction=devices.fraction,
        resource=devices.resource,
        device_memory_bytes=devices.memory,
        labels=devices.labels,
        absent_labels=list(devices.absent),
        node_selector=option.node_selector,
    )
