"""Paged attention on a CPU: copy each sequence's keys out of the cache, and attend densely."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arriero.backends.torch.attention.interface import Layer, Step, dense, visible, window_start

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
        self._groups: dict[tuple[int | None, bool], list[_Group]] = {}

    def __call__(
        self,
        layer: Layer,
        cache: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        cache = cache.flatten(0, 1)
        if layer.reads is None:
            cache.index_copy_(0, self._write_indices, torch.cat([keys, values], dim=2))
        if (kind := (layer.window, layer.chunked)) not in self._groups:
            self._groups[kind] = [
                self._group(layer, rows) for rows in self._group_rows(layer, len(cache))
            ]
        groups = self._groups[kind]

        def attend(own: Tensor, group: _Group) -> Tensor:
            held = cache.index_select(0, group.keys).view(own.shape[0], -1, *cache.shape[1:])
            held_keys, held_values = held.split([layer.head_dim, layer.value_size], dim=3)
            return dense(layer, own, held_keys, held_values, group.mask, sinks)

        if len(groups) == 1:  # Its tokens are the step's, in order.
            by_row = queries.view(*groups[0].tokens.shape, *queries.shape[1:])
            return attend(by_row, groups[0]).flatten(0, 1)
        output = queries.new_empty((*queries.shape[:2], layer.value_size))
        for group in groups:
            output[group.tokens] = attend(queries[group.tokens], group)
        return output

    def _group_rows(self, layer: Layer, cache_tokens: int) -> list[list[int]]:
        """Groups the sequences into calls: each prefill alone, and decodes by similar length.

        A shared prefix is copied for each of them, so a call is capped at the size of the cache.
        """
        starts, lengths = self._step["starts"].tolist(), self._step["lengths"].tolist()
        if layer.window:
            lengths = [min(length, layer.window) for length in lengths]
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
        first = window_start(layer, first) if layer.window else 0 * first
        wanted = first + np.arange((last - first).max() + 1)
        # Padding repeats the last key: what lies past it may be NaN, which no mask would hide.
        pages, offsets = np.divmod(np.minimum(wanted, last), self._page)
        keys = np.take_along_axis(step["page_table"][rows], pages, axis=1).astype(np.int64)
        mask = visible(layer, torch.tensor(positions[:, :, None]), torch.tensor(wanted[:, None]))
        indices = (keys * self._page + offsets).ravel()
        return _Group(torch.from_numpy(tokens), torch.from_numpy(indices), mask)
