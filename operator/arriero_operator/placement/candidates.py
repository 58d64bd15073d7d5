"""The pools that one hardware option allows and that the model fits, smallest first.

Single-host pools come before multi-host ones.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from arriero.planning.reports import Reason
from arriero_operator.api import accelerators
from arriero_operator.api.hardware import HardwareOption
from arriero_operator.api.records import Pool, Requirement
from arriero_operator.api.wording import in_spec_terms
from arriero_operator.objects.quantities import DISK, GIB, MIB
from arriero_operator.placement.cloud_labels import CloudLabels
from arriero_operator.placement.constraints import ARCH, has_custom_class, selected_labels
from arriero_operator.placement.declared import declared_pools
from arriero_operator.placement.nodes import Devices, Node
from arriero_operator.placement.platforms import KNOWN_BY_LABELS, ON_EKS
from arriero_operator.placement.rejection import Rejection
from arriero_operator.placement.sizing import PlacementRequest

_MAX_CORES = 16  # Decoding is bound by memory bandwidth, which more cores do not add.
_MAX_GPUS = 16  # Per host.
_MAX_GPU_HOSTS = 16
_AUTOPILOT_DISK = 10 * GIB  # The most for a pod without accelerators, in these compute classes:
_AUTOPILOT_CLASSES = (None, "Balanced", "Scale-Out", "autopilot", "autopilot-spot")


@dataclass
class Candidates:
    pools: list[Pool] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)


def candidates(
    request: PlacementRequest,
    option: HardwareOption,
    nodes: Sequence[Node],
    platform: str,
    contexts: int | None = None,
) -> Candidates:
    """`contexts` is how many the KV cache must hold, if not the usual number."""
    error = request.plan_error(smallest_pool(option))
    # Another number of accelerators may still split evenly.
    if error and (option.kind == "cpu" or error.reason is not Reason.CANNOT_SPLIT):
        return Candidates([], [Rejection(str(option), in_spec_terms(error.cause))])
    base = Pool(
        kind=option.kind,
        node_selector=option.node_selector,
        platform=platform,
        architecture=request.architecture,
        contexts=contexts,
        # Whether or not a node exists, so that the pods are the same once one does.
        requests_image=(option.is_provisionable and platform in ON_EKS) or None,
    )
    if option.kind == "cpu":
        sizes = {"hosts": option.hosts or 1, "millicores": usual_millicores(request, option)}
        pool = base.model_copy(update=sizes)
        if problem := rejection_reason(request, pool):
            return Candidates([], [Rejection(str(option), problem)])
        return Candidates([pool])

    declared, provisioned, uncovered = [], [], nodes
    if option.is_provisionable:
        pool, problem = _smallest_fit(request, option, base, _from_catalog(option, nodes))
        if problem:
            return Candidates([], [Rejection(str(option), problem)])
        # These select by labels that an autoscaler knows, and cover the nodes that they match.
        declared = declared_pools(pool, selected_labels(pool, request.spec.template_spec), nodes)
        declared = [each for each in declared if not _is_contradicted(request, each, nodes)]
        if declared and platform == "gke-autopilot":  # It makes a node for each pod that asks.
            return Candidates(declared)
        for pool in declared:
            selects = request.constraints(pool).selects
            others = [n for n in uncovered if not (_may_cover(pool, n) and selects(n))]
            if len(others) < len(uncovered):
                provisioned.append(pool)
            uncovered = others
    found = _on_existing_nodes(request, option, base, uncovered)
    whole = [pool for pool in found.pools if not pool.fraction]
    found.pools += provisioned or ([] if whole else declared)
    if not (found.pools or found.rejections):
        unknown = f", and no label of {platform} names that type" * option.is_provisionable
        found.rejections.append(Rejection(str(option), f"no node has it{unknown}"))
    found.pools.sort(key=lambda pool: _preference(request, pool, nodes, declared))
    if whole and not provisioned:  # An autoscaler may add it if the larger groups are full.
        found.pools += [each for each in declared if all(p.hosts > each.hosts for p in whole)]
    return found


def _is_contradicted(request: PlacementRequest, pool: Pool, nodes: Sequence[Node]) -> bool:
    """Whether only the user's nodeSelector stands for the type, and it selects another."""
    if pool.labels or pool.match_type:
        return False
    selected = filter(request.constraints(pool).selects, nodes)
    return any(each.type not in (None, pool.type) for node in selected for each in node.devices)


