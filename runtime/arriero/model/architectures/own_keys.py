"""Families whose config.json states its layers or heads in keys of its own."""

from collections.abc import Callable
from typing import Any

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from arriero.model.architectures.recurrent_state import RECURRENT_FAMILIES, layer_count
from arriero.model.architectures.transformers_table import with_defaults

Json = dict[str, Any]


class _DbrxAttention(pydantic.BaseModel):
    kv_n_heads: PositiveInt = 1


class _Keys(pydantic.BaseModel):
    """With the defaults of the one family that reads each."""

    num_hidden_layers: int = Field(gt=0, le=512)
    num_key_value_heads: PositiveInt | None = None
    layer_types: list[str] | None = None
    sliding_window: int | None = None
    multi_query: bool = True
    attn_config: _DbrxAttention = _DbrxAttention()
    num_experts_per_tok: PositiveInt = 2
    num_layers_per_stack: PositiveInt | None = None
    H_cycles: PositiveInt = 2
    L_cycles: PositiveInt = 3
    local_attention: NonNegativeInt | None = 128
    n_input_layers: NonNegativeInt = 8
    n_output_layers: NonNegativeInt = 8
    n_recurrent_loops: int = Field(2, gt=0, le=512)


def _jetmoe(keys: _Keys) -> Json:
    """It repeats its keys and values for each expert before they are cached."""
    heads = (keys.num_key_value_heads or 1) * keys.num_experts_per_tok
    return {"num_attention_heads": heads, "num_key_value_heads": heads}


def _hrm(keys: _Keys) -> Json:
    layers = keys.num_layers_per_stack or keys.num_hidden_layers
    return {"num_hidden_layers": layers * keys.H_cycles * (keys.L_cycles + 1)}


def _dory(keys: _Keys) -> Json:
    """Its middle layers run several times, and cache each pass."""
    usual = ["sliding_attention"] * 3 + ["full_attention"]
    kinds = keys.layer_types or [usual[layer % 4] for layer in range(keys.num_hidden_layers)]
    first, end = keys.n_input_layers, len(kinds) - keys.n_output_layers
    passes = kinds[:first] + kinds[first:end] * keys.n_recurrent_loops + kinds[end:]
    passes = [kind for kind in passes if kind != "mlp"]
    return {"num_hidden_layers": len(passes), "layer_types": passes}


_FAMILIES: dict[str, Callable[[_Keys], Json]] = {
    "dbrx": lambda keys: {"num_key_value_heads": keys.attn_config.kv_n_heads},
    "dory": _dory,
    "gpt_bigcode": lambda keys: {"num_key_value_heads": 1 if keys.multi_query else None},
    "hrm_text": _hrm,
    "jetmoe": _jetmoe,
    "modernbert-decoder": lambda keys: {
        "sliding_window": keys.sliding_window or (keys.local_attention or 0) // 2
    },
}


def in_usual_keys(raw: Json) -> Json:
    """With the sizes that transformers' config class would fill in. Raises pydantic's error."""
    family, config = str(raw.get("model_type")), with_defaults(raw)
    if family in RECURRENT_FAMILIES:
        return config | {"num_hidden_layers": layer_count(raw)}
    return (
        config | _FAMILIES[family](_Keys.model_validate(config)) if family in _FAMILIES else config
    )
