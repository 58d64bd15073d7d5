"""Paged attention on a CPU: copy each sequence's keys out of the cache, and attend densely."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arriero.backends.torch.attention.interface import Layer, Step, dense, visible

_PADDING_TOKENS = 64  # Extra padding allowed, so that a sequence shares a call with longer ones.


class _Group(NamedTuple):
    tokens: Tensor
    """[rows, q], as indices into the step."""
    keys: Tensor
    """[rows * k], as indices into the cache."""
    mask: Tensor


class CpuPagedAttention:
    """Attention for one step. Layers with the same window share their indices and masks."""

    def __init__(self, step: Step, page_tokens: int) -> None:
        self._step = step
        self._page = page_tokens
        count = step["starts"][-1]
        indices = step["pages"].astype(np.int64) * page_tokens + step["positions"] % page_tokens
        self._write_indices = torch.from_numpy(indices[:count])
        self._groups: dict[int | None, list[_Group]] = {}

    def __call__(
        self, layer: Layer, cache: Tensor, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        cache = cache.flatten(0, 1)
        cache.index_copy_(0, self._write_indices, torch.stack([keys, values], dim=2))
        if layer.window not in self._groups:
            self._groups[layer.window] = [
                self._group(layer, r) for r in self._group_rows(len(cache))
            ]
        groups = self._groups[layer.window]

        def attend(own: Tensor, group: _Group) -> Tensor:
            held = cache.index_select(0, group.keys).view(own.shape[0], -1, *cache.shape[1:])
            held_keys, held_values = held.unbind(3)
            return dense(layer, own, held_keys, held_values, group.mask)

        if len(groups) == 1:  # Its tokens are the step's, in order.
            by_row = queries.view(*groups[0].tokens.shape, *queries.shape[1:])
            return attend(by_row, groups[0]).flatten(0, 1)
        output = torch.empty_like(queries)
        for group in groups:
            output[group.tokens] = attend(queries[group.tokens], group)
        return output

    def _group_rows(self, cache_tokens: int) -> list[list[int]]:
        """Groups the sequences into calls: each prefill alone, and decodes by similar length.

        A shared prefix is copied for each of them, so a call is capped at the size of the cache.
        """
        starts, lengths = self._step["starts"].tolist(), self._step["lengths"].tolist()
        rows = range(self._step["sequence_count"][0])
        groups = [[row] for row in rows if starts[row + 1] - starts[row] > 1]
        singles = (row for row in rows if starts[row + 1] - starts[row] == 1)
        longest = -1
        for row in sorted(singles, key=lengths.__getitem__):
            if lengths[row] > longest or (len(groups[-1]) + 1) * lengths[row] > cache_tokens:
                groups.append([])
                longest = lengths[row] * 5 // 4 + _PADDING_TOKENS
            groups[-1].append(row)
        return [sorted(group) for group in groups]

    def _group(self, layer: Layer, rows: list[int]) -> _Group:
        step = self._step
        count = step["starts"][rows[0] + 1] - step["starts"][rows[0]]
        tokens: NDArray[np.int64] = step["starts"][rows, None] + np.arange(count)
        positions = step["positions"][tokens]
        first, last = positions[:, :1], positions[:, -1:]
        first = np.maximum(0, first - layer.window + 1) if layer.window else 0 * first
        wanted = first + np.arange((last - first).max() + 1)
        # Padding repeats the last key: what lies past it may be NaN, which no mask would hide.
        pages, offsets = np.divmod(np.minimum(wanted, last), self._page)
        keys = np.take_along_axis(step["page_table"][rows], pages, axis=1).astype(np.int64)
        mask = visible(layer, torch.tensor(positions[:, :, None]), torch.tensor(wanted[:, None]))
        indices = (keys * self._page + offsets).ravel()
        return _Group(torch.from_numpy(tokens), torch.from_numpy(indices), mask)