def _on_existing_nodes(
    request: PlacementRequest, option: HardwareOption, base: Pool, nodes: Sequence[Node]
) -> Candidates:
    found = Candidates()
    for devices, node_count in _offers(option, nodes, base.platform):
        pool, problem = _smallest_fit(request, option, base, devices)
        groups = [] if request.pools else _gpu_groups(option, base, devices, node_count)
        if problem and groups:
            found.rejections.append(Rejection(str(pool), problem))
            pool, problem = _first_fit(request, groups)
        if problem:
            found.rejections.append(Rejection(str(pool), problem))
        else:
            found.pools.append(pool)
    return found


def _preference(
    request: PlacementRequest, pool: Pool, nodes: Sequence[Node], declared: list[Pool]
) -> tuple[bool, int, int, bool, int, str]:
    """Lower is better: one host, less memory, fewer devices, and then a node with the model."""
    caching = [node for node in nodes if request.cache_label in node.labels]
    is_cold = not (caching and any(map(request.constraints(pool).selects, caching)))
    turn = declared.index(pool) if pool in declared else 0
    memory = pool.count * (pool.device_memory_bytes or 0)
    return pool.hosts > 1, memory, pool.count, is_cold, turn, pool.id


def smallest_pool(option: HardwareOption) -> Pool:
    """The option with one device on each host, to plan for when no nodes are known yet."""
    hosts = option.hosts or 1
    count = 0 if option.kind == "cpu" else hosts
    return Pool(kind=option.kind, type=option.short_name, count=count, hosts=hosts)


