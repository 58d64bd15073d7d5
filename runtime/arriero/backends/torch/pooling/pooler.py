"""The pooling and the head on the device. backends/pooling/pooler.py is the reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from arriero.model.pooling.config import PoolingMode
from arriero.model.pooling.weights import Dense


def pool(hidden: Tensor, first: Tensor, end: Tensor, mode: PoolingMode) -> Tensor:
    """From [inputs, tokens, hidden] to float32 [inputs, hidden], over positions first to end."""
    if mode in ("cls", "lasttoken"):
        inputs = torch.arange(len(hidden), device=hidden.device)
        return hidden[inputs, first if mode == "cls" else end - 1].float()
    positions = torch.arange(hidden.shape[1], device=hidden.device)
    pooled = ((positions >= first[:, None]) & (positions < end[:, None]))[..., None]
    if mode == "max":
        return hidden.where(pooled, -torch.inf).amax(1).float()
    weights = pooled * (positions[:, None] + 1.0 if mode == "weightedmean" else 1.0)
    # Not by the weights alone, as padding that attends to nothing may be NaN.
    sums, total = (hidden.where(pooled, 0) * weights).sum(1), weights.sum(1)
    return sums / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def head_on(device: torch.device, layers: Sequence[Dense]) -> torch.nn.Module:
    head = torch.nn.Sequential()
    for layer in layers:
        outputs, inputs = layer.weight.shape
        linear = torch.nn.Linear(inputs, outputs, layer.bias is not None, device="meta")
        linear.weight = torch.nn.Parameter(torch.tensor(layer.weight))
        if layer.bias is not None:
            linear.bias = torch.nn.Parameter(torch.tensor(layer.bias))
        head.append(linear)
        if layer.activation == "tanh":
            head.append(torch.nn.Tanh())
    return head.to(device)
