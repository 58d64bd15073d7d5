"""MiMo-V2-Flash's FP8 keys and values, whose blocks run on from a head's keys into its values."""

import pytest
import torch

from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from tests.support.attention_kinds import KINDS
from tests.support.checkpoints import copy_with, edit_tensors, make_tiny
from tests.support.torch_backend import load_torch
from tests.torch_backend.test_kept_quantized import error_of, load_kept

HEADS, KEY, VALUE, BLOCK = 2, 24, 16, 16  # The real sizes, over 8.
SCHEME = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
STEM = "model.layers.1.self_attn."


def test_values_take_the_last_scale_of_their_heads_keys(tmp_path):
    sizes = {"num_key_value_heads": HEADS, "head_dim": KEY, "v_head_dim": VALUE}
    floats = make_tiny(tmp_path / "floats", "mimo_v2_flash", **KINDS["mimo_v2_flash"] | sizes)
    folder = copy_with(floats, tmp_path / "fp8", quantization_config=SCHEME)
    torch.manual_seed(0)
    codes = torch.randn(HEADS, KEY + VALUE, 64).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-6, 0, (HEADS, 3, 64 // BLOCK))
    spread = scales.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)

    def apart(joined, at, suffix="weight"):
        parts = zip("kv", joined.tensor_split([at], 1), strict=True)
        return {f"{STEM}{n}_proj.{suffix}": part.flatten(0, 1).clone() for n, part in parts}

    exact = apart(codes.float() * spread[:, : KEY + VALUE], KEY)
    stored = apart(codes, KEY) | apart(scales, 2, "weight_scale_inv")
    edit_tensors(floats, lambda tensors: tensors.update(exact))
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    assert error_of(load_torch(folder), floats) < 1e-3
    assert error_of(load_kept(folder), floats) < 1e-3

    edit_tensors(folder, lambda tensors: tensors.pop(f"{STEM}v_proj.weight_scale_inv"))
    with pytest.raises(ModelError, match="no layout that we know"):
        _ = open_checkpoint(str(folder), Cache(tmp_path / "cache")).facts
