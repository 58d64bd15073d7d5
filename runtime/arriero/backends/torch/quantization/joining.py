"""Joins quantized matrices: fused projections, and experts. No weight changes its value."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from arriero.backends.torch.quantization.matrix import Matrix


def join_rows(members: Sequence[Matrix]) -> Matrix | None:
    """One below the other. None if their formats or their columns' groups differ."""
    first = members[0]
    for each in members[1:]:
        if _format(each) != _format(first) or each.run != first.run:
            return None
        if not (_same(each.order, first.order) and _same(each.groups, first.groups)):
            return None
    if len(members) == 1:
        return first
    sizes = [each.outputs for each in members[:-1]]
    row_block = math.gcd(*sizes, *(m.row_block for m in members if m.row_block < m.outputs))
    return _joined([_with_row_block(each, row_block) for each in members], dim=1)


def join_experts(experts: Sequence[Matrix]) -> Matrix | None:
    """None if their formats differ."""
    first = experts[0]
    if len({(_format(each), each.outputs, each.row_block) for each in experts}) > 1:
        return None
    if len(experts) == 1:
        return first
    groups = order = None
    run = math.gcd(*(each.run for each in experts))
    if any(each.run != run or each.groups is not None for each in experts):
        groups = torch.stack([each.column_groups(0)[::run].int() for each in experts])
        width = max(each.scales.shape[2] for each in experts)
        experts = [_regrid(m, lambda grid: pad(grid, (0, width - grid.shape[2]))) for m in experts]
    if any(each.order is not None for each in experts):
        unsorted = torch.arange(first.inputs, device=first.codes.device)[None]
        order = torch.cat([unsorted if each.order is None else each.order for each in experts])
    return replace(_joined(experts, dim=0), run=run, groups=groups, order=order)


def _format(matrix: Matrix) -> tuple[Any, ...]:
    return matrix.kind, matrix.scale_kind, matrix.inputs, matrix.zeros is None


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other or (one is not None and other is not None and one.equal(other))


def _regrid(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    zeros = None if matrix.zeros is None else change(matrix.zeros)
    return replace(matrix, scales=change(matrix.scales), zeros=zeros)


def _with_row_block(matrix: Matrix, size: int) -> Matrix:
    blocks = torch.arange(0, matrix.outputs, size, device=matrix.codes.device) // matrix.row_block
    return replace(_regrid(matrix, lambda grid: grid[:, blocks]), row_block=size)


def _joined(members: Sequence[Matrix], dim: int) -> Matrix:
    def cat(name: str) -> Any:
        tensors = [getattr(each, name) for each in members]
        if all(tensor is None for tensor in tensors):
            return None
        if name == "row_scales":
            ones = (torch.ones(m.codes.shape[:2], device=m.codes.device) for m in members)
            tensors = [one if t is None else t for t, one in zip(tensors, ones, strict=True)]
        return torch.cat(tensors, dim).contiguous()

    return replace(members[0], **{n: cat(n) for n in ("codes", "scales", "zeros", "row_scales")})
