"""Turns the memory that there is into whole pages."""

from arriero.backends.contract import Capacity
from arriero.backends.loading import Sizes
from arriero.model import memory


def paged_capacity(
    needs: memory.MemoryNeeds,
    available: int,
    model_context: int,
    sizes: Sizes,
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
    return Capacity(sizes.slots, context, pool, sizes.step_tokens, sizes.outputs, page)
