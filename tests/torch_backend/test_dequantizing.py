"""Quantized safetensors, converted to floats as transformers loads them."""

import itertools

import pytest
import torch

from arriero.backends.torch.model.pretrained import Pretrained
from arriero.backends.torch.quantization import dequantizing
from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from tests.support.checkpoints import TOKENS, copy_with, edit_tensors, make_tiny
from tests.support.numerics import scores, worst
from tests.support.oracle import Oracle
from tests.support.quantized import EXAMPLES, quantize_checkpoint
from tests.support.torch_backend import load_torch

SIZES = {"num_hidden_layers": 1, "head_dim": 16, "num_experts_per_tok": 2}
EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 64},
}


def twins(folder, family, example):
    """A quantized checkpoint, and one in float32 with the same values."""
    source = make_tiny(folder / "source", family, **SIZES | EXPERTS[family])
    exact = quantize_checkpoint(source, folder / "quantized", EXAMPLES[example])
    floats = copy_with(source, folder / "floats")
    edit_tensors(floats, lambda stored: stored.update(exact))
    return folder / "quantized", floats


@pytest.mark.parametrize(
    ("family", "example"),
    [
        ("qwen3_moe", "gptq-act-order"),  # transformers merges its experts.
        ("gpt_oss", "mxfp4"),
        ("llama4_text", "fp8-ue8m0"),  # One tensor for all experts.
        ("llama4_text", "ct-w4a16"),  # Three for each, which we merge.
    ],
)
def test_the_model_has_the_exact_weights(family, example, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dequantizing, "_BLOCK_WEIGHTS", 1500)
    quantized, floats = twins(tmp_path, family, example)
    checkpoint = open_checkpoint(str(quantized), Cache())
    assert checkpoint.facts.is_quantized
    ours, theirs = Pretrained(checkpoint).load("BF16"), Oracle(floats).model.bfloat16()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert "not part of the model" not in caplog.text


@pytest.mark.parametrize(("family", "example"), [("gpt_oss", "mxfp4"), ("llama4_text", "awq")])
def test_a_rank_can_read_any_part_of_the_experts(family, example, tmp_path):
    checkpoint = open_checkpoint(str(twins(tmp_path, family, example)[0]), Cache())
    tensors = dequantizing.dequantized(checkpoint, checkpoint.stored, torch.float32)
    [lazy] = [each for name, each in tensors.items() if name.endswith("experts.gate_up_proj")]
    whole = lazy[...]
    assert list(whole.shape) == lazy.get_shape() == [4, 64, 192]
    spans = slice(None), slice(1, 3), slice(0, 0), slice(50, 130), slice(100, 192)
    for index in itertools.product(spans, repeat=3):
        assert torch.equal(lazy[index], whole[index])


def test_a_missing_expert_is_named(tmp_path):
    quantized, _ = twins(tmp_path, "llama4_text", "ct-fp8-channel")
    name = "model.layers.0.feed_forward.experts.2.up_proj.weight"
    edit_tensors(quantized, lambda stored: [stored.pop(name), stored.pop(f"{name}_scale")])
    with pytest.raises(ModelError, match=f"lacks the tensor {name}"):
        Pretrained(open_checkpoint(str(quantized), Cache())).load("F32")


def test_two_ranks(tmp_path):
    """The scheme is in a file of its own, which the worker needs too."""
    quantized, floats = twins(tmp_path, "qwen3_moe", "gptq-act-order")
    (quantized / "config.json").write_bytes((floats / "config.json").read_bytes())
    (quantized / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    backend = load_torch(quantized, ranks=2)
    try:
        assert worst(*scores(backend, TOKENS[:9]), Oracle(floats).logprobs(TOKENS[:9])) < 1e-3
    finally:
        backend.close()
