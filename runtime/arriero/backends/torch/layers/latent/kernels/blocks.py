"""The block sizes of the latent kernels, chosen to fit a card's registers and shared memory.

tests/torch_backend/test_latent_compiles.py checks that they do.
"""

import torch

from arriero.backends.torch.attention.blocks import Blocks, columns_for

_LEAST = 16  # Of any side of `tl.dot`.
_MOST_ROWS = 32  # A row's sums take 2 KiB of registers, and 64 rows spill.
_ROOMY = ((8, 0), (9, 0))  # Their shared memory holds a second block of keys, of 36 KiB.


def attention_blocks(rows: int | None, dtype: torch.dtype, capability: tuple[int, int]) -> Blocks:
    """`rows` are a single token's heads, or None for the tiles of a chunk."""
    if dtype == torch.float32:  # No tensor cores, so the operands are in registers.
        return Blocks(_LEAST, _LEAST, warps=8, stages=1, registers=255)
    if rows and rows <= _LEAST:  # Small, so that two programs hide each other's reads.
        return Blocks(_LEAST, 32, warps=8, stages=3, registers=255)
    return Blocks(_MOST_ROWS, 32, warps=8, stages=5 if capability in _ROOMY else 3, registers=255)


def index_blocks(heads: int, dtype: torch.dtype) -> Blocks:
    keys = _LEAST if dtype == torch.float32 else 128
    return Blocks(columns_for(heads), keys, warps=8, stages=3, registers=255)
