"""The message for a model that has no place: its needs, each rejection, and the remedies."""

from collections.abc import Iterator

from arriero.planning.architectures import is_native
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
    *remedies, last = _remedies(request, result, {c for each in explained for c in each.causes})
    return f"{_needs(request, result)} {reasons} To go on, {', '.join(remedies)}, or {last}."


def _needs(request: PlacementRequest, result: SearchResult) -> str:
    facts, limits = request.facts, request.spec.limits
    pools = map(smallest_pool, options_of(request))
    plans = [request.plan(pool) for pool in pools if not request.plan_error(pool)]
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
    return f"The weights take {weights}, and {cache} {size / GIB:.1f} GiB.{state}{adapters}"


def _gibibytes(size: int) -> str:
    """An embedder may be a few hundredths of one."""
    return f"{size / GIB:.{1 if size >= GIB / 10 else 2}f} GiB"


def _remedies(request: PlacementRequest, result: SearchResult, causes: set[Cause]) -> Iterator[str]:
    spec = request.spec
    yield "free or add such a node" if result.waiting else "add a node that it fits"
    if not result.pool and (option := _declarable(request, result.platform)):
        fields = {"kind": option.kind, "type": option.type, "count": option.count}
        shown = ", ".join(f"{name}: {value}" for name, value in fields.items() if value)
        yield f"let an autoscaler add one with spec.hardware: [{{{shown}}}]"
    tokens = "maxInputTokens" if request.pools else "maxTotalTokens"
    yield "lower limits." + ("kvCacheTokens" if spec.limits.kv_cache_tokens else tokens)
    if spec.lora_ranks:
        yield "lower limits.maxTotalLoraRank"
    if request.facts.state_bytes:
        yield "lower limits.maxBatchSize"
    if request.facts.format == "safetensors" and is_native(request.facts):
        yield "set a smaller model.quantization"
    elif request.facts.format == "safetensors" and not (
        request.pools or request.facts.is_quantized
    ):
        yield "name a quantized checkpoint for a GPU"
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
