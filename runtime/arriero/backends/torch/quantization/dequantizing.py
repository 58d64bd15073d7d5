"""A quantized checkpoint as float tensors that are computed only when transformers reads them.

They stand in for safetensors' slices. So transformers renames, merges and shards them as it does
those of a float checkpoint, and a rank computes only its own part.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from arriero.errors import ModelError
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.quantization.reader import TensorReader
from arriero.model.quantization.tensor import QuantizedTensor

_BLOCK_WEIGHTS = 1 << 20  # Converted at a time, so that no large tensor is ever whole in float32.
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
# Quantizers store these families' experts one by one, and transformers merges them only for others.
# True where its matrices are [inputs, outputs].
_FUSED_HERE = {"llama4_text": True, "gemma4_text": False}


class _Lazy(ABC):
    shape: tuple[int, ...]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        """`index` is `...`, or slices with no step."""
        given = () if index is ... else index if isinstance(index, tuple) else (index,)
        slices = (*given, *[slice(None)] * (len(self.shape) - len(given)))
        return self._read(*(range(n)[each] for n, each in zip(self.shape, slices, strict=True)))

    @abstractmethod
    def _read(self, *spans: range) -> Tensor: ...


class Dequantized(_Lazy):
    def __init__(
        self, tensor: QuantizedTensor, fetch: Callable[[str], Path], dtype: torch.dtype
    ) -> None:
        self.tensor, self.shape = tensor, tensor.shape
        self._fetch, self._dtype = fetch, dtype

    def reader(self) -> TensorReader:
        return TensorReader(self.tensor, self._fetch)

    def _read(self, *spans: range) -> Tensor:
        result = torch.empty([len(span) for span in spans], dtype=self._dtype, device="cpu")
        if not result.numel():
            return result
        matrices, (rows, columns) = result.view(-1, *result.shape[-2:]), spans[-2:]
        if self.tensor.transposed:
            matrices, rows, columns = matrices.mT, columns, rows
        reader, step = self.reader(), max(1, _BLOCK_WEIGHTS // len(columns))
        for index, matrix in zip(spans[0] if len(spans) == 3 else [0], matrices, strict=True):
            for first in range(0, len(rows), step):
                part = reader.matrix(index, _slice(rows[first : first + step]), _slice(columns))
                matrix[first : first + step] = torch.from_numpy(part.dequantize())
        return result


class FusedExperts(_Lazy):
    """One tensor for the experts of a layer. `experts` has each one's [gate, up] or [down]."""

    def __init__(self, experts: list[list[Any]], transposed: bool) -> None:
        self.experts, self.transposed = experts, transposed
        rows, columns = experts[0][0].get_shape()
        rows *= len(experts[0])
        self.shape = (len(experts), *((columns, rows) if transposed else (rows, columns)))

    def _read(self, *spans: range) -> Tensor:
        experts, (rows, columns) = spans[0], spans[:0:-1] if self.transposed else spans[1:]
        result = None
        for place, index in enumerate(experts):
            height = self.experts[index][0].get_shape()[0]
            pieces = [
                part[max(0, rows.start - top) : max(0, rows.stop - top), _slice(columns)]
                for top, part in zip((0, height), self.experts[index], strict=False)
            ]
            matrix = torch.cat(pieces)
            if result is None:
                result = matrix.new_empty([len(span) for span in spans])
            result[place] = matrix.T if self.transposed else matrix
        return torch.empty([len(span) for span in spans]) if result is None else result


def dequantized(
    checkpoint: SafetensorsCheckpoint, slices: Mapping[str, Any], dtype: torch.dtype
) -> dict[str, Any]:
    """A state dict for transformers. `slices` are safetensors', for the tensors in floats."""
    tensors = {
        name: Dequantized(each, checkpoint.files.fetch, dtype)
        if isinstance(each, QuantizedTensor)
        else slices[name]
        for name, each in checkpoint.logical.items()
    }
    if checkpoint.architecture in _FUSED_HERE:
        _fuse_experts(tensors, _FUSED_HERE[checkpoint.architecture])
    return tensors


def _fuse_experts(tensors: dict[str, Any], transposed: bool) -> None:
    counts: dict[str, int] = {}
    for match in filter(None, map(_EXPERT.fullmatch, tensors)):
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    for module, count in counts.items():
        for fused, kinds in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            try:
                experts = [
                    [tensors.pop(f"{module}.{index}.{kind}_proj.weight") for kind in kinds]
                    for index in range(count)
                ]
            except KeyError as error:
                raise ModelError(
                    f"The checkpoint lacks the tensor {error.args[0]}; "
                    "use the weights that belong with this config.json."
                ) from None
            tensors[f"{module}.{fused}"] = FusedExperts(experts, transposed)


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)
