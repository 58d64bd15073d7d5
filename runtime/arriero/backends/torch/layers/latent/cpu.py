"""Latent attention in plain torch, in blocks, so that a long context needs no more memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from arriero.backends.paged.layout import Shapes
from arriero.backends.torch.attention.interface import Step
from arriero.backends.torch.layers.latent.interface import LatentStep

_BLOCK_KEYS = 2048
_BLOCK_VALUES = 1 << 22  # In any one temporary tensor: 16 MiB of float32.


class _Sequence:
    def __init__(self, tokens: range, length: int, table: Tensor, page: int) -> None:
        self._tokens, self._cached = tokens, length - len(tokens)
        pages = table[: -(-length // page), None].long()
        self.entries = (pages * page + torch.arange(page)).flatten()[:length]
        """By position. What lies past the last may be NaN, which no mask would hide."""

    def blocks(
        self, size: int, low: int = 0, high: int | None = None
    ) -> Iterator[tuple[slice, int]]:
        """Blocks of its tokens in the step, of positions from `low` to `high`, and their ends."""
        end = len(self.entries) if high is None else min(high, len(self.entries))
        offset, size = self._tokens.start - self._cached, max(1, size)
        for start in range(max(low, self._cached), end, size):
            stop = min(start + size, end)
            yield slice(offset + start, offset + stop), stop


class CpuLatentStep(LatentStep):
    def __init__(self, step: Step, shapes: Shapes) -> None:
        super().__init__(step, shapes)
        starts, lengths = step["starts"].tolist(), step["lengths"].tolist()
        self._sequences = [
            _Sequence(range(*starts[row : row + 2]), lengths[row], table, self._page)
            for row, table in enumerate(step["page_table"][: int(step["sequence_count"])])
        ]

    def choose(self, cache: Tensor, queries: Tensor, weights: Tensor, most: int) -> Tensor:
        chosen = torch.empty((len(queries), most), dtype=torch.int32)
        for sequence in self._sequences:
            widest = max(len(sequence.entries), queries.shape[1] * _BLOCK_KEYS)
            for tokens, end in sequence.blocks(_BLOCK_VALUES // widest, low=most):
                own, entries = queries[tokens].float(), sequence.entries[:end]
                parts = [
                    weights[tokens, None] @ (own @ cache[block].float().T).relu_()
                    for block in entries.split(_BLOCK_KEYS)
                ]
                scores = torch.cat(parts, dim=2)[:, 0]
                scores.masked_fill_(_later(len(own), end, range(end)), -torch.inf)
                chosen[tokens] = entries[scores.topk(most, sorted=False).indices].int()
        return chosen

    def attend(
        self, cache: Tensor, queries: Tensor, rotated: Tensor, scale: float, chosen: Tensor | None
    ) -> Tensor:
        _, heads, size = queries.shape
        output = queries.new_zeros(queries.shape)
        most = None if chosen is None else chosen.shape[1]

        def scaled(tokens: slice) -> Tensor:
            return torch.cat([queries[tokens], rotated[tokens]], dim=2).float().mul_(scale)

        for sequence in self._sequences:
            for tokens, end in sequence.blocks(_BLOCK_VALUES // (heads * _BLOCK_KEYS), high=most):
                output[tokens] = _over_all(scaled(tokens), cache, sequence.entries[:end], size)
            if chosen is None or most is None:
                continue
            for tokens, _ in sequence.blocks(_BLOCK_VALUES // (most * cache.shape[1]), low=most):
                keys = cache[chosen[tokens]].float()
                output[tokens] = (scaled(tokens) @ keys.mT).softmax(-1) @ keys[..., :size]
        return output


def _later(tokens: int, end: int, keys: range) -> Tensor:
    """[tokens, keys]: whether the key comes after the token. Those are the last before `end`."""
    return torch.arange(keys.start, keys.stop) > torch.arange(end - tokens, end)[:, None]


def _over_all(queries: Tensor, cache: Tensor, entries: Tensor, size: int) -> Tensor:
    """Attention of the last tokens of `entries`, with a running softmax over blocks of keys."""
    tokens, end = len(queries), len(entries)
    highest = queries.new_full((*queries.shape[:2], 1), -torch.inf)
    total, sums = torch.zeros_like(highest), torch.zeros_like(queries[..., :size])
    for start in range(0, end, _BLOCK_KEYS):
        keys = cache.index_select(0, entries[start : start + _BLOCK_KEYS]).float()
        scores = queries @ keys.T
        if start + len(keys) > end - tokens + 1:
            later = _later(tokens, end, range(start, start + len(keys)))
            scores.masked_fill_(later[:, None], -torch.inf)
        # Every token sees the first key, so this is finite.
        before, highest = highest, torch.maximum(highest, scores.amax(2, keepdim=True))
        weights, rescale = scores.sub_(highest).exp_(), (before - highest).exp_()
        total = rescale * total + weights.sum(2, keepdim=True)
        sums = rescale * sums + weights @ keys[:, :size]
    return sums / total
