"""Sizes the steps of an embedder or a reranker. A step must hold the longest input whole."""

from collections.abc import Callable
from dataclasses import dataclass

from arriero.errors import Part, Reason, Setting
from arriero.planning.errors import PlanError
from arriero.planning.memory import KV_GRANULE, MemoryNeeds
from arriero.planning.options import AtLeast, RequestedLimits
from arriero.units import format_bytes

_STEP_INPUTS = 256


@dataclass(frozen=True)
class PoolingSize:
    context_tokens: int
    step_tokens: int
    inputs: int


def longest_input(limits: RequestedLimits) -> int:
    """The lower of the two limits, or 0 with neither. With no answer, they mean the same."""
    asked = (limits.context_tokens or 0, limits.min_context_tokens - 1)
    return min((each for each in asked if each > 0), default=0)


def size_pooling(
    needs_of: Callable[[int], MemoryNeeds],
    model_context: int,
    limits: RequestedLimits,
    default_step: int,
    available: int | None,
) -> PoolingSize:
    """`needs_of` takes a step's tokens. What `limits` leaves open is halved until it fits."""
    if limits.kv_cache_tokens:
        cause: list[Part] = [Setting("max_batch_total_tokens"), " sizes a KV cache, which "]
        cause.append("an embedder or a reranker does not have")
        raise PlanError(Reason.LIMIT_EXCEEDED, cause, ["leave it out"])
    asked = longest_input(limits)
    step_is_open = isinstance(limits.step_tokens, AtLeast)
    least = max(asked or min(KV_GRANULE, model_context), 0 if step_is_open else limits.step_tokens)
    step = max(least, asked or model_context, default_step * step_is_open)
    while available is not None and (needs := needs_of(step)).total(0) > available:
        if step == least:
            cause = [
                f"a step of {step} tokens needs {format_bytes(needs.total(0))} of memory (weights "
                f"{format_bytes(needs.weights)}) and {format_bytes(available)} is available"
            ]
            remedy = "lower the token limits, use smaller weights, or allow more memory"
            raise PlanError(Reason.INSUFFICIENT_MEMORY, cause, [remedy])
        step = max(least, step // 2)
    inputs = _STEP_INPUTS if isinstance(limits.slots, AtLeast) else limits.slots
    return PoolingSize(asked or min(model_context, step), int(step), inputs)
