"""The tensor that takes a quantized parameter's place in one of transformers' modules."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils._pytree import tree_map_only

from arriero.backends.torch.quantization.joining import join_rows
from arriero.backends.torch.quantization.matrix import Matrix


class QuantizedWeight(Tensor):
    """This rank's part of a parameter, with the shape and type that it would have as floats.

    `linear` multiplies by it as it is. Any other operation gets a converted copy, so code that
    reads a weight directly is slow, but right.
    """

    parts: tuple[Matrix, ...]
    """Their outputs follow each other. There are several only if their formats differ."""
    transposed: bool
    """Whether the parameter is [experts, inputs, outputs]."""
    parameter: Tensor | None = None
    """What it replaced, without data. That shows how the whole is split over ranks."""
    on_kernels = False
    """If not, it is converted in plain torch, which is the kernels' reference."""

    def __new__(
        cls, parts: Sequence[Matrix], dtype: torch.dtype, stack: bool = False, flip: bool = False
    ) -> "QuantizedWeight":
        """`stack` gives it a first dimension of experts, and `flip` sets `transposed`."""
        first = parts[0]
        sizes = sum(part.outputs for part in parts), first.inputs
        shape = (*[first.experts] * stack, *(sizes[::-1] if flip else sizes))
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=first.codes.device)
        joined = join_rows(parts)
        self.parts, self.transposed = (joined,) if joined else tuple(parts), flip
        return self

    @property
    def held_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def values(self, expert: int = 0) -> Tensor:
        """[outputs, inputs]."""
        return _cat([part.values(expert, self.dtype) for part in self.parts], dim=0)

    def _converted(self) -> Tensor:
        if self.ndim == 2:
            return self.values()
        stack = torch.stack([self.values(expert) for expert in range(len(self))])
        return stack.mT.contiguous() if self.transposed else stack

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.on_kernels:
            return linear(x, self.values(), bias)
        from arriero.backends.torch.kernels import quantized_matmul

        rows = x.reshape(-1, x.shape[-1])
        y = _cat([quantized_matmul.linear(rows, part) for part in self.parts], dim=1)
        return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], y.shape[1])

    def by_expert(self, inputs: Tensor, chosen: Tensor, routing: Any) -> Tensor:
        """As `grouped_matmul`. `chosen` is each pair's expert."""
        if self.on_kernels:
            from arriero.backends.torch.kernels import quantized_matmul

            outputs = [quantized_matmul.grouped(inputs, p, chosen, routing) for p in self.parts]
            return _cat(outputs, dim=1)
        inputs = inputs.repeat_interleave(len(chosen) // len(inputs), dim=0)
        output = inputs.new_zeros((len(chosen), sum(part.outputs for part in self.parts)))
        for expert in chosen[chosen < len(self)].unique().tolist():
            output[chosen == expert] = linear(inputs[chosen == expert], self.values(expert))
        return output

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is linear and len(args) > 1 and isinstance(args[1], cls):
            return args[1]._linear(args[0], *args[2:], **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._converted, (args, kwargs or {}))
        return operation(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({[part.kind for part in self.parts]}, {list(self.shape)})"


def _cat(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def fused(weights: Sequence[Any]) -> QuantizedWeight:
    """The quantized weights of linear layers that have the same input, as one."""
    return QuantizedWeight([part for weight in weights for part in weight.parts], weights[0].dtype)


def as_declared(weight: Any) -> Any:
    """The parameter that transformers made, which has the whole shape and the placements."""
    return weight.parameter if isinstance(weight, QuantizedWeight) else weight


def quantized_weights(model: nn.Module) -> Iterator[tuple[str, QuantizedWeight]]:
    """They are plain attributes, so `parameters` does not list them."""
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, QuantizedWeight):
                yield f"{path}.{name}", value


def replace_parameter(module: Any, name: str, weight: QuantizedWeight) -> None:
    """In a linear layer, or in a module of experts."""
    from arriero.backends.torch.model.experts import use_own_experts

    weight.parameter = module._parameters.pop(name)
    vars(weight)["_is_hf_initialized"] = True
    setattr(module, name, weight)
    module._hf_quantized_needs_local_tp = True  # Its collectives must not hand it DTensors.
    if weight.ndim == 3:
        use_own_experts(module)
