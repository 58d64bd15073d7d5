"""Goes through the hardware options, and picks the smallest pool of the first that has room."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from arriero_operator.api.hardware import HardwareOption
from arriero_operator.api.records import PassedOver, Pool
from arriero_operator.objects.quantities import GIB
from arriero_operator.placement.candidates import allows, candidates, smallest_pool
from arriero_operator.placement.capacity import NodeCapacity, PoolCapacity, pool_capacity
from arriero_operator.placement.planning import context_tokens
from arriero_operator.placement.rejection import Cause, Rejection
from arriero_operator.placement.sizing import CONTEXTS, PlacementRequest

_DEFAULT = [HardwareOption(kind="tpu"), HardwareOption(kind="gpu"), HardwareOption(kind="cpu")]
_CPU_NOT_LISTED = Rejection(
    "cpu",
    "an accelerator could fit the model, and spec.hardware does not list cpu",
    frozenset({Cause.CPU_NOT_LISTED}),
)
_MAX_PASSED_OVER = 24  # In the status.
_MAX_EXPLAINED = 8  # In a condition's message.


@dataclass(frozen=True)
class SearchResult:
    pool: Pool | None
    """None if the model fits nothing."""
    waiting: bool
    """Whether the model fits the pool, but no pool has free capacity."""
    rejections: list[Rejection]

    @property
    def passed_over(self) -> list[PassedOver]:
        return [each.for_status() for each in self.rejections[:_MAX_PASSED_OVER]]


def options_of(request: PlacementRequest) -> list[HardwareOption]:
    return request.spec.hardware or _DEFAULT


def is_provisionable(request: PlacementRequest, pool: Pool) -> bool:
    return any(option.is_provisionable and allows(option, pool) for option in options_of(request))


def search(
    request: PlacementRequest,
    node_capacities: Sequence[NodeCapacity],
    given_up: Collection[tuple[str, str]] = (),
) -> SearchResult:
    """`given_up` has the (pool id, node fingerprint) pairs on which pods stayed unschedulable."""
    nodes = [each.node for each in node_capacities]
    rejected: list[Rejection] = []
    # Pools to take if none has room for all replicas, each with its rank. Lower is better.
    partial_fits: list[tuple[int, PoolCapacity, Rejection]] = []
    for option in options_of(request):
        if option.kind == "cpu" and not request.spec.hardware and partial_fits:
            rejected.append(_CPU_NOT_LISTED)
            continue
        found = candidates(request, option, nodes)
        rejected += found.rejections
        for pool in found.pools:
            resize = option.kind == "cpu" and not option.count
            capacity = pool_capacity(request, pool, node_capacities, resize)
            failed = (capacity.pool.id, capacity.fingerprint) in given_up
            needs_new_node = option.is_provisionable and not capacity.replicas_if_empty
            if not failed and (
                capacity.replicas >= max(1, request.spec.replicas) or needs_new_node
            ):
                return SearchResult(capacity.pool, False, rejected)
            reason = capacity.reason
            if failed:
                reason = "its pods stayed unschedulable" + f" ({reason})" * (not capacity.replicas)
            rejected.append(Rejection(str(pool), reason, capacity.causes))
            if capacity.replicas_if_empty or needs_new_node:
                rank = (
                    2 if failed else 0 if capacity.replicas else 1 if option.is_provisionable else 2
                )
                partial_fits.append((rank, capacity, rejected[-1]))
    if not partial_fits:
        return SearchResult(None, False, rejected)
    # Rank 0 has room for some replicas, 1 is full but may be autoscaled, and 2 must be waited for.
    rank, capacity, entry = min(partial_fits, key=lambda item: item[0])
    if rank < 2:
        rejected = [other for other in rejected if other is not entry]
    return SearchResult(capacity.pool, rank == 2, rejected)


def explain(request: PlacementRequest, result: SearchResult) -> str:
    """The message for an unplaced model: its needs, each rejection, and the remedies."""
    facts, spec = request.facts, request.spec
    pools = map(smallest_pool, options_of(request))
    plans = [request.plan(pool) for pool in pools if not request.plan_error(pool)]
    sizes = {each.weight_type: each.weight_bytes for each in [p.served for p in plans] or [facts]}
    weights = " or ".join(f"{size / GIB:.1f} GiB as {name}" for name, size in sizes.items())
    context = (
        plans[0].context_tokens if plans else context_tokens(spec.limits, facts.context_length)
    )
    kv = CONTEXTS * context * facts.kv_bytes_per_token
    explained = result.rejections[:_MAX_EXPLAINED]
    reasons = " ".join(f"{each.option}: {each.reason}." for each in explained)
    causes = {cause for each in explained for cause in each.causes}
    remedies = ["add a node that it fits", "lower limits.maxTotalTokens"]
    if result.waiting:
        remedies[0] = "free or add such a node"
    if facts.format == "safetensors":
        remedies.append("set a smaller model.quantization")
    if spec.model.draft:
        remedies.append("remove model.draft")
    if Cause.INSUFFICIENT_DISK in causes:
        remedies.append("set cache.claimName")
    if Cause.UNTOLERATED_TAINT in causes:
        remedies.append("tolerate the taint in podTemplate")
    if spec.hardware or Cause.CPU_NOT_LISTED in causes:
        remedies.append("list more in spec.hardware")
    return (
        f"The weights take {weights}, and {CONTEXTS} contexts of {context} tokens "
        f"{kv / GIB:.1f} GiB. {reasons} To go on, {', '.join(remedies[:-1])}, or {remedies[-1]}."
    )
