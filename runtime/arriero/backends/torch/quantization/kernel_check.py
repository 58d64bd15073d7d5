"""Moves a model's quantized weights to the kernels, after checking those on this very device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from arriero.backends.torch.kernels.grouped_matmul import sort_by_expert
from arriero.backends.torch.kernels.quantized_matmul import TOKEN_COUNTS
from arriero.backends.torch.quantization.weight import QuantizedWeight, quantized_weights
from arriero.errors import ModelError, Setting

_TOLERANCE_IN_EPS = 4  # Of the largest output. Both sides round each weight alike.
_LEAST_TOLERANCE = 1e-4
# Of a stack. Enough rows for all would take gigabytes, and the self-check covers them: its
# reference is computed before the kernels are in use.
_EXPERTS = 2


def use_quantized_kernels(model: Any, check: bool) -> None:
    """`check` compares one weight of each layout with plain torch, as layouts are compiled."""
    checked = set()
    for name, weight in quantized_weights(model):
        if check and (layout := _layout(weight)) not in checked:
            checked.add(layout)
            _check(name, weight)
        weight.on_kernels = True


def _layout(weight: QuantizedWeight) -> tuple[Any, ...]:
    fields = (value for part in weight.parts for value in vars(part).values())
    return tuple((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in fields)


def _check(name: str, weight: QuantizedWeight) -> None:
    if weight.ndim == 3:
        parts = [part.first_experts(_EXPERTS) for part in weight.parts]
        weight = QuantizedWeight(parts, weight.dtype, stack=True)
    tolerance = max(_LEAST_TOLERANCE, _TOLERANCE_IN_EPS * torch.finfo(weight.dtype).eps)
    for tokens in TOKEN_COUNTS:
        product = _product(weight, tokens)
        weight.on_kernels = False
        expected = product()
        if not expected.isfinite().all():
            raise ModelError(
                f"{name} has weights that are not finite; use an undamaged checkpoint."
            )
        weight.on_kernels = True
        error, largest = float((product() - expected).abs().max()), float(expected.abs().max())
        if not error <= tolerance * largest:
            raise ModelError(
                f"The kernel for {name} is {error:.2g} off in {largest:.2g} on this device; set ",
                Setting("dtype", "bfloat16"),
                " to convert the weights at load, or use a GGUF file.",
            )


def _product(weight: QuantizedWeight, tokens: int) -> Callable[[], Tensor]:
    """With `tokens` rows for each expert."""
    experts, inputs, device = weight.parts[0].experts, weight.parts[0].inputs, weight.device
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(tokens * experts, inputs, generator=generator, device=device).to(weight.dtype)
    if weight.ndim == 2:
        return partial(linear, x, weight)
    chosen = torch.arange(len(x), device=device) % (experts + 1)  # The last is another rank's.
    return partial(weight.by_expert, x, chosen, sort_by_expert(chosen, experts))
