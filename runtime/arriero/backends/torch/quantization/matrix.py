"""Quantized matrices as a device holds them, and their values in plain torch."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

Kind = Literal["e4m3", "e2m1", "uint4", "uint8"]

_SCALE_KINDS: dict[torch.dtype, Literal["e4m3", "e8m0"]] = {
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e8m0fnu: "e8m0",
}
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_WEIGHTS_AT_ONCE = 1 << 24  # Each takes about 20 bytes while it is converted.


@dataclass(frozen=True)
class Matrix:
    """One [outputs, inputs] matrix for each expert. A linear layer has one expert.

    A weight is `(code - zero) * scale * row scale`. All tensors are contiguous.
    """

    kind: Kind
    inputs: int
    codes: Tensor
    """uint8 [experts, outputs, bytes]. Of two codes in a byte, the low one is first."""
    scales: Tensor
    """[experts, blocks of rows, groups of columns]."""
    row_block: int
    run: int
    """Each run of so many columns lies in one group."""
    scale_kind: Literal["e4m3", "e8m0"] | None = None
    """Set if `scales` are bytes."""
    zeros: Tensor | None = None
    """Like `scales`. Without them, an integer's zero is `middle`."""
    row_scales: Tensor | None = None
    """float32 [experts, outputs]."""
    groups: Tensor | None = None
    """int32 [experts, runs]: each run's group. None if each run is a whole group."""
    order: Tensor | None = None
    """[experts, inputs]: the input of each column, if they were sorted by group (act-order)."""

    @property
    def experts(self) -> int:
        return len(self.codes)

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    @property
    def bits(self) -> int:
        return 4 if self.kind in ("uint4", "e2m1") else 8

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in vars(self).values() if isinstance(each, Tensor))

    def first_experts(self, count: int) -> "Matrix":
        tensors = {k: v[:count] for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def column_groups(self, expert: int) -> Tensor:
        runs = torch.arange(self.inputs, device=self.codes.device) // self.run
        return runs if self.groups is None else self.groups[expert][runs]

    def values(self, expert: int, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs], with the columns in the inputs' order."""
        result = self.codes.new_empty((self.outputs, self.inputs), dtype=dtype)
        groups = self.column_groups(expert)
        columns = slice(None) if self.order is None else self.order[expert]
        count = max(1, _WEIGHTS_AT_ONCE // self.inputs)
        for start in range(0, self.outputs, count):
            rows = slice(start, min(start + count, self.outputs))
            result[rows, columns] = self._rows(expert, rows, groups).to(dtype)
        return result

    def _rows(self, expert: int, rows: slice, groups: Tensor) -> Tensor:
        codes = self.codes[expert, rows]
        blocks = torch.arange(rows.start, rows.stop, device=codes.device) // self.row_block
        if self.bits == 4:
            codes = torch.stack((codes & 15, codes >> 4), dim=2).flatten(1)[:, : self.inputs]
        if self.kind == "e4m3":
            values = codes.view(torch.float8_e4m3fn).float()
        elif self.kind == "e2m1":
            values = torch.tensor(_E2M1, device=codes.device)[codes.int()]
        else:
            zeros = self.middle if self.zeros is None else self.zeros[expert, blocks][:, groups]
            values = codes.float() - zeros
        scales = self.scales[expert, blocks]
        if self.scale_kind == "e8m0":
            scales = torch.exp2(scales.float() - 127)
        elif self.scale_kind:
            scales = scales.view(torch.float8_e4m3fn)
        scales = scales.float()
        if self.row_scales is not None:
            scales = scales * self.row_scales[expert, rows, None]
        return values * scales[:, groups]


def from_codes(
    kind: Kind,
    codes: Tensor,
    scales: Tensor,
    block: tuple[int, int],
    zeros: Tensor | None = None,
    column_groups: Tensor | None = None,
    global_scale: float = 1.0,
) -> Matrix:
    """One expert, from [outputs, inputs] codes that take a byte each, with its 2-D scales.

    `column_groups` is each column's place across `scales`, in place of `column // block[1]`.
    """
    outputs, inputs = codes.shape
    run, groups, order = min(block[1], inputs), None, None
    if column_groups is not None:
        # Sorted, a group's columns share one load of its scale. A rank that has only some of the
        # inputs has groups of all sizes, and looks each column's up.
        column_groups, order = column_groups.sort(stable=True)
        codes = codes.index_select(1, order)
        run = math.gcd(*(column_groups.diff().nonzero()[:, 0] + 1).tolist()) or inputs
        groups = column_groups[::run].int()
        groups = None if groups.tolist() == list(range(len(groups))) else groups
    if kind in ("uint4", "e2m1"):
        codes = torch.nn.functional.pad(codes, (0, 1)) if inputs % 2 else codes
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    scale_kind = _SCALE_KINDS.get(scales.dtype)
    row_scales = None
    if global_scale != 1:
        row_scales = torch.full((outputs,), global_scale, dtype=torch.float32, device=codes.device)

    def stacked(tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor[None].contiguous()

    return Matrix(
        kind,
        inputs,
        stacked(codes),
        stacked(scales.view(torch.uint8) if scale_kind else scales),
        min(block[0], outputs),
        run,
        scale_kind,
        *map(stacked, (zeros, row_scales, groups, order)),
    )
