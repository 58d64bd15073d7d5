"""The one form that every quantized format reduces to."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from arriero.model.quantization.tensor import Element


def _minifloats(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """The value of each code of a float type that has a sign, subnormals and no infinity."""
    exponent, mantissa = np.divmod(
        np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits
    )
    bias = (1 << exponent_bits - 1) - 1
    sizes = np.ldexp((exponent > 0) + mantissa / (1 << mantissa_bits), exponent.clip(1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E2M1 = _minifloats(2, 1)
E4M3 = _minifloats(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
E8M0 = np.append(np.exp2(np.arange(-127, 128)), np.nan).astype(np.float32)


@dataclass(frozen=True)
class Matrix:
    """weight = (the code's value - its block's zero point) * its block's scale * `global_scale`."""

    element: Element
    codes: NDArray[np.uint8]
    """[rows, columns], one to a byte. For a float element, these are its bits."""
    block: tuple[int, int]
    """The rows and columns that share a scale, from [0, 0] on. The last blocks may be smaller."""
    scales: NDArray[np.float32]
    """[blocks down, blocks across]. Each is exact in the type that it was stored in."""
    zeros: NDArray[np.uint8] | None = None
    """Shaped like `scales`. None is 8 for uint4, 128 for uint8, and 0 for a float."""
    column_groups: NDArray[np.int32] | None = None
    """[columns]: each one's index across `scales`, in place of `column // block[1]`."""
    global_scale: float = 1.0

    def transposed(self) -> "Matrix":
        assert self.column_groups is None
        zeros = None if self.zeros is None else self.zeros.T
        block = self.block[1], self.block[0]
        return replace(self, codes=self.codes.T, block=block, scales=self.scales.T, zeros=zeros)

    def dequantize(self) -> NDArray[np.float32]:
        if self.element in ("e4m3", "e2m1"):
            values = (E4M3 if self.element == "e4m3" else E2M1)[self.codes]
        else:
            values = self.codes.astype(np.float32, order="C")
            middle = 8 if self.element == "uint4" else 128
            values -= middle if self.zeros is None else self._spread(self.zeros.astype(np.float32))
        values *= self._spread(self.scales * np.float32(self.global_scale))
        return values

    def _spread(self, grid: NDArray[np.float32]) -> NDArray[np.float32]:
        """A value for each block, in a shape that broadcasts to the codes'."""
        rows, columns = self.codes.shape
        if self.column_groups is not None:
            grid = grid[:, self.column_groups]
        elif grid.shape[1] > 1:
            grid = grid.repeat(self.block[1], axis=1)[:, :columns]
        if 1 < len(grid) < rows:
            grid = grid[np.arange(rows) // self.block[0]]
        return grid
