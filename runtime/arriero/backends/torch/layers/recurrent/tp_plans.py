"""Splits the large weights of hybrid models that transformers' plans leave whole on each rank.

A recurrent layer's projections are split, and their outputs gathered. Its state stays whole.
"""

from typing import Any


def _gathered(module: str, *names: str) -> dict[str, str]:
    return {f"layers.*.{module}.{name}": "colwise_gather_output" for name in names}


def _paired(module: str, *names: str) -> dict[str, str]:
    """The last of `names` takes what the others give, so that only its output is summed."""
    plan = {f"layers.*.{module}.{name}": "colwise" for name in names}
    return plan | {f"layers.*.{module}.{names[-1]}": "rowwise"}


_MAMBA = _gathered("mamba", "in_proj", "out_proj")
_SHORT_CONV = _gathered("conv", "in_proj", "out_proj")
_ADDED = {
    "nemotron_h": _gathered("mixer", "in_proj", "out_proj")
    | _paired("mixer", "up_proj", "down_proj")
    | _paired("mixer.shared_experts", "up_proj", "down_proj"),
    "granitemoehybrid": _MAMBA | _gathered("shared_mlp", "input_linear", "output_linear"),
    "bamba": _MAMBA,
    "falcon_h1": _MAMBA
    | _paired("self_attn", "q_proj", "k_proj", "v_proj", "o_proj")
    | _paired("feed_forward", "gate_proj", "up_proj", "down_proj"),
    "olmo_hybrid": _gathered("linear_attn", "q_proj", "k_proj", "v_proj", "g_proj", "o_proj"),
    "lfm2": _SHORT_CONV,
    "lfm2_moe": _SHORT_CONV | _paired("feed_forward", "w1", "w3", "w2"),
}


def complete_tp_plan(config: Any) -> None:
    """Changes the config in place. transformers' own rules come first."""
    # A repository's own code may have other modules under a known family's name.
    is_known = type(config).__module__.startswith("transformers.models.")
    if is_known and (added := _ADDED.get(config.model_type)):
        config.base_model_tp_plan = added | (config.base_model_tp_plan or {})
