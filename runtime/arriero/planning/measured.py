"""Sizes a plan's KV cache again, from what a loaded model was measured to leave."""

from collections.abc import Callable
from dataclasses import replace

from arriero.errors import Part, Reason, Setting
from arriero.planning.errors import PlanError
from arriero.planning.hardware import USABLE_DEVICE_SHARE
from arriero.planning.kv_cache import least_kv_cache_tokens
from arriero.planning.plan import Plan
from arriero.planning.steps import kept_tokens, promised_tokens
from arriero.units import format_bytes

_UNTOUCHED_SHARE = 0.25  # Of the margin. The driver's part of the CUDA graphs comes out of it.


def fit_measured(
    plan: Plan, available: int, bytes_per_token: int, room_beside: Callable[[Plan], int]
) -> Plan:
    """Takes the largest step that leaves enough, and gives the rest to the KV cache.

    `available` is the usable memory before loading. `room_beside` measures the bytes that are free
    beside the weights and a plan's states and largest step. Memory that was not counted as usable
    stays free, unless the default step would then cost context that the estimate promised.
    """
    margin = int(available / USABLE_DEVICE_SHARE) - available
    *larger, least = plan.fits(available, bytes_per_token)

    def tokens_in(room: float, sized: Plan = least) -> int:
        return sized.fitted_needs.measured(bytes_per_token).tokens_in(int(room))

    for each in larger:
        tokens = tokens_in(room_beside(each) - margin, each)
        if tokens >= kept_tokens(least.kv_cache, plan.options):
            return replace(each, kv_cache_tokens=min(tokens, each.useful_kv_cache_tokens))

    limits, room = plan.options.limits, room_beside(least)
    most = tokens_in(room - _UNTOUCHED_SHARE * margin)
    if most < (needed := least_kv_cache_tokens(limits, plan.served.context_length)):
        raise _shortage(least, needed, bytes_per_token, room, most)
    usual = min(tokens_in(room - margin), least.useful_kv_cache_tokens)
    promised = min(promised_tokens(least.kv_cache, plan.options), most)
    tokens = limits.kv_cache_tokens or max(usual, promised)
    return replace(least, kv_cache_tokens=tokens, context_tokens=min(least.context_tokens, tokens))


def _shortage(plan: Plan, needed: int, bytes_per_token: int, room: int, most: int) -> PlanError:
    size = plan.fitted_needs.measured(bytes_per_token).kv_bytes(needed)
    cause = (
        f"a KV cache of {needed} tokens needs {format_bytes(size)}, and the "
        f"loaded weights and a step of {plan.step_tokens} tokens and {plan.step_outputs} outputs "
        f"leave {format_bytes(max(0, room))}, some of which the driver needs"
    )
    remedy: list[Part] = [f"lower the token limits to {most}, or " if most else "", "lower "]
    remedy += [Setting("max_batch_size"), " or ", Setting("max_batch_prefill_tokens")]
    return PlanError(Reason.INSUFFICIENT_MEMORY, [cause], remedy)
