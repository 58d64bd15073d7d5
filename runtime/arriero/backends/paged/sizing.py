"""Turns the memory that there is into whole pages."""

from arriero.backends.contract import Capacity
from arriero.backends.loading import RequestedLimits
from arriero.planning import memory

_MAX_SPARE_SLOTS = 4096  # A slot is only a list of pages, but that of a long prefix takes 8 kB.


def paged_capacity(
    needs: memory.MemoryNeeds,
    available: int,
    model_context: int,
    sizes: RequestedLimits,
    kind: memory.DeviceKind,
    page_tokens: int,
    max_pages_per_sequence: int,
) -> Capacity:
    """Pages grow beyond `page_tokens` if a context would have too many."""
    kv = memory.plan_kv(
        needs,
        available,
        model_context,
        sizes.context_tokens,
        sizes.pool_tokens,
        sizes.min_context_tokens,
        fill_for=0 if kind == "cpu" else sizes.slots,
    )
    page, context = page_tokens, kv.context_tokens
    while page * max_pages_per_sequence < context:
        page *= 2
    pool = max(kv.pool_tokens - kv.pool_tokens % page, context + -context % page)
    spare = min(pool // page, _MAX_SPARE_SLOTS)
    return Capacity(
        sizes.slots, context, pool, sizes.step_tokens, sizes.outputs, page, spare_slots=spare
    )
