"""Multiplies 16-bit activations by quantized weights, which are converted in registers.

A weight is computed in float32 and rounded once, so it has the value that converting it at load
would give. On Ampere, which has no float8 type, the kernels decode its bits.
"""

# ruff: noqa: N806

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arriero.backends.torch.kernels.grouped_matmul import Routing, find_pairs
from arriero.backends.torch.quantization.matrix import Matrix

FUSED_TOKENS = 512  # With more, writing the weights out costs less than cuBLAS's speed gains.
WORKSPACE_BYTES = 256 << 20  # The most weights that are written out at once.
_BUSY_PROGRAMS = 512  # About four for each of an H100's multiprocessors.
_MOST_SPLITS = 8
_LEAST_TURNS = 4  # Of a split's loop, so that loads overlap.
_SUMMED = 1024


@triton.jit
def _floats(codes, KIND: tl.constexpr):
    """Moves the sign, exponent and mantissa to their places in a float32, and fixes the bias.

    Subnormals stay subnormal, and a GPU multiplies those at full speed.
    """
    if KIND == "e2m1":
        bits, factor = (codes.to(tl.int32) << 28 >> 6) & ~0x7E3FFFFF, 2.0**126
    else:
        bits, factor = (codes.to(tl.int32) << 24 >> 4) & ~0x780FFFFF, 2.0**120
    return bits.to(tl.float32, bitcast=True) * factor


@triton.jit
def _integers(codes):
    """2 ** 23 + code. Converting an integer would run at an eighth of this speed."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _weights(
    codes, scales, zeros, row_scales, groups, expert, column, done,
    KIND: tl.constexpr, SCALE_KIND: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROW_BLOCK: tl.constexpr, RUN: tl.constexpr, GROUPS: tl.constexpr, PIECE: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """float32 [COLUMNS, DEPTH], for the outputs `column` and the inputs from `done`.

    Each PIECE of inputs has one scale. Past the last input the weights are finite.
    """
    PER_BYTE: tl.constexpr = 2 if KIND == "uint4" or KIND == "e2m1" else 1
    BYTES: tl.constexpr = (INPUTS + PER_BYTE - 1) // PER_BYTE
    row = expert * OUTPUTS + column
    byte = tl.multiple_of(done // PER_BYTE, DEPTH // PER_BYTE) + tl.arange(0, DEPTH // PER_BYTE)
    source = codes + row[:, None] * BYTES + byte[None, :]
    values = tl.load(source) if INPUTS % DEPTH == 0 else tl.load(source, byte[None, :] < BYTES, 0)
    if PER_BYTE == 2:
        values = tl.interleave(values & 15, values >> 4)
    values = tl.reshape(values, [COLUMNS, DEPTH // PIECE, PIECE])

    group = tl.minimum(done + tl.arange(0, DEPTH // PIECE) * PIECE, INPUTS - 1) // RUN
    if groups is not None:
        group = tl.load(groups + expert * ((INPUTS + RUN - 1) // RUN) + group)
    block = expert * ((OUTPUTS + ROW_BLOCK - 1) // ROW_BLOCK) + column // ROW_BLOCK
    cell = block[:, None] * GROUPS + group[None, :]
    scale = tl.load(scales + cell)
    if SCALE_KIND == "e8m0":
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif SCALE_KIND == "e4m3":
        scale = _floats(scale, "e4m3")
    else:
        scale = scale.to(tl.float32)
    if row_scales is not None:
        scale *= tl.load(row_scales + row)[:, None]

    if KIND == "native e4m3":
        weights = values.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    elif KIND != "uint4" and KIND != "uint8":
        weights = _floats(values, KIND)
    elif zeros is not None:
        weights = _integers(values) - _integers(tl.load(zeros + cell))[:, :, None]
    else:
        weights = _integers(values) - (8388608.0 + (8 if KIND == "uint4" else 128))
    return tl.reshape(weights * scale[:, :, None], [COLUMNS, DEPTH])


@triton.jit(do_not_specialize=["count", "row_blocks"])
def multiply_quantized(
    output, inputs, pairs, starts, count, row_blocks, codes, scales, zeros, row_scales, groups,
    KIND: tl.constexpr, SCALE_KIND: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROW_BLOCK: tl.constexpr, RUN: tl.constexpr, GROUPS: tl.constexpr, PIECE: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERT_SLOTS: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr,
):  # fmt: skip
    """Computes ROWS of `count` rows for COLUMNS outputs, over SPAN of the inputs.

    With `pairs` the rows are those of one expert. `output` is [splits, count, OUTPUTS].
    """
    program, split = tl.program_id(0), tl.program_id(1)
    column_blocks = (OUTPUTS + COLUMNS - 1) // COLUMNS
    # Eight blocks of rows at a time, so that programs that run together share weights in L2.
    block, column_block = tl.swizzle2d(
        program // column_blocks, program % column_blocks, row_blocks, column_blocks, 8
    )
    if pairs is not None:
        expert, row, real_row = find_pairs(pairs, starts, block, EXPERTS, EXPERT_SLOTS, ROWS)
        if expert >= EXPERTS:
            return
    else:
        expert, row = tl.zeros([], tl.int32), block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
        real_row = row < count
    column, depth = column_block * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    read = column if OUTPUTS % COLUMNS == 0 else tl.minimum(column, OUTPUTS - 1)
    source = inputs + (row // PAIRS_PER_INPUT * INPUTS)[None, :] + depth[:, None]
    # Transposed: Hopper's tensor cores take only their left operand from registers.
    acc = tl.zeros([COLUMNS, ROWS], tl.float32)
    for turn in range(tl.cdiv(tl.minimum(SPAN, INPUTS - split * SPAN), DEPTH)):
        done = split * SPAN + turn * DEPTH
        held = real_row[None, :]
        if INPUTS % DEPTH != 0:
            held = held & (done + depth < INPUTS)[:, None]
        x = tl.load(source + done, held, 0.0)
        weights = _weights(
            codes, scales, zeros, row_scales, groups, expert.to(tl.int64), read, done,
            KIND, SCALE_KIND, INPUTS, OUTPUTS, ROW_BLOCK, RUN, GROUPS, PIECE, COLUMNS, DEPTH,
        )  # fmt: skip
        acc = tl.dot(weights.to(x.dtype), x, acc, input_precision="ieee")
    target = output + ((split * count + row) * OUTPUTS)[None, :] + column[:, None]
    tl.store(target, acc, real_row[None, :] & (column < OUTPUTS)[:, None])


@triton.jit(do_not_specialize=["size"])
def sum_splits(output, parts, size, splits, BLOCK: tl.constexpr):
    """In a fixed order. With atomic additions a result would differ from run to run."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for split in range(splits):
        total += tl.load(parts + split * size + index, index < size, 0.0)
    tl.store(output + index, total, index < size)