def _may_cover(pool: Pool, node: Node) -> bool:
    """Whether a declared pool can stand for the node's devices.

    A node group has machines of one size, which is what to plan for if nothing else names its GPU.
    """
    return any(
        not devices.fraction
        and (devices.kind != "tpu" or devices.count == pool.per_host)
        and (
            accelerators.INSTANCE_TYPE not in devices.labels
            or accelerators.AZURE_GPU in node.labels
        )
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


def rejection_reason(request: PlacementRequest, pool: Pool) -> str | None:
    """Why the model does not fit the pool's devices, or None. Nodes are not considered."""
    if error := request.plan_error(pool):
        return in_spec_terms(error.cause)
    if request.pools and pool.count > 1:
        return "an embedder or a reranker runs on one device; set count: 1, and add replicas"
    if problem := request.plan(pool).split_problem:
        return problem
    if (departure := request.departure_on(pool)) and not request.size(pool).can_start:
        actual = f"{departure.backend} with {departure.weight_type} weights"
        return f"its pods must run {actual}, which exceeds the memory or that backend's limits"
    if pool.hosts > 1 and request.spec.tgi_router:
        return "a replica with tgiRouter cannot span hosts"
    if pool.hosts > 1 and request.one_node:
        return "its claims must be ReadWriteMany or ReadOnlyMany to span hosts"
    if pool.kind != "cpu" and not pool.device_memory_bytes:
        return (
            "no label tells its memory; install GPU feature discovery, "
            "or give its type and a nodeSelector"
        )
    if not pool.device_memory_bytes:
        return _over_limit(request, pool) or _over_autopilot_disk(request, pool)
    gpu = accelerators.GPUS.get(pool.type or "")
    if gpu and gpu.on_arm and request.constraints(pool).selector.get(ARCH, "arm64") != "arm64":
        return "its hosts are arm64; build the images for that, and set image.architecture"
    if problem := _count_refused_by_autopilot(request, pool):
        return problem
    needed = request.size(pool).needed_bytes
    if needed > pool.device_memory_bytes:
        return (
            f"the model needs {pool.count * needed / GIB:.1f} GiB, and that has "
            f"{pool.count * pool.device_memory_bytes / GIB:.1f}"
        )
    return None


def usual_millicores(request: PlacementRequest, option: HardwareOption) -> int:
    """Millicores for a pod: a core per GiB of weights. The search lowers it to what is free."""
    hosts = option.hosts or 1
    weights = request.plan(smallest_pool(option)).served.weight_bytes / hosts
    usual = min(_MAX_CORES, max(2, math.ceil(weights / GIB)))
    return 1000 * (option.count // hosts if option.count else usual)


def _over_limit(request: PlacementRequest, pool: Pool) -> str | None:
    size = request.size(pool)
    if size.needed_bytes > size.limits.get("memory", size.needed_bytes):
        return f"the model needs {size.needed_bytes / GIB:.2f} GiB, over resources.limits.memory"
    return None


def _over_autopilot_disk(request: PlacementRequest, pool: Pool) -> str | None:
    selected = selected_labels(pool, request.spec.template_spec)
    if (
        pool.platform != "gke-autopilot"
        or selected.get(accelerators.GKE_CLASS) not in _AUTOPILOT_CLASSES
        or "cloud.google.com/machine-family" in selected
        or (disk := request.size(pool).requests.get(DISK, 0)) <= _AUTOPILOT_DISK
    ):
        return None
    return (
        f"the model needs {disk / GIB:.1f} GiB of disk, and Autopilot allows a CPU pod "
        f"{_AUTOPILOT_DISK // GIB}; set cache.claimName"
    )


def _count_refused_by_autopilot(request: PlacementRequest, pool: Pool) -> str | None:
    gpu = accelerators.GPUS.get(pool.type or "")
    if pool.platform != "gke-autopilot" or pool.fraction or not (gpu and gpu.gke):
        return None
    selected = pool.labels | selected_labels(pool, request.spec.template_spec)
    counts = accelerators.AUTOPILOT_COUNTS.get(selected.get(accelerators.GKE_GPU, gpu.gke[0]))
    if not counts or pool.per_host in counts or has_custom_class(selected):
        return None
    return f"Autopilot gives a pod {' or '.join(map(str, counts))} of these; set count to match"


def _offers(
    option: HardwareOption, nodes: Sequence[Node], platform: str | None = None
) -> list[tuple[Devices, int]]:
    """For each kind of device: the largest set on one node, and how many nodes have as many."""
    offers: defaultdict[object, list[Devices]] = defaultdict(list)
    cloud_labels = CloudLabels(nodes)
    for node in nodes:
        if not option.node_selector.items() <= node.labels.items():
            continue
        for devices in node.devices:
            if devices.kind != option.kind:
                continue
            if platform in KNOWN_BY_LABELS:
                devices = cloud_labels.apply(devices)
            if platform == "gke-autopilot" and (driver := node.labels.get(accelerators.GKE_DRIVER)):
                # So that a node that is made for another replica gets the same driver.
                devices = replace(
                    devices, labels={**devices.labels, accelerators.GKE_DRIVER: driver}
                )
            if option.type and option.node_selector and not devices.type and not devices.memory:
                # No label gives their type, so the option's type is trusted.
                devices = replace(
                    devices, type=option.short_name, memory=_from_catalog(option).memory
                )
            whole_host = devices.count if devices.kind == "tpu" else None
            if (
                option.short_name in (None, devices.type)
                and option.topology in (None, devices.topology)
                and (whole_host is None or _matches_slice(option, devices))
                and (not devices.fraction or {option.count, option.hosts} <= {None, 1})
            ):
                where = *devices.labels.items(), *devices.machines
                offers[devices.resource, devices.memory, whole_host, where].append(devices)
    largest = [(max(alike, key=lambda d: d.count), alike) for alike in offers.values()]
    return [(most, sum(d.count == most.count for d in alike)) for most, alike in largest]


def _matches_slice(option: HardwareOption, devices: Devices) -> bool:
    hosts = devices.hosts or 1
    return option.count in (None, hosts * devices.count) and option.hosts in (None, hosts)


def _from_catalog(option: HardwareOption, nodes: Sequence[Node] = ()) -> Devices:
    """One host's devices according to the catalog, for an option with a type and a count."""
    name, count = option.short_name or "", option.count or 1
    if option.kind == "gpu":
        gpu = accelerators.GPUS[name]
        largest = max([gpu.most_per_host, *(offer.count for offer, _ in _offers(option, nodes))])
        most = count if count <= largest else accelerators.USUAL_HOST_GPUS
        return Devices("gpu", accelerators.GPU_RESOURCE, most, name, gpu.mebibytes * MIB, {})
    tpu = accelerators.TPUS[name]
    topology = option.topology or tpu.topologies.get(count) or tpu.slices.get(count)
    labels = {accelerators.GKE_TPU: tpu.labels[0], accelerators.GKE_TOPOLOGY: topology or ""}
    one_host = tpu.topologies.get(count) == topology and option.hosts in (None, 1)
    chips = count if one_host else accelerators.SLICE_HOST_CHIPS
    return Devices(
        "tpu", accelerators.TPU_RESOURCE, chips, name, tpu.mebibytes * MIB, labels, (), topology
    )


def _smallest_fit(
    request: PlacementRequest, option: HardwareOption, base: Pool, devices: Devices
) -> tuple[Pool, str | None]:
    if devices.kind == "tpu":  # GKE gives a pod all of a host's chips, and a slice works as one.
        hosts = devices.hosts or 1
        pool = _pool(base, devices, hosts * devices.count, hosts)
        is_slice = devices.hosts and _matches_slice(option, devices)
        return pool, rejection_reason(request, pool) if is_slice else "no TPU slice has that shape"
    if count := option.count:
        hosts = option.hosts or math.ceil(count / devices.count)
        return _first_fit(request, [_pool(base, devices, count, 1 if count % hosts else hosts)])
    hosts = option.hosts or 1
    most = 1 if devices.fraction or request.pools else min(devices.count, _MAX_GPUS)
    return _first_fit(request, [_pool(base, devices, n * hosts, hosts) for n in range(1, most + 1)])


def _gpu_groups(option: HardwareOption, base: Pool, devices: Devices, nodes: int) -> list[Pool]:
    """Multi-host pools of whole GPU nodes, if the option sets neither count nor hosts."""
    if devices.kind != "gpu" or devices.fraction or option.count or option.hosts:
        return []
    sizes = range(2, min(nodes, _MAX_GPU_HOSTS) + 1) if devices.memory else ()
    return [_pool(base, devices, hosts * devices.count, hosts) for hosts in sizes]


def _first_fit(request: PlacementRequest, pools: list[Pool]) -> tuple[Pool, str | None]:
    """The first pool that the model fits, or else the last pool and why it does not fit."""
    for pool in pools:
        if not (problem := rejection_reason(request, pool)):
            break
    return pool, problem


def _pool(base: Pool, devices: Devices, count: int, hosts: int) -> Pool:
    fields: dict[str, object] = {
        "type": devices.type,
        "count": count,
        "hosts": hosts,
        "topology": devices.topology,
        "fraction": devices.fraction,
        "resource": devices.resource,
        "device_memory_bytes": devices.memory,
        "labels": devices.labels,
        "absent_labels": list(devices.absent),
    }
    if devices.machines:
        one_of = Requirement(
            key=accelerators.INSTANCE_TYPE, operator="In", values=list(devices.machines)
        )
        fields |= {"match_type": True, "requirements": [one_of]}
    return base.model_copy(update=fields)
