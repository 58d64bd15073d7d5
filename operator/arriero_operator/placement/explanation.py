"""The message for a model that has no place: its needs, each rejection, and the remedies."""

from collections.abc import Iterator

from arriero.planning.architectures import is_native
from arriero.planning.backends import BACKENDS
from arriero.planning.errors import PlanError
from arriero.planning.plan import Plan
from arriero.planning.reports import Reason
from arriero_operator.api.accelerators import GPUS, TPUS
from arriero_operator.api.hardware import HardwareOption
from arriero_operator.objects.quantities import GIB
from arriero_operator.placement.candidates import candidates, smallest_pool, usual_millicores
from arriero_operator.placement.planning import context_tokens
from arriero_operator.placement.rejection import Cause
from arriero_operator.placement.search import SearchResult, options_of
from arriero_operator.placement.sizing import CONTEXTS, PlacementRequest

_MAX_EXPLAINED = 8
_USUAL_COUNTS = (1, 2, 4, 8)


def explain(request: PlacementRequest, result: SearchResult) -> str:
    explained = result.rejections[:_MAX_EXPLAINED]
    reasons = " ".join(f"{each.option}: {each.reason}." for each in explained)
    causes = {cause for each in explained for cause in each.causes}
    *remedies, last = [*_remedies(request, result, causes)] or ["change the spec"]
    advice = f"{', '.join(remedies)}, or {last}" if remedies else last
    return f"{_needs(request, result)} {reasons} To go on, {advice}."


def _plans(request: PlacementRequest) -> list[Plan]:
    """On the smallest pool of each option whose devices could serve the spec."""
    pools = map(smallest_pool, options_of(request))
    return [request.plan(pool) for pool in pools if not request.plan_error(pool)]


def _errors(request: PlacementRequest) -> list[PlanError]:
    pools = map(smallest_pool, options_of(request))
    return [error for pool in pools if (error := request.plan_error(pool))]


def _needs(request: PlacementRequest, result: SearchResult) -> str:
    facts, limits, plans = request.facts, request.spec.limits, _plans(request)
    sizes = {each.weight_type: each.weight_bytes for each in [p.served for p in plans] or [facts]}
    weights = " or ".join(f"{_gibibytes(size)} as {name}" for name, size in sizes.items())
    if request.pools:
        inputs = f", and inputs have up to {plans[0].context_tokens} tokens" if plans else ""
        return f"The weights take {weights}{inputs}."
    tokens = plans[0].context_tokens if plans else context_tokens(limits, facts.context_length)
    cache = f"one context of {tokens} tokens"
    if limits.kv_cache_tokens:
        cache, tokens = f"a KV cache of {limits.kv_cache_tokens} tokens", limits.kv_cache_tokens
    elif result.pool and not result.pool.contexts:
        cache, tokens = f"{CONTEXTS} contexts of {tokens} tokens", CONTEXTS * tokens
    size = tokens * facts.kv_bytes_per_token
    state = ""
    if plans and facts.longest_window:
        needs = plans[0].needs
        size = size * needs.kv_bytes(tokens) // max(1, needs.per_token * tokens)
    if plans and facts.state_bytes:
        slots = plans[0].slots
        state = f" The states of {slots} sequences take {_gibibytes(plans[0].needs.state)}."
    adapters = ""
    if plans and plans[0].lora_ranks:
        adapters = f" Adapters take {_gibibytes(plans[0].lora_bytes())} on each device."
    return f"The weights take {weights}, and {cache} {_gibibytes(size)}.{state}{adapters}"


def _gibibytes(size: int) -> str:
    """An embedder may be a few hundredths of one."""
    return f"{size / GIB:.{1 if size >= GIB / 10 else 2}f} GiB"


