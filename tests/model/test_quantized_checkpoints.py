"""Quantized safetensors as whole checkpoints: their facts, their refusals and their conversion."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from arriero.errors import ModelError
from arriero.model.checkpoint import open_checkpoint
from arriero.model.conversion import writer
from arriero.model.facts import read_facts
from tests.support.checkpoints import (
    TOKENS,
    copy_with,
    distance,
    edit_json,
    edit_tensors,
    to_gguf,
    token_logprobs,
)
from tests.support.native_backend import load_native, load_native_pooling
from tests.support.numerics import scores, worst
from tests.support.oracle import Oracle
from tests.support.pooling import TEXTS, encode, make_embedder
from tests.support.quantized import EXAMPLES, compressed, quantize_checkpoint


def twins(source, folder, example):
    """A quantized checkpoint, and one in float32 with the same values."""
    exact = quantize_checkpoint(source, folder / "quantized" / "m", EXAMPLES[example])
    floats = shutil.copytree(source, folder / "floats" / "m")
    edit_tensors(floats, lambda stored: stored.update(exact))
    return folder / "quantized" / "m", floats


@pytest.mark.parametrize(
    ("example", "weight_type", "bits"),
    [
        ("fp8-block", "FP8", 8),
        ("modelopt-fp8", "FP8", 8),
        ("ct-w8a8", "W8A16", 8),
        ("ct-mixed", "W8A16", 5.6),
        ("ct-nvfp4", "NVFP4", 4),
        ("ct-mxfp4", "MXFP4", 4),
        ("awq", "AWQ", 4),
        ("gptq-act-order", "GPTQ", 4),
    ],
)
def test_facts_and_conversion(example, weight_type, bits, tiny, tmp_path, models, monkeypatch):
    monkeypatch.setattr(writer, "_BLOCK_WEIGHTS", 1500)  # Blocks that start inside a scale's.
    quantized, floats = twins(tiny, tmp_path, example)
    facts, plain = (read_facts(open_checkpoint(str(f), models)) for f in (quantized, floats))
    assert (facts.weight_type, facts.parameters) == (weight_type, plain.parameters)
    in_layers = facts.layers * facts.layer_parameters
    stored_bits = 8 * (facts.weight_bytes - (plain.weight_bytes - 4 * in_layers)) / in_layers
    assert bits < stored_bits < bits + 1.2
    ours, theirs = (to_gguf(each, each / "m.gguf").read_bytes() for each in (quantized, floats))
    assert ours == theirs


def test_it_is_served(tiny, tmp_path, models):
    quantized, floats = twins(tiny, tmp_path, "awq")
    oracle, backend = Oracle(floats), load_native(quantized, "F32")
    assert worst(*scores(backend, TOKENS[:20]), oracle.logprobs(TOKENS[:20])) < 0.02
    assert distance(token_logprobs(quantized, models, "F32"), oracle.token_logprobs(TOKENS)) < 0.03


def test_llamacpp_quantizes_it_again(tiny, tmp_path):
    quantized, floats = twins(tiny, tmp_path, "ct-mxfp4")  # Its values are exact in BF16.
    sizes = [to_gguf(each, each / "m.gguf", "Q4_0").stat().st_size for each in (quantized, floats)]
    assert sizes[0] == sizes[1]


def test_an_embedder(tmp_path):
    quantized, floats = twins(make_embedder(tmp_path / "source"), tmp_path, "ct-fp8-channel")
    inputs = encode(floats, TEXTS)
    ours, theirs = (load_native_pooling(each, "F32").pool(inputs) for each in (quantized, floats))
    assert ours == theirs


def test_a_tensors_parts_may_be_in_different_shards(tiny, tmp_path):
    quantized, floats = twins(tiny, tmp_path, "fp8-block")
    stored = safetensors.torch.load((quantized / "model.safetensors").read_bytes())
    shards = {name: f"{'scale' in name:d}.safetensors" for name in stored}
    for shard in set(shards.values()):
        own = {name: tensor for name, tensor in stored.items() if shards[name] == shard}
        safetensors.torch.save_file(own, quantized / shard)
    (quantized / "model.safetensors").unlink()
    edit_json(quantized / "model.safetensors.index.json", weight_map=shards)
    ours, theirs = (to_gguf(each, each / "m.gguf").read_bytes() for each in (quantized, floats))
    assert ours == theirs


@pytest.mark.parametrize(
    ("example", "file", "content"),
    [
        ("modelopt-fp8", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_the_scheme_may_be_in_a_file_of_its_own(example, file, content, tiny, tmp_path, models):
    quantized, _ = twins(tiny, tmp_path, example)
    expected = open_checkpoint(str(quantized), models).logical
    edit_json(quantized / "config.json", drop=["quantization_config"])
    with pytest.raises(ModelError, match=r"is (F8_E4M3|I32), but config\.json has no quantizat"):
        read_facts(open_checkpoint(str(quantized), models))
    (quantized / file).write_text(json.dumps(content))
    checkpoint = open_checkpoint(str(quantized), models)
    assert checkpoint.logical == expected
    assert quantized / file in checkpoint.fetch()


def test_such_a_file_means_nothing_beside_floats(tiny, tmp_path, models):
    folder = copy_with(tiny, tmp_path / "m")
    before = open_checkpoint(str(folder), models).fingerprint()
    (folder / "quantize_config.json").write_text('{"bits": 3}')
    checkpoint = open_checkpoint(str(folder), models)
    assert (checkpoint.facts.weight_type, checkpoint.fingerprint()) == ("F32", before)


def test_only_gptq_may_have_biases_that_the_model_lacks(tiny, tmp_path, models):
    bias = {"model.layers.0.mlp.up_proj.bias": torch.zeros(96)}
    gptq, awq = (twins(tiny, tmp_path / example, example)[0] for example in ("gptq", "awq"))
    for folder in (gptq, awq):
        edit_tensors(folder, lambda stored: stored.update(bias))
    assert open_checkpoint(str(gptq), models).facts.weight_type == "GPTQ"
    with pytest.raises(ModelError, match="unexpected tensor"):
        read_facts(open_checkpoint(str(awq), models))


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes"),
        ({"load_in_4bit": True}, "quantized with bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "quantized with another tool"),
        ("fp8", "quantized with another tool"),
        (EXAMPLES["awq"] | {"version": "GEMV"}, "AWQ's gemv layout"),
        (EXAMPLES["awq"] | {"bits": 8}, "8-bit AWQ"),
        (EXAMPLES["gptq"] | {"bits": 3}, "3-bit GPTQ"),
        (EXAMPLES["gptq"] | {"dynamic": {"+:.*": {"bits": 2}}}, "2-bit GPTQ"),
        (EXAMPLES["gptq"] | {"checkpoint_format": "marlin"}, "GPTQ's marlin layout"),
        (EXAMPLES["gptq"] | {"rotation": "hadamard"}, "rotated weights"),
        (EXAMPLES["gptq"] | {"group_size": "many"}, r"group_size in config\.json is wrong"),
        (EXAMPLES["fp8-block"] | {"weight_block_size": [0, 128]}, "weight_block_size.* is wrong"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        (compressed("marlin-24", num_bits=4), "compressed-tensors' marlin-24"),
        (compressed("pack-quantized", num_bits=3), "3-bit compressed-tensors"),
        (EXAMPLES["ct-w8a8"] | {"sparsity_config": {"format": "sparse-bitmask"}}, "mask sparsity"),
        (EXAMPLES["ct-w4a16"] | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
    ],
)
def test_other_methods_are_refused_from_the_config(quantization, message, tiny, tmp_path, models):
    folder = copy_with(tiny, tmp_path / "m", quantization_config=quantization)
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(ModelError, match=message):
        open_checkpoint(str(folder), models)
