"""The kernels for quantized weights, against products with those weights' values."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear

from arriero.backends.torch.kernels import quantized_matmul
from arriero.backends.torch.kernels.grouped_matmul import sort_by_expert
from arriero.backends.torch.quantization import kernel_check
from arriero.backends.torch.quantization.weight import (
    QuantizedWeight,
    quantized_weights,
    replace_parameter,
)
from arriero.errors import ModelError
from tests.support.quantized_matrices import FORMATS, random_experts, random_matrix
from tests.support.triton_device import DEVICE, DTYPES, ON_GPU, assert_close, needs_gpu, normal
from tests.torch_backend.test_model_kernels import EXPERTS, assert_same_logits, tiny  # noqa: F401

NARROW = DTYPES[-1]


def check_linear(name, tokens, outputs, inputs, dtype=NARROW):
    matrix, values = random_matrix(name, outputs, inputs, DEVICE)
    x = normal(tokens, inputs, dtype=dtype)
    assert_close(quantized_matmul.linear(x, matrix), x.float() @ values.to(dtype).float().T)


def check_experts(name, tokens, experts, outputs, inputs):
    matrix, values = random_experts(name, experts, outputs, inputs, DEVICE)
    x = normal(tokens, inputs, dtype=NARROW)
    chosen = normal(tokens, experts + 1, dtype=torch.float32).topk(2).indices
    expected = x.new_zeros((tokens, 2, outputs), dtype=torch.float32)  # For another rank's.
    for expert, weights in enumerate(values):
        rows = (chosen == expert).any(1)
        expected[chosen == expert] = x[rows].float() @ weights.to(NARROW).float().T
    actual = quantized_matmul.grouped(x, matrix, chosen.flatten(), sort_by_expert(chosen, experts))
    assert_close(actual, expected.flatten(0, 1))


@pytest.mark.parametrize("name", FORMATS)
def test_each_weight_has_exactly_its_value(name, monkeypatch):
    """In plain torch, and as written for cuBLAS in two turns. The sides end inside blocks."""
    monkeypatch.setattr(quantized_matmul, "FUSED_TOKENS", 0)
    monkeypatch.setattr(quantized_matmul, "WORKSPACE_BYTES", 1)
    outputs = 260 if name == "fp8-block" else 20
    matrix, values = random_matrix(name, outputs, 161, DEVICE)
    assert matrix.values(0, torch.float32).equal(values)
    identity = torch.eye(161, device=DEVICE, dtype=NARROW)
    assert quantized_matmul.linear(identity, matrix).T.equal(values.to(NARROW))


def test_fp8_in_the_other_way(monkeypatch):
    """The interpreter has a float8 type too, and any card can decode the bits."""
    monkeypatch.setattr(quantized_matmul, "has_float8", lambda _: not ON_GPU)
    check_linear("fp8-channel", 3, 16, 128)


@pytest.mark.parametrize("name", FORMATS)
def test_a_decode_step_whose_inputs_are_split(name):
    check_linear(name, 3, 40, 600)


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "dtype"),
    [(1, 64, 256, NARROW), (70, 72, 128, NARROW), (130, 136, 64, NARROW), (17, 8, 64, DTYPES[0])],
)
def test_each_tile(tokens, outputs, inputs, dtype):
    check_linear("awq", tokens, outputs, inputs, dtype)


@pytest.mark.parametrize(
    ("name", "tokens"), [("fp8-block", 3), ("mxfp4", 40), ("nvfp4", 3), ("act-order-cut", 3)]
)
def test_experts(name, tokens):
    check_experts(name, tokens, 3, 40, 160)


def test_a_start_refuses_a_kernel_that_is_wrong(monkeypatch):
    layer = torch.nn.Linear(64, 16, bias=False, device="meta")
    matrix, values = random_matrix("awq", 16, 64, DEVICE)
    replace_parameter(layer, "weight", QuantizedWeight([matrix], NARROW))
    model, x = torch.nn.ModuleDict({"up": layer}), normal(2, 64, dtype=NARROW)
    kernel_check.use_quantized_kernels(model, check=True)
    assert_close(layer(x), linear(x, values.to(NARROW)))

    right = quantized_matmul.linear
    monkeypatch.setattr(quantized_matmul, "linear", lambda x, m: right(x, replace(m, zeros=None)))
    with pytest.raises(ModelError, match=r"The kernel for up\.weight is .* off"):
        kernel_check.use_quantized_kernels(model, check=True)


@needs_gpu
@pytest.mark.parametrize("name", ["fp8-block", "awq", "mxfp4"])
def test_a_real_layer_at_each_size_of_step(name):
    for tokens in quantized_matmul.TOKEN_COUNTS:
        check_linear(name, tokens, 20480, 8192)


@needs_gpu
@pytest.mark.parametrize("tokens", [5, 300, 2000])
def test_gpt_oss_experts(tokens):
    check_experts("mxfp4", tokens, 8, 5760, 2880)


@needs_gpu
def test_an_expert_beyond_two_gigabytes():
    one, values = random_matrix("fp8-block", 4096, 7168, DEVICE)
    stack = replace(one, codes=one.codes.repeat(80, 1, 1), scales=one.scales.repeat(80, 1, 1))
    stack.codes[:-1] = 0
    x, chosen = normal(1, 7168, dtype=NARROW), torch.tensor([79], device=DEVICE)
    actual = quantized_matmul.grouped(x, stack, chosen, sort_by_expert(chosen, 80))
    assert_close(actual, x.float() @ values.to(NARROW).float().T)


def test_fused_layers_on_quantized_weights(assert_same_logits):  # noqa: F811
    model = tiny("qwen3_moe", **EXPERTS)
    for seed, (target, old) in enumerate(list(model.named_parameters())):
        if "_proj" in target:
            matrix, _ = random_experts("awq", *[1, *old.shape][-3:], DEVICE, 10 * seed)
            path, _, name = target.rpartition(".")
            weight = QuantizedWeight([matrix], old.dtype, stack=old.ndim == 3)
            replace_parameter(model.get_submodule(path), name, weight)
    assert_same_logits(model)
    assert [weight.on_kernels for _, weight in quantized_weights(model)] == 4 * [True]


def test_llama_4s_float_experts_get_only_their_own_tokens(assert_same_logits):  # noqa: F811
    model = tiny("llama4_text", num_local_experts=4, num_experts_per_tok=2)
    assert_same_logits(model)
    assert "forward" in vars(model.model.layers[0].feed_forward)
