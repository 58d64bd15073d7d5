"""Multiplies each (token, expert) pair by its expert's matrix. The routing stays on the device."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Routing(NamedTuple):
    pairs: Tensor
    """Indices into the flattened [tokens, top k] choices, sorted by expert."""
    starts: Tensor
    """Each expert's offset in `pairs`, and then where the pairs of other ranks' experts begin."""


def sort_by_expert(chosen: Tensor, experts: int) -> Routing:
    """`chosen` is [tokens, top k]. A choice of `experts` or more is another rank's."""
    ordered, pairs = chosen.flatten().sort()
    numbers = torch.arange(experts + 1, device=chosen.device, dtype=chosen.dtype)
    return Routing(pairs, torch.searchsorted(ordered, numbers, out_int32=True))


@triton.jit
def find_pairs(
    pairs, starts, block, EXPERTS: tl.constexpr, EXPERT_SLOTS: tl.constexpr, ROWS: tl.constexpr
):
    """A block's expert, its pairs, and which of those are real. A spare block gets no expert."""
    each = tl.arange(0, EXPERT_SLOTS)
    first = tl.load(starts + each, each < EXPERTS, 0)
    end = tl.load(starts + each + 1, each < EXPERTS, 0)
    blocks = tl.cdiv(end - first, ROWS)
    earlier = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(earlier.to(tl.int32), 0)
    own_block = block - tl.sum(tl.where(earlier, blocks, 0), 0)
    real = expert < EXPERTS
    row = tl.load(starts + expert, real, 0) + own_block * ROWS + tl.arange(0, ROWS)
    real_row = row < tl.load(starts + expert + 1, real, 0)
    return expert, tl.load(pairs + row, real_row, 0), real_row


@triton.jit(do_not_specialize=["row_blocks"])
def multiply(
    output, inputs, weights, pairs, starts, row_blocks, expert_stride, column_stride, depth_stride,
    EXPERTS: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, EXPERT_SLOTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes up to ROWS pairs of one expert, for COLUMNS of its outputs."""
    program, column_blocks = tl.program_id(0), (OUTPUTS + COLUMNS - 1) // COLUMNS
    # Eight blocks of rows at a time, so that programs that run together share weights in L2.
    block, column_block = tl.swizzle2d(
        program // column_blocks, program % column_blocks, row_blocks, column_blocks, 8
    )
    expert, pair, real_row = find_pairs(pairs, starts, block, EXPERTS, EXPERT_SLOTS, ROWS)
    if expert >= EXPERTS:
        return

    column, depth = column_block * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    real_column = (column < OUTPUTS)[None, :]
    left = inputs + (pair // PAIRS_PER_INPUT * INPUTS)[:, None] + depth[None, :]
    right = weights + expert.to(tl.int64) * expert_stride
    right += depth[:, None] * depth_stride + column[None, :] * column_stride
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, INPUTS, DEPTH):
        held = depth < INPUTS - done
        x = tl.load(left + done, real_row[:, None] & held[None, :], 0.0)
        weight = tl.load(right + done * depth_stride, held[:, None] & real_column, 0.0)
        acc = tl.dot(x, weight, acc, input_precision="ieee")
    target = output + pair[:, None] * OUTPUTS + column[None, :]
    tl.store(target, acc, real_row[:, None] & real_column)


def grouped_matmul(inputs: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """Returns [pairs, outputs] in the order of the choices, with zeros for other ranks' experts.

    `inputs` has a row for each token, or for each pair. `weights` is [experts, outputs, inputs].
    """
    pairs, (experts, outputs, size) = len(routing.pairs), weights.shape
    # Decoding gives an expert few rows and is bound by reading weights, so it takes more programs.
    rows, columns, depth = (16, 64, 128) if pairs <= 16 * experts else (64, 128, 64)
    if inputs.element_size() > 2:  # No tensor cores, so the operands are in registers.
        rows, columns, depth = 16, 64, 16
    row_blocks = pairs // rows + min(experts, pairs)  # Each expert's last block may be partial.
    output = inputs.new_zeros((pairs, outputs))
    multiply[(row_blocks * triton.cdiv(outputs, columns),)](
        output, inputs.contiguous(), weights, *routing, row_blocks, *weights.stride(),
        EXPERTS=experts, PAIRS_PER_INPUT=pairs // len(inputs), INPUTS=size, OUTPUTS=outputs,
        EXPERT_SLOTS=triton.next_power_of_2(experts), ROWS=rows, COLUMNS=columns, DEPTH=depth,
        num_stages=3,
    )  # fmt: skip
    return output
