"""Tiny models whose attention is not a Llama's. Each has a layer with a window, and one without."""

from dataclasses import replace
from unittest import mock

from arriero.backends.paged.sizing import paged_capacity
from tests.support.checkpoints import make_tiny
from tests.support.torch_backend import device, load_torch

WINDOW = 9
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
KINDS = {
    "gpt_oss": _MIXED | {"num_local_experts": 4, "head_dim": 16},
    "mimo_v2_flash": _MIXED
    | {"head_dim": 24, "v_head_dim": 8, "num_key_value_heads": 1, "n_routed_experts": 4}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "llama4_text": {"attention_chunk_size": 50, "no_rope_layers": [1, 0], "head_dim": 16}
    | {"floor_scale": 30, "attn_scale": 0.5, "num_local_experts": 2, "intermediate_size_mlp": 32},
    "gemma4_text": _MIXED
    | {"layer_types": 2 * _MIXED["layer_types"], "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 8, "head_dim": 16}
    | {"global_head_dim": 48, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
}


def make_kind(folder, family):
    return make_tiny(folder, family, **KINDS[family])


def load_windowed(folder, sizes):
    """gpt-oss with a pool for its window, which a plan would not give to so small a cache."""

    def pooled(*arguments):
        return replace(paged_capacity(*arguments), window_tokens=WINDOW, spare_slots=2)

    device()
    with mock.patch("arriero.backends.torch.serving.paged_capacity", pooled):
        return load_torch(make_kind(folder, "gpt_oss"), sizes=sizes, run_ahead=True)
