"""The block sizes of the attention kernel, chosen to fit a card's registers and shared memory.

tests/torch_backend/test_kernels_compile.py checks that they do.
"""

from typing import NamedTuple

import torch
import triton

from arriero.backends.torch.attention.interface import Layer

_LEAST = 16  # Of any side of `tl.dot`.
_KEY_BLOCK_VALUES = 64 * 128  # 16 KiB, so two each of keys and values fit any card beside a tile.


class Blocks(NamedTuple):
    rows: int
    """(token, query head) pairs in one program."""
    keys: int
    """Read in one pass of its loop."""
    warps: int
    stages: int
    """Triton divides these between page numbers and keys: 3 loads keys a pass ahead, and 5 two."""
    registers: int | None = None
    """For each thread. Left to choose, ptxas may spill a small tile to fit in a second program."""


def columns_for(size: int) -> int:
    return max(_LEAST, int(triton.next_power_of_2(size)))


def head_columns(layer: Layer) -> int:
    return columns_for(max(layer.head_dim, layer.value_size))


def _keys(layer: Layer) -> int:
    return min(64, max(_LEAST, _KEY_BLOCK_VALUES // head_columns(layer)))


def single_blocks(layer: Layer, dtype: torch.dtype) -> Blocks:
    """Small, so that a multiprocessor holds several programs, which hide each other's reads."""
    rows = max(_LEAST, triton.next_power_of_2(layer.heads // layer.kv_heads))
    warps = 4 if rows == _LEAST else 8
    if dtype == torch.float32:  # No tensor cores, so the operands are in registers.
        return Blocks(rows, _LEAST, warps, stages=2)
    return Blocks(rows, _keys(layer), warps, stages=3)


def tile_blocks(layer: Layer, dtype: torch.dtype, capability: tuple[int, int]) -> Blocks:
    """As large as fits, as each tile reads all the keys before it."""
    columns, keys = head_columns(layer), _keys(layer)
    if dtype == torch.float32 or columns > 256:
        return Blocks(32, _LEAST, warps=8, stages=2)
    if capability[0] == 9:  # Hopper multiplies straight from its 227 KiB of shared memory.
        has_registers = columns <= 128 and not (layer.softcap or layer.window)
        return Blocks(128, 2 * keys if has_registers else keys, warps=8, stages=3)
    if columns <= 128:
        keys = keys // 2 if layer.chunked else keys  # Each row's first key takes registers too.
        return Blocks(128, keys, warps=8, stages=5, registers=255 if columns < 128 else None)
    return Blocks(64, keys, warps=8, stages=3, registers=255 if layer.value_dim else None)
