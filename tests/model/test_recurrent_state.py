"""A hybrid model's layers from config.json. tests/torch_backend compares them with real ones."""

import pytest
import transformers

from arriero.errors import ModelError
from arriero.model.architectures import recurrent_state

# What a config needs beyond its defaults to have both kinds of layers.
NEEDED = {
    "bamba": {"attn_layer_indices": [9, 18]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
}


def read(config):
    return recurrent_state.attention_layers(config), recurrent_state.state_bytes(config)


@pytest.mark.parametrize("family", recurrent_state.RECURRENT_FAMILIES)
def test_the_defaults_are_transformers(family):
    bare = {"model_type": family} | NEEDED.get(family, {})
    assert read(bare) == read(transformers.AutoConfig.for_model(**bare).to_dict())


def test_a_family_with_only_attention_has_no_state():
    config = {"model_type": "granitemoehybrid", "num_hidden_layers": 2}
    assert read(config | {"layer_types": ["attention"] * 2}) == ([0, 1], 0)


@pytest.mark.parametrize(
    ("family", "values", "words"),
    [
        ("qwen3_next", {"linear_key_head_dim": "128"}, "linear_key_head_dim .* positive integer"),
        ("qwen3_next", {"full_attention_interval": 0}, "full_attention_interval"),
        ("qwen3_next", {"num_hidden_layers": 10**12}, "at most 512"),
        ("qwen3_next", {"layer_types": ["full_attention"]}, "a list of 48 layers"),
        ("qwen3_next", {"linear_num_value_heads": 24}, "linear_num_value_heads .* multiple of"),
        ("nemotron_h", {"n_groups": 3}, "mamba_num_heads .* multiple of"),
        ("nemotron_h", {"hybrid_override_pattern": "M*?"}, "hybrid_override_pattern"),
        ("nemotron_h", {"layers_block_type": [["mamba"]]}, "layers_block_type"),
        ("nemotron_h", {"hybrid_override_pattern": "M-M-"}, "no attention layer"),
        ("bamba", {"attn_layer_indices": 3}, "a list of layer indices"),
    ],
)
def test_a_wrong_value_is_named(family, values, words):
    with pytest.raises(ModelError, match=words):
        read({"model_type": family} | values)
