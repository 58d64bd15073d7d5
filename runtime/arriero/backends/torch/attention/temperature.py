"""Llama 4's temperature tuning: its layers without RoPE scale each query by its position.

transformers counts those positions from the start of its input, which here is a step of several
sequences. So we switch its scaling off, and apply it with each token's own position.
"""

from typing import Any

from torch import Tensor


def take_over_temperature(module: Any) -> tuple[float, float] | None:
    """Returns the tokens between two increases and their weight, if the module has the tuning."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return None
    module.attn_temperature_tuning = False
    return module.floor_scale, module.attn_scale


def tuned(queries: Tensor, positions: Tensor, temperature: tuple[float, float]) -> Tensor:
    """`queries` is [tokens, heads, size], and `positions` [tokens]."""
    period, weight = temperature
    scales = 1 + weight * ((positions + 1) // period).float().log1p()
    return (queries * scales[:, None, None]).to(queries.dtype)