def _remedies(request: PlacementRequest, result: SearchResult, causes: set[Cause]) -> Iterator[str]:
    spec, plans = request.spec, _plans(request)
    # With no plan, neither a node nor a limit would help.
    if plans:
        yield "free or add such a node" if result.waiting else "add a node that it fits"
    if not result.pool and (option := _declarable(request, result.platform)):
        fields = {"kind": option.kind, "type": option.type, "count": option.count}
        shown = ", ".join(f"{name}: {value}" for name, value in fields.items() if value)
        yield f"let an autoscaler add one with spec.hardware: [{{{shown}}}]"
    if plans or Reason.LIMIT_EXCEEDED in {error.reason for error in _errors(request)}:
        yield from _lower_limits(request, plans)
    if not plans and spec.backend != "auto":
        yield "remove spec.backend"
    if not plans and spec.model.quantization:
        yield "remove model.quantization"
    yield from _other_weights(request, plans)
    if spec.model.draft:
        yield "remove model.draft"
    if Cause.INSUFFICIENT_DISK in causes:
        yield "give the nodes larger disks"
        yield "set cache.claimName"
    if Cause.UNTOLERATED_TAINT in causes:
        yield "tolerate the taint in spec.tolerations"
    if Cause.OTHER_ARCHITECTURE in causes:
        yield "build the images for those nodes and set the chart's image.architecture"
    if spec.hardware or Cause.CPU_NOT_LISTED in causes:
        yield "list more in spec.hardware"


def _lower_limits(request: PlacementRequest, plans: list[Plan]) -> Iterator[str]:
    spec = request.spec
    tokens = "maxInputTokens" if request.pools else "maxTotalTokens"
    yield "lower limits." + ("kvCacheTokens" if spec.limits.kv_cache_tokens else tokens)
    if spec.lora_ranks:
        yield "lower limits.maxTotalLoraRank"
    if not request.pools and any(map(_has_costly_slots, plans)):
        yield "lower limits.maxBatchSize"


def _has_costly_slots(plan: Plan) -> bool:
    """Whether one slot would need less for states or windows, with a single context."""
    needs, one_slot, tokens = plan.needs, plan.needs_with(1, slots=1), plan.context_tokens
    return one_slot.state + one_slot.kv_bytes(tokens) < needs.state + needs.kv_bytes(tokens)


def _other_weights(request: PlacementRequest, plans: list[Plan]) -> Iterator[str]:
    spec, facts = request.spec, request.facts
    if facts.format != "safetensors":
        return
    if plans and is_native(facts):
        yield "set a smaller model.quantization"
    elif any(plan.weight_type == "F32" for plan in plans):
        yield "set model.quantization: BF16 for a CPU"
    if request.pools:
        return
    if not facts.is_quantized and any(plan.support.keeps_quantized for plan in plans):
        yield "name a quantized checkpoint for a GPU of compute capability 8.0 or more"
    llamacpp = BACKENDS["llamacpp"]
    has_device = any(option.kind in llamacpp.devices for option in options_of(request))
    is_allowed = spec.backend in ("auto", llamacpp.name) and not spec.tgi_router
    if has_device and is_allowed and not is_native(facts):
        yield "name a GGUF of the model if there is one"


def _declarable(request: PlacementRequest, platform: str) -> HardwareOption | None:
    """The smallest option with a type and a count that fits, for a node pool at zero nodes."""
    options = request.spec.hardware or [HardwareOption(kind="gpu")]
    if any(option.is_provisionable for option in options):
        return None
    for option in options:
        for declared in _declarations(request, option):
            if candidates(request, declared, (), platform).pools:
                return declared
    return None


def _declarations(request: PlacementRequest, option: HardwareOption) -> Iterator[HardwareOption]:
    if request.plan_error(smallest_pool(option)):
        return
    if option.kind == "cpu":
        yield HardwareOption(kind="cpu", count=usual_millicores(request, option) // 1000)
        return
    catalog = TPUS if option.kind == "tpu" else GPUS
    names = [option.short_name] if option.short_name else list(catalog)
    counts = [option.count] if option.count else _USUAL_COUNTS
    shapes = [(name, count) for count in counts for name in names]
    for name, count in sorted(shapes, key=lambda shape: shape[1] * catalog[shape[0]].mebibytes):
        yield HardwareOption(kind=option.kind, type=name, count=count)