@triton.jit(do_not_specialize=["first", "count"])
def write_weights(
    output, first, count, codes, scales, zeros, row_scales, groups,
    KIND: tl.constexpr, SCALE_KIND: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROW_BLOCK: tl.constexpr, RUN: tl.constexpr, GROUPS: tl.constexpr, PIECE: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Writes `count` of a linear layer's rows, from `first`."""
    done, row = tl.program_id(0) * DEPTH, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    weights = _weights(
        codes, scales, zeros, row_scales, groups,
        tl.zeros([], tl.int64), first + tl.minimum(row, count - 1), done,
        KIND, SCALE_KIND, INPUTS, OUTPUTS, ROW_BLOCK, RUN, GROUPS, PIECE, COLUMNS, DEPTH,
    )  # fmt: skip
    depth = done + tl.arange(0, DEPTH)
    real = (row < count)[:, None] & (depth < INPUTS)[None, :]
    tl.store(output + row[:, None] * INPUTS + depth[None, :], weights, real)


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int


_FEW, _SOME, _MANY = _Tile(16, 64, 128, 4), _Tile(64, 64, 64, 4), _Tile(128, 128, 64, 8)
_FLOAT32 = _Tile(16, 64, 32, 4)  # No tensor cores, so the operands are in registers.
_WRITTEN = _Tile(0, 32, 128, 4)
TOKEN_COUNTS = (_FEW.rows - 1, _SOME.rows - 1, _MANY.rows + 1, FUSED_TOKENS + 1)
"""A count for each way in which `linear` multiplies."""


@functools.cache
def has_float8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _fitted(tile: _Tile, matrix: Matrix, x: Tensor) -> _Tile:
    if x.element_size() > 2:
        return _FLOAT32
    # With a scale for nearly each weight, their addresses would overflow the registers.
    return tile._replace(depth=32) if matrix.run % 8 else tile


def _arguments(matrix: Matrix, tile: _Tile) -> dict[str, Any]:
    run, is_native = matrix.run, matrix.kind == "e4m3" and has_float8(matrix.codes.device)
    return {
        **{n: getattr(matrix, n) for n in ("codes", "scales", "zeros", "row_scales", "groups")},
        "KIND": "native e4m3" if is_native else matrix.kind,
        "SCALE_KIND": matrix.scale_kind,
        "INPUTS": matrix.inputs,
        "OUTPUTS": matrix.outputs,
        "ROW_BLOCK": matrix.row_block,
        "RUN": run,
        "GROUPS": matrix.scales.shape[2],
        "PIECE": tile.depth if run >= matrix.inputs else min(run & -run, tile.depth),
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
    }


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    """[tokens, inputs] -> [tokens, outputs]."""
    x = x.contiguous() if matrix.order is None else x.index_select(1, matrix.order[0])
    count, output = len(x), x.new_empty((len(x), matrix.outputs))
    if count > FUSED_TOKENS:
        return _through_cublas(x, matrix, output)
    tile = _FEW if count <= _FEW.rows else _SOME if count <= 2 * _SOME.rows else _MANY
    is_split, tile = tile is not _MANY, _fitted(tile, matrix, x)
    row_blocks, column_blocks = -(-count // tile.rows), -(-matrix.outputs // tile.columns)
    # Few tokens make too few programs to keep the memory busy, so several share the inputs.
    wanted = min(-(-_BUSY_PROGRAMS // column_blocks), _MOST_SPLITS) if is_split else 1
    span = tile.depth * max(_LEAST_TURNS, triton.cdiv(matrix.inputs, tile.depth * wanted))
    splits = triton.cdiv(matrix.inputs, span)
    parts = output if splits == 1 else x.new_empty((splits, *output.shape), dtype=torch.float32)
    multiply_quantized[row_blocks * column_blocks, splits](
        parts, x, None, None, count, row_blocks, **_arguments(matrix, tile),
        ROWS=tile.rows, SPAN=span, EXPERTS=1, EXPERT_SLOTS=1, PAIRS_PER_INPUT=1, num_stages=3,
    )  # fmt: skip
    if splits > 1:
        size = output.numel()
        sum_splits[(triton.cdiv(size, _SUMMED),)](output, parts, size, splits, BLOCK=_SUMMED)
    return output


def _through_cublas(x: Tensor, matrix: Matrix, output: Tensor) -> Tensor:
    tile = _WRITTEN
    most = max(1, WORKSPACE_BYTES // (x[0].nbytes * 256)) * 256  # Whole tiles of cuBLAS's.
    workspace = x.new_empty((min(most, matrix.outputs), matrix.inputs))
    for first in range(0, matrix.outputs, most):
        count = min(most, matrix.outputs - first)
        grid = triton.cdiv(matrix.inputs, tile.depth), triton.cdiv(count, tile.columns)
        write_weights[grid](workspace, first, count, **_arguments(matrix, tile))
        torch.mm(x, workspace[:count].T, out=output[:, first : first + count])
    return output


def grouped(inputs: Tensor, matrix: Matrix, chosen: Tensor, routing: Routing) -> Tensor:
    """As `grouped_matmul`. `chosen` is each pair's expert."""
    pairs, experts = len(chosen), matrix.experts
    if matrix.order is not None:
        order = matrix.order[chosen.clamp(max=experts - 1)]
        inputs = inputs.gather(1, order.view(len(inputs), -1)).view(pairs, -1)
    tile = _FEW if pairs <= 16 * experts else _SOME if pairs <= 128 * experts else _MANY
    tile = _fitted(tile, matrix, inputs)
    row_blocks = pairs // tile.rows + min(experts, pairs)  # Each expert's last may be partial.
    output = inputs.new_zeros((pairs, matrix.outputs))
    multiply_quantized[row_blocks * triton.cdiv(matrix.outputs, tile.columns), 1](
        output, inputs.contiguous(), *routing, pairs, row_blocks, **_arguments(matrix, tile),
        ROWS=tile.rows, SPAN=tile.depth * triton.cdiv(matrix.inputs, tile.depth), EXPERTS=experts,
        EXPERT_SLOTS=triton.next_power_of_2(experts), PAIRS_PER_INPUT=pairs // len(inputs),
        num_stages=3,
    )  # fmt: skip
    return output
