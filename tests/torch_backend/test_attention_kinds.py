"""Models whose attention is not a Llama's, through the whole backend, against transformers."""

from dataclasses import replace

import pytest
import torch

from arriero.errors import ModelError
from arriero.planning.kv_layout import KvGroup
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import TOKENS, make_tiny
from tests.support.numerics import errors, scores, worst
from tests.support.oracle import Oracle
from tests.support.torch_backend import ON_XLA, load_torch

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 19}
SHARING = MIXED | {"layer_types": 2 * MIXED["layer_types"], "num_hidden_layers": 4}
SHARING |= {"num_kv_shared_layers": 2, "head_dim": 16}
SHARING |= {"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 8}
TINY = {
    "gpt_oss": MIXED | {"num_local_experts": 4, "head_dim": 16},
    "mimo_v2_flash": MIXED
    | {"head_dim": 24, "v_head_dim": 16, "num_key_value_heads": 1, "n_routed_experts": 4}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "llama4_text": {"attention_chunk_size": 50, "no_rope_layers": [1, 0], "head_dim": 16}
    | {"floor_scale": 30, "attn_scale": 0.5, "num_local_experts": 2, "intermediate_size_mlp": 32},
    "gemma4_text": SHARING
    | {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
}
# What one token takes in the layers with a window, and in the others.
VALUES = {"gpt_oss": (64, 64), "mimo_v2_flash": (80, 40), "llama4_text": (64, 64)}
VALUES["gemma4_text"] = 64, 64
LACKED_BY_XLA = {
    "gpt_oss": "attention sinks",
    "mimo_v2_flash": "attention sinks",
    "llama4_text": "chunked attention",
}
POOLED = RequestedLimits(256, 0, 4096, 3, 64)


@pytest.mark.parametrize("family", TINY)
def test_each_kind_with_a_small_pool_for_its_windows(family, tmp_path):
    folder = make_tiny(tmp_path, family, **TINY[family])
    if ON_XLA and family in LACKED_BY_XLA:
        with pytest.raises(ModelError, match=LACKED_BY_XLA[family]):
            load_torch(folder)
        return
    backend = load_torch(folder, sizes=POOLED)
    capacity, (windowed, whole) = backend.capacity, VALUES[family]
    pool = capacity.total_tokens if ON_XLA else capacity.window_cache_tokens
    assert ON_XLA or 0 < pool < capacity.total_tokens / 2
    page = capacity.page_tokens
    values = windowed * (pool + page) + whole * (capacity.total_tokens + page)
    assert backend.cache_bytes == (4 * values, 0)
    by_case = errors(backend, Oracle(folder), TOKENS)
    assert max(by_case.values()) < 1e-3, by_case
