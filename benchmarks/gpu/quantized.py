"""Checks a model whose weights stay quantized, and times the kernels beside cuBLAS."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear

from arriero.backends.torch.quantization.weight import QuantizedWeight, replace_parameter
from benchmarks.gpu import greedy
from benchmarks.gpu.run import Run
from tests.support.quantized_matrices import random_experts, random_matrix

_FORMATS = {"o_proj": "fp8-block", "self_attn": "awq", "experts": "mxfp4"}  # The first that fits.
_GATE_UP, _TOY_GATE_UP = (28672, 8192), (64, 128)  # Llama 3.1 70B's, on one of two GPUs.
_TOKENS = (1, 64, 256, 2048)
_REPEATS = 20


def check(run: Run) -> None:
    greedy.check_experts(run, _quantize)
    for name in ("fp8-channel", "awq"):
        _measure(run, name)


def _quantize(model: Any, references: tuple[Any, ...]) -> None:
    """Gives the model random quantized weights, and the references their values."""
    for seed, (target, old) in enumerate(list(model.named_parameters())):
        name = next((name for word, name in _FORMATS.items() if word in target), None)
        if name and old.ndim > 1:
            matrix, values = random_experts(name, *[1, *old.shape][-3:], old.device, 100 * seed)
            for reference in references:
                reference.get_parameter(target).copy_(values.view(old.shape))
            path, _, last = target.rpartition(".")
            weight = QuantizedWeight([matrix], old.dtype, stack=old.ndim == 3)
            replace_parameter(model.get_submodule(path), last, weight)


def _measure(run: Run, name: str) -> None:
    device = run.device().target
    matrix, values = random_matrix(name, *(_TOY_GATE_UP if run.toy else _GATE_UP), device)
    weights = QuantizedWeight([matrix], torch.bfloat16), values.bfloat16()
    weights[0].on_kernels = device.type == "cuda"
    ours, floats = [], []
    for tokens in _TOKENS:
        x = torch.randn(tokens, matrix.inputs, device=device, dtype=torch.bfloat16)
        ours.append(_microseconds(partial(linear, x, weights[0])))
        floats.append(_microseconds(partial(linear, x, weights[1])))
    run.figure(
        f"A {matrix.outputs} x {matrix.inputs} layer in {name}, for {_TOKENS} tokens",
        f"{ours} microseconds; in bfloat16, {floats}",
        microseconds=ours,
        bfloat16_microseconds=floats,
    )


def _microseconds(product: Callable[[], torch.Tensor]) -> int:
    product()[0, 0].item()  # Compiles, and waits for the GPU.
    start = time.perf_counter()
    for _ in range(_REPEATS):
        result = product()
    result[0, 0].item()
    return round((time.perf_counter() - start) / _REPEATS * 1e6)
