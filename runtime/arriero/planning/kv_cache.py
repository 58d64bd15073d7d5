"""Sizes the context and the KV cache to the memory that is available."""

from dataclasses import dataclass

from arriero.errors import Part, Reason, Setting
from arriero.planning.errors import PlanError
from arriero.planning.memory import KV_GRANULE, MemoryNeeds, whole_granules
from arriero.planning.options import RequestedLimits
from arriero.units import format_bytes

_MIN_KV_CACHE_TOKENS = 8192  # Lets short contexts run side by side.
# The KV cache is allocated at start, so a default leaves room for the host's other programs.
_DEFAULT_SHARE_OF_SPARE = 0.5


@dataclass(frozen=True)
class KvCacheSize:
    context_tokens: int
    """The most that one sequence holds."""
    kv_cache_tokens: int
    """The most that all sequences hold together."""


def least_kv_cache_tokens(limits: RequestedLimits, model_context: int) -> int:
    """The smallest KV cache that meets the limits."""
    return limits.kv_cache_tokens or limits.least_context_tokens or min(KV_GRANULE, model_context)


def size_kv_cache(
    needs: MemoryNeeds,
    available: int,
    model_context: int,
    limits: RequestedLimits,
    fills_memory: bool = False,
) -> KvCacheSize:
    """Chooses the sizes that `limits` leaves open, and checks that the result fits."""
    context, kv_tokens = limits.context_tokens, limits.kv_cache_tokens
    least_context = limits.least_context_tokens
    if kv_tokens and least_context > kv_tokens:
        cause: list[Part] = [Setting("max_batch_total_tokens"), f" ({kv_tokens}) cannot hold one "]
        cause.append(f"context of {least_context} tokens")
        raise PlanError(Reason.LIMIT_EXCEEDED, cause, ["raise it"])

    fitting, least_tokens = (
        needs.tokens_within(available),
        least_kv_cache_tokens(limits, model_context),
    )
    if least_tokens > fitting:
        state = f"recurrent state {format_bytes(needs.state)}, " if needs.state else ""
        cause = [
            f"a KV cache of {least_tokens} tokens needs {format_bytes(needs.total(least_tokens))} "
            f"of memory (weights {format_bytes(needs.weights)}, KV cache "
            f"{format_bytes(needs.kv_bytes(least_tokens))}, {state}overhead "
            f"{format_bytes(needs.overhead)}) and {format_bytes(available)} is available"
        ]
        remedy = f"lower the token limits to {fitting}" if fitting else "use smaller weights"
        fewer: list[Part] = [", lower ", Setting("max_batch_size")] * bool(needs.state)
        remedies = [remedy, *fewer, ", or allow more memory"]
        raise PlanError(Reason.INSUFFICIENT_MEMORY, cause, remedies)

    if kv_tokens is None and fills_memory:
        kv_tokens = min(fitting, limits.slots * whole_granules(context or model_context))
    if kv_tokens is None:
        share = int(fitting * _DEFAULT_SHARE_OF_SPARE)
        affordable = max(
            share - share % KV_GRANULE, min(fitting, _MIN_KV_CACHE_TOKENS), least_tokens
        )
        kv_tokens = min(affordable, max(context or model_context, _MIN_KV_CACHE_TOKENS))
    return KvCacheSize(context or min(model_context, kv_tokens), kv_tokens)
