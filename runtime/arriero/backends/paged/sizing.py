"""Rounds a plan's KV cache to whole pages."""

from arriero.backends.contract import Capacity
from arriero.planning.plan import Plan

_MAX_SPARE_SLOTS = 4096  # A slot is only a list of pages, but that of a long prefix takes 4 kB.


def paged_capacity(plan: Plan, page_tokens: int, max_pages_per_sequence: int) -> Capacity:
    """Pages grow beyond `page_tokens` if a context would have too many."""
    page, context = page_tokens, plan.context_tokens
    while page * max_pages_per_sequence < context:
        page *= 2
    kv_tokens = max(plan.kv_cache_tokens - plan.kv_cache_tokens % page, context + -context % page)
    if (spare := plan.spare_slots) is None:
        spare = min(kv_tokens // page, _MAX_SPARE_SLOTS)
    sizes = plan.slots, context, kv_tokens, plan.step_tokens, plan.step_outputs, page
    return Capacity(
        *sizes,
        spare_slots=spare,
        lora_ranks=plan.lora_ranks,
        recurrent=bool(plan.served.state_bytes),
        window_tokens=plan.served.longest_window if plan.window_cache_tokens else 0,
        window_cache_tokens=plan.window_cache_tokens,
    )
