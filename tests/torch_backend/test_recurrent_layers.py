"""Each family's recurrent layer against transformers' own, and its size against the plan's."""

import pytest
import torch

from arriero.backends.contract import Capacity
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.layers.base import StepContext
from arriero.backends.torch.layers.registry import cached_layers
from arriero.model.architectures import recurrent_state
from tests.support.recurrent import HYBRIDS, hybrid_config, step_of, tiny_hybrid

DEVICE = Device()
SHAPES = DEVICE.shapes(Capacity(3, 128, 512, 256, 256, 16, recurrent=True))
# Steps of (text, source row, target row, start, end). Text 2 shares 5 tokens with text 0.
STEPS = [
    [(0, 1, 1, 0, 5), (1, 2, 2, 0, 1)],
    [(1, 2, 2, 1, 3), (2, 1, 3, 5, 6)],
    [(2, 3, 3, 6, 7), (0, 1, 1, 5, 76), (1, 2, 2, 3, 4)],
    [(1, 2, 2, 4, 80), (0, 1, 1, 76, 77), (2, 3, 3, 7, 20)],
    [(2, 1, 1, 0, 9)],
]
VARIANTS = {
    "falcon_h1": [{"mamba_d_ssm": None, "mamba_rms_norm": True, "mamba_proj_bias": True}],
    "olmo_hybrid": [{"linear_key_head_dim": None, "linear_allow_neg_eigval": False}],
    "nemotron_h": [{"layers_block_type": ["mamba", "attention", "mamba"], "mamba_d_conv": 2}],
}
CONFIGS = [
    hybrid_config(family, **changes)
    for family in HYBRIDS
    for changes in [{}, *VARIANTS.get(family, [])]
]
every_config = pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config["model_type"])


def worst_error(layer, dtype=torch.float32, between_steps=lambda pools: None):
    """Relative to the largest output."""
    texts = torch.randn(3, 80, 32, generator=torch.Generator().manual_seed(0))
    texts[2, :5] = texts[0, :5]
    expected = layer.module(texts)
    layer.module.to(dtype)
    pools, errors = layer.new_cache(SHAPES, DEVICE, dtype), []
    for pool in pools:
        pool.fill_(torch.nan)
    for chunks in STEPS:
        step = StepContext(step_of([chunk[1:] for chunk in chunks]), SHAPES, DEVICE)
        hidden, wanted = (
            torch.cat([each[text, start:end] for text, *_, start, end in chunks])[None]
            for each in (texts, expected)
        )
        output = layer.forward(step, pools, hidden_states=hidden.to(dtype), cache=None)
        assert (output.dtype, output.shape) == (dtype, wanted.shape)
        errors.append((output - wanted).abs().max())
        between_steps(pools)
    return torch.stack(errors).max() / expected.abs().max()


def test_each_served_family_is_tested():
    assert set(HYBRIDS) == set(recurrent_state.RECURRENT_FAMILIES)


@every_config
def test_a_layer_gives_transformers_numbers_chunked_batched_and_after_a_share(config):
    layer = cached_layers(tiny_hybrid(config))[0]
    assert worst_error(layer) < 2e-5
    assert worst_error(layer, between_steps=lambda pools: pools[-1].zero_()) > 0.05
    assert worst_error(layer, torch.bfloat16) < 0.04


@every_config
def test_the_config_alone_gives_the_layers_and_their_state(config):
    model = tiny_hybrid(config)
    layers = cached_layers(model)
    pools = [pool for layer in layers for pool in layer.new_cache(SHAPES, DEVICE, torch.bfloat16)]
    assert recurrent_state.state_bytes(config) == sum(pool[0].nbytes for pool in pools)
    assert recurrent_state.state_bytes(config) == sum(layer.state_bytes for layer in layers)
    assert recurrent_state.layer_count(config) == len(model.model.layers)
    attending = [m.layer_idx for m in model.modules() if type(m).__name__.endswith("Attention")]
    assert recurrent_state.attention_layers(config) == attending
