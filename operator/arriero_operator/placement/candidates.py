"""The pools that one hardware option allows and that the model fits, smallest first."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from arriero.model import memory
from arriero_operator.hardware import HardwareOption
from arriero_operator.placement import accelerators as known
from arriero_operator.placement.nodes import Devices, Node
from arriero_operator.placement.record import PassedOver, Pool
from arriero_operator.placement.sizing import Demand
from arriero_operator.quantities import GIB, MIB

_MAX_CORES = 16  # Decoding is bound by memory bandwidth, which more cores do not add.


@dataclass
class Candidates:
    pools: list[Pool] = field(default_factory=list)
    misfits: list[PassedOver] = field(default_factory=list)


def candidates(demand: Demand, option: HardwareOption, nodes: Sequence[Node]) -> Candidates:
    found = Candidates()
    if obstacle := demand.obstacle(option.kind):
        return Candidates([], [PassedOver(option=str(option), reason=obstacle)])
    if option.kind == "cpu":
        pool = Pool(kind="cpu", node_selector=option.node_selector, millicores=_cpu(demand, option))
        if problem := _over_limit(demand, pool):
            return Candidates([], [PassedOver(option=str(option), reason=problem)])
        return Candidates([pool])

    declared, is_there = None, False
    if option.is_declared:
        declared, problem = _smallest_fit(demand, option, _imagined(option))
        if problem:
            return Candidates([], [PassedOver(option=str(option), reason=problem)])
        # Its selectors are those that an autoscaler knows, so they stand for the nodes they match.
        declared = declared.model_copy(update={"match_type": option.kind == "gpu"})
        selects = demand.constraints(declared).selects
        others = [node for node in nodes if not (_has_whole(node) and selects(node))]
        is_there, nodes = len(others) < len(nodes), others
    offers = _offers(option, nodes)
    for devices in offers:
        pool, problem = _smallest_fit(demand, option, devices)
        if problem:
            found.misfits.append(PassedOver(option=str(pool), reason=problem))
        else:
            found.pools.append(pool)
    if declared and (is_there or all(pool.fraction for pool in found.pools)):
        found.pools.append(declared)
    elif not offers:
        found.misfits.append(PassedOver(option=str(option), reason="no node has it"))
    found.pools.sort(key=lambda p: (p.count * (p.device_memory_bytes or 0), p.count, p.id))
    return found


def _has_whole(node: Node) -> bool:
    return any(not devices.fraction for devices in node.devices)


def allows(option: HardwareOption, pool: Pool) -> bool:
    count = (pool.millicores or 0) / 1000 if pool.kind == "cpu" else pool.count
    return (
        (option.kind, option.node_selector) == (pool.kind, pool.node_selector)
        and option.short_name in (None, pool.type)
        and option.count in (None, count)
        and option.topology in (None, pool.topology)
    )


def misfit(demand: Demand, pool: Pool) -> str | None:
    """Why the model does not fit the pool's devices, whatever their hosts are like."""
    if problem := demand.obstacle(pool.kind):
        return problem
    if pool.kind == "cpu":
        return _over_limit(demand, pool)
    if not pool.device_memory_bytes:
        return "no label tells its memory; install GPU feature discovery, or give its type"
    # JAX pads heads, llama.cpp splits by layer, and torch-xla uses one chip.
    if demand.backend(pool.kind) == "torch" and not memory.can_shard(demand.facts, pool.count):
        return f"the model's {demand.facts.heads} heads cannot be split {pool.count} ways"
    needed = demand.size(pool).needed_bytes
    if needed > pool.device_memory_bytes:
        return (
            f"the model needs {pool.count * needed / GIB:.1f} GiB, and that has "
            f"{pool.count * pool.device_memory_bytes / GIB:.1f}"
        )
    return None


def _cpu(demand: Demand, option: HardwareOption) -> int:
    """A core for each gibibyte of weights, in millicores. The search lowers it to what is free."""
    weights = memory.stored_as(demand.facts, demand.weight_type("cpu")).weight_bytes
    return 1000 * (option.count or min(_MAX_CORES, max(2, math.ceil(weights / GIB))))


def _over_limit(demand: Demand, pool: Pool) -> str | None:
    size = demand.size(pool)
    if size.needed_bytes > size.limits.get("memory", size.needed_bytes):
        return f"the model needs {size.needed_bytes / GIB:.2f} GiB, over resources.limits.memory"
    return None


def _offers(option: HardwareOption, nodes: Iterable[Node]) -> list[Devices]:
    """Each kind of device once, with the most of them that one node has."""
    offers: dict[object, Devices] = {}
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
                and (whole_host is None or option.count in (None, whole_host))
                and (not devices.fraction or option.count in (None, 1))
            ):
                key = devices.resource, whole_host, *devices.labels.items()
                offers[key] = max(offers.get(key, devices), devices, key=lambda d: d.count)
    return list(offers.values())


def _imagined(option: HardwareOption) -> Devices:
    name, count = option.short_name or "", option.count or 1
    if option.kind == "gpu":
        return Devices("gpu", known.GPU_RESOURCE, count, name, known.GPUS[name].mebibytes * MIB, {})
    tpu = known.TPUS[name]
    topology = option.topology or tpu.topologies.get(count)
    labels = {known.GKE_TPU: tpu.labels[0], known.GKE_TOPOLOGY: topology or ""}
    # Any other shape is several hosts, which `is_whole_slice` then shows.
    shape = topology if tpu.topologies.get(count) == topology else None
    return Devices("tpu", known.TPU_RESOURCE, count, name, tpu.mebibytes * MIB, labels, (), shape)


def _smallest_fit(
    demand: Demand, option: HardwareOption, devices: Devices
) -> tuple[Pool, str | None]:
    """Or else the largest that there is, and why even that will not do."""
    pools = list(_allocations(option, devices))
    if devices.kind == "tpu" and not devices.is_whole_slice:
        return pools[0], "that is not a slice of one host, and a replica cannot span hosts"
    for pool in pools:
        if not (problem := misfit(demand, pool)):
            break
    return pool, problem


def _allocations(option: HardwareOption, devices: Devices) -> Iterator[Pool]:
    if devices.kind == "tpu":
        counts = [devices.count]  # GKE gives a pod all of a host's chips, or none.
    else:
        counts = [option.count or 1] if devices.fraction or option.count else []
    for count in counts or range(1, min(devices.count, 16) + 1):
        yield Pool(
            kind=devices.kind,
            type=devices.type,
            count=count,
            topology=devices.topology,
            fraction=devices.fraction,
            resource=devices.resource,
            device_memory_bytes=devices.memory,
            labels=devices.labels,
            absent_labels=list(devices.absent),
            node_selector=option.node_selector,
        )
