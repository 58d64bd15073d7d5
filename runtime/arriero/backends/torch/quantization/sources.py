"""Finds the checkpoint's quantized matrices that make up each of a model's parameters."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import core_model_loading as core

from arriero.backends.torch.model.text_only import Transposed
from arriero.backends.torch.quantization.dequantizing import Dequantized, FusedExperts
from arriero.backends.torch.quantization.matrix import Matrix, from_codes

_SCALE_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.float8_e8m0fnu,
}


@dataclass(frozen=True)
class Source:
    """One stored matrix."""

    stored: Dequantized
    index: int = 0
    """Its place in a stack of experts."""
    flipped: bool = False
    """Whether it is stored as the transpose of `shape`."""

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.stored.tensor.matrix_shape
        return (columns, rows) if self.flipped else (rows, columns)

    def transposed(self) -> "Source":
        return replace(self, flipped=not self.flipped)

    def read(self, rows: range, columns: range, device: torch.device) -> Matrix:
        spans = [slice(each.start, each.stop) for each in (rows, columns)]
        part = self.stored.reader().matrix(self.index, *(spans[::-1] if self.flipped else spans))
        part = part.transposed() if self.flipped else part

        def send(array: Any) -> Any:
            if array is None:
                return None
            # A read-only array is a view of the file, which may change or go once we have loaded.
            return torch.from_numpy(np.require(array, requirements="W")).to(device, copy=True)

        scales = torch.tensor(part.scales).to(_SCALE_TYPES[self.stored.tensor.scales.dtype])
        return from_codes(
            *(part.element, send(part.codes), scales.to(device), part.block),
            *(send(part.zeros), send(part.column_groups), part.global_scale),
        )


Parts = list[list[Source]]
"""[part][expert], in the parameter's orientation. The parts' outputs follow each other."""


def find_sources(
    model: Any, tensors: Mapping[str, Any], transforms: Sequence[Any]
) -> Iterator[tuple[str, list[str], Parts]]:
    """Yields a parameter's name, the names of its tensors, and its matrices, if all are quantized.

    `transforms` are transformers' renamings and conversions for this model.
    """
    renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core.WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    expected, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, dict[Any, list[str]]] = {}
    for name in sorted(tensors, key=core.dot_natural_key):
        target, pattern = core.rename_source_key(name, renamings, converters, prefix, expected)
        if target not in expected and name in expected:
            target, pattern = name, None
        if target in expected:
            found.setdefault(target, {}).setdefault(pattern, []).append(name)

    for target, by_pattern in found.items():
        converter = converter_of.get(next(iter(by_pattern)))
        if converter and not _only_joins(converter, expected[target].ndim):
            continue
        parts: Parts = []
        for pattern in converter.source_patterns if converter else [None]:
            each = [_matrices(tensors[name]) for name in by_pattern.get(pattern, [])]
            if not (each and all(each)):
                break
            parts += each[0] if len(each) == 1 else [[one[0][0] for one in each]]
        else:
            yield target, [name for names in by_pattern.values() for name in names], parts


def _only_joins(converter: Any, dimensions: int) -> bool:
    """Whether it does no more than stack experts, and put one matrix below another."""
    dims: dict[Any, int] = {core.MergeModulelist: 0, core.Concatenate: dimensions - 2}
    return all(type(each) in dims and each.dim == dims[type(each)] for each in converter.operations)


def _matrices(tensor: Any) -> Parts:
    """Empty unless all of this lazy tensor is quantized."""
    if isinstance(tensor, Dequantized):
        shape, flipped = tensor.tensor.shape, tensor.tensor.transposed
        return [[Source(tensor, n, flipped) for n in range(shape[0] if len(shape) > 2 else 1)]]
    if isinstance(tensor, Transposed):
        return [[source.transposed() for source in part] for part in _matrices(tensor.stored)]
    if isinstance(tensor, FusedExperts):
        parts = list(zip(*tensor.experts, strict=True))
        if all(isinstance(each, Dequantized) for part in parts for each in part):
            return [[Source(each, 0, tensor.transposed) for each in part] for part in parts]
    return []
