"""Fuses projections and swaps in faster norms, inside transformers' own modules."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from arriero.backends.torch.quantization.weight import QuantizedWeight, fused

# Families whose norms scale by `weight`, and not by `1 + weight` as Gemma's do.
PLAIN_NORMS = {"llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe"}
# Families that never read a projection's weight directly, and accept outputs with any strides.
FAMILIES = PLAIN_NORMS | {"gemma", "gemma2", "gemma3_text"}
_FUSED_NAMES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_USUAL_ROWS = 8  # The batch size for which oneDNN picks a weight layout.


class _Projection(nn.Module):
    """One or more linear layers with the same input, as one matrix."""

    def __init__(self, members: list[nn.Linear], packed: bool) -> None:
        super().__init__()
        weights = [local(member.weight) for member in members]
        biases = [local(member.bias) for member in members if member.bias is not None]
        self.sizes = [len(weight) for weight in weights]
        self._packed = packed and not any(map(_is_quantized, members))
        self.bias = nn.Buffer(torch.cat(biases)) if biases else None
        self.weight: Tensor
        if all(map(_is_quantized, members)):
            self.weight = fused(weights)
        elif any(map(_is_quantized, members)):  # The checkpoint left some of them as floats.
            self._members = nn.ModuleList(map(_alone, members))
        else:
            weight = torch.cat(weights)
            if packed:
                weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
            self.weight = nn.Buffer(weight)

    def forward(self, x: Tensor) -> Tensor:
        if "_members" in self._modules:
            return torch.cat([member(x) for member in self._members], dim=-1)
        if not self._packed:
            return linear(x, self.weight, self.bias)
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return y


class _FusedMember(nn.Module):
    """One member of a fused projection. The first one called computes the outputs of all."""

    def __init__(self, whole: _Projection, number: int, waiting: dict[int, Any]) -> None:
        super().__init__()
        self.whole, self.number, self._waiting = whole, number, waiting

    def forward(self, x: Tensor) -> Tensor:
        waiting = self._waiting
        if self.number not in waiting or waiting[self.number][0] is not x:
            for number, output in enumerate(self.whole(x).split(self.whole.sizes, dim=-1)):
                waiting[number] = x, output
        own: Tensor = waiting.pop(self.number)[1]
        return own


def _is_quantized(layer: nn.Linear) -> bool:
    return isinstance(layer.weight, QuantizedWeight)


def _alone(layer: nn.Linear) -> _Projection:
    return _Projection([layer], packed=False)


def _is_split(weight: Tensor) -> bool:
    return hasattr(weight, "to_local")


def local(weight: Any) -> Tensor:
    """This rank's part of a weight. A column-parallel part needs nothing from other ranks."""
    own: Tensor = weight.to_local() if _is_split(weight) else weight
    return own


@torch.no_grad()
def fuse(model: Any, norms: bool, packed: bool) -> None:
    """Fuses in place. `norms` swaps in torch's RMSNorm; `packed` uses oneDNN's CPU layout."""
    family = model.config.model_type
    if family not in FAMILIES:
        return
    # By name, so that each replaced weight is freed before the next is copied.
    for path in [path for path, _ in model.named_modules()]:
        parent = model.get_submodule(path)
        for names in _FUSED_NAMES:
            if all(type(getattr(parent, name, None)) is nn.Linear for name in names):
                whole = _Projection([getattr(parent, name) for name in names], packed)
                waiting: dict[int, Any] = {}
                for number, name in enumerate(names):
                    # A split layer refers to itself, so it would stay until a full collection.
                    del getattr(parent, name).weight
                    setattr(parent, name, _FusedMember(whole, number, waiting))
        for name, old in list(parent.named_children()):
            is_plain = type(old) is nn.Linear and not (_is_split(old.weight) or _is_quantized(old))
            if packed and is_plain:
                setattr(parent, name, _Projection([old], packed))
            elif norms and family in PLAIN_NORMS and type(old).__name__.endswith("RMSNorm"):
                new = nn.RMSNorm(len(old.weight), old.variance_epsilon, device="meta")
                new.weight = old.weight
                setattr(parent, name, new)
