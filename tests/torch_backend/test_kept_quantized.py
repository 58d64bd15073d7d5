"""Weights that stay quantized, as on a GPU, but on the CPU: loading, splitting, fusing and LoRA."""

import copy
import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from arriero.backends.torch import loader
from arriero.backends.torch.quantization.weight import quantized_weights
from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from tests.support.checkpoints import TOKENS, make_tiny
from tests.support.jax_backend import PROGRAMS, SMALL
from tests.support.numerics import scores, worst
from tests.support.oracle import Oracle
from tests.support.paged_lora import RANKS, MergedOracle, lora_errors
from tests.support.plans import cpu_plan
from tests.support.quantized import EXAMPLES, quantize_checkpoint
from tests.support.torch_backend import device

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
LLAMA4 = EXPERTS | {"intermediate_size_mlp": 96, "num_experts_per_tok": 1}


def quantized_pair(folder, scheme, family="llama", **config):
    """A quantized checkpoint, and a float one with the same values."""
    floats = make_tiny(folder / "floats", family, **config)
    exact = quantize_checkpoint(floats, folder / "quantized", scheme)
    safetensors.torch.save_file(exact, floats / "model.safetensors", metadata={"format": "pt"})
    return folder / "quantized", floats


def load_kept(folder, ranks=None, lora_ranks=0):
    """Planning offers this only on a GPU."""
    checkpoint = open_checkpoint(str(folder), Cache(PROGRAMS))
    options = {"num_shard": ranks, "max_total_lora_rank": lora_ranks}
    plan = cpu_plan(checkpoint, "torch", "F32", SMALL, **options)
    plan = replace(plan, served=plan.source)
    return loader.load(
        checkpoint, Cache(PROGRAMS), plan, copy.copy(device()), loader.TorchSettings()
    )


@pytest.fixture
def loaded(monkeypatch):
    """Gets this rank's model."""
    models, serve = [], loader.serve
    monkeypatch.setattr(loader, "serve", lambda *all: models.append(all[0]) or serve(*all))
    return models


def float_matrices(model):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    large = (n for n, t in tensors if ".layers." in n and t.ndim > 1 and t.numel() > 1024)
    return sorted(large)


def held_share(model, folder):
    """What the rank's quantized weights take, over what the checkpoint's do."""
    tensors = open_checkpoint(str(folder), Cache(PROGRAMS)).logical.values()
    stored = sum(each.nbytes for each in tensors if hasattr(each, "codes"))
    return sum(weight.held_bytes for _, weight in quantized_weights(model)) / stored


def error_of(backend, floats):
    return worst(*scores(backend, TOKENS[:20], stride=13), Oracle(floats).logprobs(TOKENS[:20]))


@pytest.mark.parametrize(
    ("scheme", "family", "config"),
    [
        ("awq", "qwen2", {}),
        ("ct-fp8-tensor", "llama", {}),
        ("modelopt-nvfp4", "mixtral", EXPERTS),
        ("gptq-act-order", "mixtral", EXPERTS),
        ("ct-fp8-channel", "llama4_text", LLAMA4),
    ],
)
def test_no_matrix_becomes_floats(scheme, family, config, loaded, tmp_path):
    folder, floats = quantized_pair(tmp_path, EXAMPLES[scheme], family, **config)
    backend = load_kept(folder)
    assert not float_matrices(loaded[0])
    assert 0.9 < held_share(loaded[0], folder) < 1.15
    shutil.rmtree(folder)
    assert error_of(backend, floats) < 1e-3


def test_only_gpt_oss_experts_are_quantized(loaded, tmp_path):
    folder, floats = quantized_pair(tmp_path, EXAMPLES["mxfp4"], "gpt_oss", **EXPERTS)
    assert error_of(load_kept(folder), floats) < 1e-3
    assert held_share(loaded[0], folder) == 1


def test_projections_in_several_formats_are_fused_and_take_adapters(loaded, tmp_path):
    scheme = EXAMPLES["ct-mixed"] | {"ignore": ["lm_head", "re:.*0.self_attn.k_proj"]}
    attention, mlp = scheme["config_groups"].values()
    groups = {"a": attention | {"targets": ["re:.*(attn|up_proj).*"]}, "b": mlp}
    folder, floats = quantized_pair(tmp_path, scheme | {"config_groups": groups})
    backend, oracle = load_kept(folder, lora_ranks=RANKS), MergedOracle(floats)
    assert len(float_matrices(loaded[0])) == 1
    assert max((errors := lora_errors(backend, oracle.adapters, oracle)).values()) < 1e-3, errors


def test_two_ranks_with_act_order_a_copied_kv_head_and_adapters(loaded, tmp_path):
    config = {"num_key_value_heads": 1, "attention_bias": True}
    folder, floats = quantized_pair(tmp_path, EXAMPLES["gptq-act-order"], **config)
    backend, oracle = load_kept(folder, ranks=2, lora_ranks=RANKS), MergedOracle(floats)
    try:
        errors = lora_errors(backend, oracle.adapters, oracle)
    finally:
        backend.close()
    assert max(errors.values()) < 1e-3, errors
    assert not float_matrices(loaded[0])


def test_two_ranks_cut_blocks_of_scales_and_share_out_experts(loaded, tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    scheme = EXAMPLES["fp8-ue8m0"]
    folder, floats = quantized_pair(tmp_path, scheme, "qwen3_moe", mlp_only_layers=[0], **sizes)
    backend = load_kept(folder, ranks=2)
    try:
        assert error_of(backend, floats) < 1e-3
    finally:
        backend.close()
    assert 0.5 <= held_share(loaded[0], folder) < 0.52


def test_code_that_reads_a_weight_gets_its_values(loaded, tmp_path):
    folder, floats = quantized_pair(tmp_path, EXAMPLES["awq"])
    load_kept(folder)
    actual, expected = (m.model.layers[0].mlp.down_proj for m in (*loaded, Oracle(floats).model))
    assert torch.equal(actual.weight.T[3:], expected.weight.T[3:])


def test_weights_of_another_shape_are_refused(tmp_path):
    folder, _ = quantized_pair(tmp_path, EXAMPLES["fp8-ue8m0"], "mixtral", **EXPERTS)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('diate_size": 96', 'diate_size": 64'))
    with pytest.raises(ModelError, match="shape"):
        load_kept(folder)
