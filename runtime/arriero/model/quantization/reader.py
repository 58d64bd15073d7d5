"""Reads any rows and columns of a quantized tensor from its files."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arriero.errors import ModelError
from arriero.model.formats.safetensors_header import StoredTensor
from arriero.model.quantization.matrix import E4M3, E8M0, Matrix
from arriero.model.quantization.tensor import Packing, QuantizedTensor

_ALL = slice(None)
_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # numpy has no bfloat16.
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # Where in a word each of its rows is.
_ONES = {4: 0x11111111, 8: 0x01010101}


class TensorReader:
    """Maps the tensor's parts for as long as it lives. Threads may share it."""

    def __init__(self, tensor: QuantizedTensor, fetch: Callable[[str], Path]) -> None:
        """`fetch` gives a file's local path, like `ModelFiles.fetch`."""
        self.tensor, self._fetch = tensor, fetch
        (rows, columns), count = tensor.matrix_shape, math.prod(tensor.shape[:-2])
        self._grid = down, across = -(-rows // tensor.block[0]), -(-columns // tensor.block[1])
        scales = self._map(tensor.scales, _FLOATS.get(tensor.scales.dtype, "u1"))
        if other := tensor.other_scales:
            scales = np.concatenate([scales, self._map(other, scales.dtype.str)])
        if tensor.scale_rows:
            scales = scales.reshape(-1, across)[list(tensor.scale_rows)]
        if tensor.packing in (Packing.GPTQ, Packing.AWQ):
            self._codes = self._map(tensor.codes, "<u4").reshape(1, *tensor.codes.shape)
            self._scales = scales.reshape(1, across, down).swapaxes(1, 2)
        else:
            self._codes = self._map(tensor.codes, "u1").reshape(count, rows, -1)
            self._scales = np.broadcast_to(scales.reshape(-1, down, across), (count, down, across))
        self._zeros = self._read_zeros(tensor.zeros) if tensor.zeros else None
        self._groups = self._read_groups(tensor.column_groups) if tensor.column_groups else None
        self._global_scale = 1.0
        if part := tensor.global_scale:
            value = _to_float32(self._map(part, _FLOATS[part.dtype]), part.dtype)[0]
            self._global_scale = float(1 / value if tensor.global_divides else value)

    def matrix(self, index: int = 0, rows: slice = _ALL, columns: slice = _ALL) -> Matrix:
        """A copy of part of a matrix. `index` is its place in a stack of experts.

        If the part starts inside a block, its own blocks are smaller, and their scales repeat.
        """
        tensor = self.tensor
        down, across = range(tensor.matrix_shape[0])[rows], range(tensor.matrix_shape[1])[columns]
        assert down.step == across.step == 1
        block_rows, grid_rows = _blocks_of(down, tensor.block[0])
        block_columns, grid_columns = _blocks_of(across, tensor.block[1])
        groups = None
        if self._groups is not None:
            block_columns, grid_columns = tensor.block[1], np.arange(self._grid[1])
            groups = self._groups[columns].copy()
        grid = np.ix_(grid_rows, grid_columns)
        return Matrix(
            element=tensor.element,
            codes=self._read_codes(index, down, across),
            block=(block_rows, block_columns),
            scales=_to_float32(self._scales[index][grid], tensor.scales.dtype),
            zeros=None if self._zeros is None else self._zeros[grid],
            column_groups=groups,
            global_scale=self._global_scale,
        )

    def _map(self, part: StoredTensor, dtype: str) -> NDArray[Any]:
        data = np.memmap(self._fetch(part.file), np.uint8, "r", part.offset, (part.nbytes,))
        return np.asarray(data).view(dtype)

    def _read_codes(self, index: int, rows: range, columns: range) -> NDArray[np.uint8]:
        stored, packing, bits = self._codes[index], self.tensor.packing, self.tensor.bits
        if packing is Packing.AWQ:
            # Transposing whole words is several times faster than transposing their codes.
            words = stored[
                columns.start : columns.stop, rows.start // 8 : -(-rows.stop // 8)
            ].T.copy()
            each = [(words >> np.uint32(4 * place)).astype(np.uint8) & 15 for place in _AWQ_PLACES]
            return np.stack(each, axis=1).reshape(-1, len(columns))[rows.start % 8 :][: len(rows)]
        stored = stored.T if packing is Packing.GPTQ else stored
        codes = _unpack(stored[rows.start : rows.stop], bits, columns)
        return codes ^ np.uint8(128) if packing is Packing.SIGNED else np.ascontiguousarray(codes)

    def _read_zeros(self, part: StoredTensor) -> NDArray[np.uint8] | None:
        """None if all are in the middle of the codes' range, as symmetric GPTQ's are."""
        tensor, (down, across) = self.tensor, self._grid
        if part.dtype == "I8":
            middle = np.uint8(1 << tensor.bits - 1)
            zeros = self._map(part, "u1").reshape(down, across) + middle
        else:
            words = self._map(part, "<u4").reshape(part.shape)
            if (
                tensor.zeros_less_one
            ):  # To whole words, as a zero point of 0 borrowed from the next.
                words = words + np.uint32(_ONES[tensor.bits])
            words = words.T if tensor.packing is Packing.ROWS else words
            zeros = _unpack(words, tensor.bits, range(down), tensor.packing is Packing.AWQ).T
        return zeros if (zeros != 1 << tensor.bits - 1).any() else None

    def _read_groups(self, part: StoredTensor) -> NDArray[np.int32] | None:
        """None if the columns are in order."""
        groups = self._map(part, "<i4")
        in_order = np.arange(len(groups)) // self.tensor.block[1]
        # Some tools that have not reordered leave -1 or 0 throughout.
        if np.array_equal(groups, in_order) or groups.min() == groups.max() <= 0:
            return None
        if not np.array_equal(np.sort(groups), in_order):
            raise ModelError(
                f"A g_idx tensor in {part.file} does not put the columns in groups of "
                f"{self.tensor.block[1]}; use an undamaged checkpoint."
            )
        return groups


def _blocks_of(span: range, size: int) -> tuple[int, NDArray[np.intp]]:
    """A block size at which `span` starts on an edge, and the stored block that each lies in."""
    inside_one = span.start // size == span[-1] // size
    step = size if inside_one else math.gcd(size, span.start)
    return step, np.arange(span.start, span.stop, step) // size


def _unpack(words: NDArray[Any], bits: int, span: range, is_awq: bool = False) -> NDArray[np.uint8]:
    """The codes at `span` of each row. A word has its first code in its lowest bits."""
    per_word = 8 * words.itemsize // bits
    first, skipped = divmod(span.start, per_word)
    codes = words[:, first : -(-span.stop // per_word)].copy().view(np.uint8)
    if bits == 4:
        wide = codes.astype("<u2")
        codes = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    if is_awq:
        codes = codes.reshape(len(codes), -1, 8).take(_AWQ_PLACES, axis=2).reshape(codes.shape)
    return codes[:, skipped : skipped + len(span)]


def _to_float32(stored: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    if dtype == "BF16":
        stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    if dtype in _FLOATS:
        return stored.astype(np.float32)
    values: NDArray[np.float32] = (E4M3 if dtype == "F8_E4M3" else E8M0)[stored]
    return values
