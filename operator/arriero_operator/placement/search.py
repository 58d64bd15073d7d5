"""Goes through the hardware options, and picks the smallest pool of the first that has room."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from arriero.planning import memory
from arriero_operator.hardware import HardwareOption
from arriero_operator.placement.candidates import allows, candidates
from arriero_operator.placement.record import PassedOver, Pool
from arriero_operator.placement.sizing import CONTEXTS, Demand
from arriero_operator.placement.survey import Room, Survey, survey
from arriero_operator.quantities import GIB

_DEFAULT = [HardwareOption(kind="tpu"), HardwareOption(kind="gpu"), HardwareOption(kind="cpu")]
_CPU_UNLISTED = "an accelerator could fit the model, and spec.hardware does not list cpu"
_MAX_PASSED_OVER = 24


@dataclass(frozen=True)
class Outcome:
    pool: Pool | None
    """None if the model fits nothing."""
    waiting: bool
    """It fits the pool, but neither that nor any other has room."""
    passed_over: list[PassedOver]


def options_of(demand: Demand) -> list[HardwareOption]:
    return demand.spec.hardware or _DEFAULT


def is_declared(demand: Demand, pool: Pool) -> bool:
    return any(option.is_declared and allows(option, pool) for option in options_of(demand))


def search(
    demand: Demand, rooms: Sequence[Room], given_up: Collection[tuple[str, str]] = ()
) -> Outcome:
    """`given_up` has pools' ids, each with the fingerprint under which it failed."""
    nodes = [room.node for room in rooms]
    passed: list[PassedOver] = []
    lesser: list[tuple[int, Survey, PassedOver]] = []  # By rank, for when none has all the room.
    for option in options_of(demand):
        if option.kind == "cpu" and not demand.spec.hardware and lesser:
            passed.append(PassedOver(option="cpu", reason=_CPU_UNLISTED))
            continue
        found = candidates(demand, option, nodes)
        passed += found.misfits
        for pool in found.pools:
            seen = survey(demand, pool, rooms, resize=option.kind == "cpu" and not option.count)
            failed = (seen.pool.id, seen.fingerprint) in given_up
            to_be_made = option.is_declared and not seen.capable
            if not failed and (seen.replicas >= max(1, demand.spec.replicas) or to_be_made):
                return Outcome(seen.pool, False, passed[:_MAX_PASSED_OVER])
            reason = seen.reason
            if failed:
                reason = "its pods stayed unschedulable" + f" ({reason})" * (not seen.replicas)
            passed.append(PassedOver(option=str(pool), reason=reason))
            if seen.capable or to_be_made:
                rank = 2 if failed else 0 if seen.replicas else 1 if option.is_declared else 2
                lesser.append((rank, seen, passed[-1]))
    if not lesser:
        return Outcome(None, False, passed[:_MAX_PASSED_OVER])
    # Room for some replicas; or else a full pool that may grow; or else one to wait for.
    rank, seen, entry = min(lesser, key=lambda item: item[0])
    if rank < 2:
        passed = [other for other in passed if other is not entry]
    return Outcome(seen.pool, rank == 2, passed[:_MAX_PASSED_OVER])


def explain(demand: Demand, outcome: Outcome) -> str:
    """What was needed, what there is, and what would help."""
    facts, spec = demand.facts, demand.spec
    kinds = dict.fromkeys(
        option.kind for option in options_of(demand) if not demand.obstacle(option.kind)
    )
    types = dict.fromkeys(demand.weight_type(kind) for kind in kinds) or [facts.weight_type]
    weights = " or ".join(
        f"{memory.stored_as(facts, name).weight_bytes / GIB:.1f} GiB as {name}" for name in types
    )
    kv = CONTEXTS * demand.context_tokens * facts.kv_bytes_per_token
    there = " ".join(f"{each.option}: {each.reason}." for each in outcome.passed_over[:8])
    remedies = ["add a node that it fits", "lower limits.maxTotalTokens"]
    if outcome.waiting:
        remedies[0] = "free or add such a node"
    if facts.format == "safetensors":
        remedies.append("set a smaller model.quantization")
    if "of disk" in there:
        remedies.append("set cache.claimName")
    if "tainted" in there:
        remedies.append("tolerate the taint in podTemplate")
    if spec.hardware or _CPU_UNLISTED in there:
        remedies.append("list more in spec.hardware")
    return (
        f"The weights take {weights}, and {CONTEXTS} contexts of {demand.context_tokens} tokens "
        f"{kv / GIB:.1f} GiB. {there} To go on, {', '.join(remedies[:-1])}, or {remedies[-1]}."
    )
