"""The block sizes of the latent kernels, chosen to fit a card's registers and shared memory.

tests/torch_backend/test_latent_kernels_compile.py checks that they do.
"""

import torch
import triton

from arriero.backends.torch.attention.blocks import Blocks

_LEAST = 16  # Of any side of `tl.dot`.


def columns(size: int) -> int:
    return max(_LEAST, int(triton.next_power_of_2(size)))


def single_blocks(heads: int, dtype: torch.dtype) -> Blocks:
    """For one token. A row's sums take 2 KiB of registers, so many heads take several programs."""
    if dtype == torch.float32:  # No tensor cores, so the operands are in registers.
        return Blocks(_LEAST, _LEAST, warps=8, stages=1, registers=255)
    return Blocks(min(32, columns(heads)), 32, warps=8, stages=2, registers=255)


def tile_blocks(dtype: torch.dtype) -> Blocks:
    if dtype == torch.float32:
        return single_blocks(_LEAST, dtype)
    return Blocks(32, 32, warps=8, stages=2, registers=255)


def index_blocks(heads: int, dtype: torch.dtype) -> Blocks:
    return Blocks(columns(heads), _LEAST if dtype == torch.float32 else 128, warps=8, stages=3)
