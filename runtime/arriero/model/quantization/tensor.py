"""A quantized tensor, as its headers describe it."""

import enum
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from arriero.model.formats.safetensors_header import StoredTensor

Element = Literal["e4m3", "e2m1", "uint4", "uint8"]


class Packing(enum.Enum):
    """How the codes and zero points of a [rows, columns] matrix are stored."""

    ROWS = enum.auto()
    """Row by row, with the first of two 4-bit codes in a byte's low half. Zero points are packed
    into int32 words along the rows."""
    SIGNED = enum.auto()
    """Row by row, as int8, and so are the zero points."""
    GPTQ = enum.auto()
    """[columns / n, rows] int32 words of n codes. Scales and zero points are transposed too."""
    AWQ = enum.auto()
    """[columns, rows / 8] int32 words, each with its even rows first. The rest is as in GPTQ."""


@dataclass(frozen=True)
class QuantizedTensor:
    """One matrix, or a stack with one for each expert. The first fields are a `StoredTensor`'s."""

    dtype: str
    """One of `QUANTIZED_TYPES`."""
    shape: tuple[int, ...]
    """That of the float tensor which it stands for."""
    element: Element
    block: tuple[int, int]
    """The rows and columns of a matrix that share a scale. Those at its edges may be fewer."""
    codes: StoredTensor
    scales: StoredTensor
    packing: Packing = Packing.ROWS
    zeros: StoredTensor | None = None
    zeros_less_one: bool = False
    column_groups: StoredTensor | None = None
    """Each column's block, for act-order. GPTQ stores it even if the columns are in order."""
    global_scale: StoredTensor | None = None
    global_divides: bool = False
    transposed: bool = False
    """The float tensor has the transpose of each matrix, as gpt-oss's experts do."""
    other_scales: StoredTensor | None = None
    """Another tensor's, which some rows of this one take."""
    scale_rows: tuple[int, ...] | None = None
    """For each row of blocks, its row in `scales` followed by `other_scales`. None if in order."""

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows, columns = self.shape[-2:]
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def bits(self) -> int:
        return 4 if self.element in ("e2m1", "uint4") else 8

    @property
    def parts(self) -> list[StoredTensor]:
        """They may be in different files."""
        parts = (self.codes, self.scales, self.zeros, self.column_groups, self.global_scale)
        return [part for part in parts if part]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


LogicalTensor = StoredTensor | QuantizedTensor


def quantized_type(tensors: Iterable[LogicalTensor]) -> str | None:
    """The type with the most bytes among the quantized tensors. None if there are none."""
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        if isinstance(tensor, QuantizedTensor):
            sizes[tensor.dtype] += tensor.nbytes
    return sizes.most_common(1)[0][0] if sizes else None


def is_filler_bias(name: str, tensors: Mapping[str, LogicalTensor]) -> bool:
    """For a tensor that the model lacks. AutoGPTQ gave such a layer a bias of zeros."""
    weight = tensors.get(f"{name.removesuffix('.bias')}.weight")
    return isinstance(weight, QuantizedTensor) and weight.packing is Packing.GPTQ
