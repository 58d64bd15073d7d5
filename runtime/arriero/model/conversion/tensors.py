"""Converts the names, row order and number formats of tensors between safetensors and GGUF."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from arriero.errors import ModelError
from arriero.model.conversion import q8_0
from arriero.model.formats.safetensors_header import FLOAT_BYTES, StoredTensor
from arriero.model.quantization.reader import TensorReader
from arriero.model.quantization.tensor import LogicalTensor

_BLOCK_WEIGHTS = 1 << 22  # Weights converted at a time, which bounds the memory in use.
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # numpy has no bfloat16.
_ARCHITECTURE_BY_NAME = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}


def gguf_namer(architecture: str, layers: int) -> Callable[[str], str]:
    """A function from a tensor's name in transformers to its name in a GGUF file."""
    name_map = gguf.get_tensor_name_map(_ARCHITECTURE_BY_NAME[architecture], layers)

    def gguf_name(name: str) -> str:
        module, _, suffix = name.rpartition(".")
        return f"{name_map[module]}.{suffix}"

    return gguf_name


def read_blocks(
    path: Path, tensor: StoredTensor, row_multiple: int = 1, block_weights: int = _BLOCK_WEIGHTS
) -> Iterator[NDArray[np.float32]]:
    """The tensor as float32 blocks of [rows, columns]; a vector is one column."""
    columns = math.prod(tensor.shape[1:])
    rows = _block_rows(columns, row_multiple, block_weights)
    with path.open("rb") as file:
        file.seek(tensor.offset)
        for first in range(0, tensor.shape[0], rows):
            count = min(rows, tensor.shape[0] - first) * columns
            stored = np.frombuffer(
                file.read(count * FLOAT_BYTES[tensor.dtype]), _STORAGE[tensor.dtype]
            )
            if tensor.dtype == "BF16":
                stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
            yield stored.astype(np.float32, copy=False).reshape(-1, columns)


def read_tensor(
    fetch: Callable[[str], Path],
    tensor: LogicalTensor,
    row_multiple: int = 1,
    block_weights: int = _BLOCK_WEIGHTS,
) -> Iterator[NDArray[np.float32]]:
    """Like `read_blocks`, for a matrix that may be quantized. `fetch` gives a file's path."""
    if isinstance(tensor, StoredTensor):
        yield from read_blocks(fetch(tensor.file), tensor, row_multiple, block_weights)
        return
    (total, columns), reader = tensor.shape, TensorReader(tensor, fetch)
    rows = _block_rows(columns, row_multiple, block_weights)
    for first in range(0, total, rows):
        yield reader.matrix(rows=slice(first, first + rows)).dequantize()


def _block_rows(columns: int, row_multiple: int, block_weights: int) -> int:
    return max(1, block_weights // (columns * row_multiple)) * row_multiple


def permute_qk(block: NDArray[np.float32], head_dim: int) -> NDArray[np.float32]:
    """Reorders Q or K rows for GGUF's llama, whose RoPE pairs adjacent rows, not j and j + d/2."""
    halves = block.reshape(-1, 2, head_dim // 2, block.shape[1])
    return halves.swapaxes(1, 2).reshape(block.shape)


def unpermute_qk(block: NDArray[np.float32], head_dim: int) -> NDArray[np.float32]:
    """Undoes `permute_qk`."""
    pairs = block.reshape(-1, head_dim // 2, 2, block.shape[1])
    return pairs.swapaxes(1, 2).reshape(block.shape)


def encode(block: NDArray[np.float32], dtype: str, name: str) -> bytes:
    if not np.isfinite(block).all():
        raise ModelError(f"{name} holds values that are not finite; use an undamaged checkpoint.")
    if dtype == "Q8_0":
        return q8_0.quantize(block, name)
    if dtype == "BF16":
        bits = block.view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2").tobytes()  # Ties to even.
    if dtype == "F16" and np.abs(block).max() > np.finfo(np.float16).max:
        raise ModelError(f"{name} has values too large for F16; convert to BF16 or Q8_0 instead.")
    return block.astype(_STORAGE[dtype], copy=False).tobytes()
