"""Launches the latent kernels. Grids depend on the bucket alone, so a CUDA graph can hold them."""

import math

import torch
import triton
from torch import Tensor

from arriero.backends.paged.layout import ALL_SINGLE_TOKENS, Shapes
from arriero.backends.torch.attention.blocks import Blocks, columns_for
from arriero.backends.torch.attention.interface import Step
from arriero.backends.torch.attention.kernels import merge
from arriero.backends.torch.attention.work import Work, deal, split_singles, tile_chunks
from arriero.backends.torch.layers.latent.interface import LatentStep
from arriero.backends.torch.layers.latent.kernels.attention import attend_latents
from arriero.backends.torch.layers.latent.kernels.blocks import attention_blocks, index_blocks
from arriero.backends.torch.layers.latent.kernels.indexer import choose_keys, score_keys

_BUSY_PROGRAMS = 256  # About two for each multiprocessor of a large GPU, which holds no more.
_MERGED_AT_ONCE = 4
_LEAST_SPLIT_KEYS = 128
_SCORE_BYTES = 256 << 20  # The indexer takes a step's tokens in as many turns as this needs.
_CHOSEN_AT_ONCE = 2048
_LOG2_E = math.log2(math.e)  # Scores are in base 2, which the GPU's exponential takes.


class TritonLatentStep(LatentStep):
    """For packed page tables. All layers have the same sizes, and share their `Work`."""

    def __init__(self, step: Step, shapes: Shapes, capability: tuple[int, int]) -> None:
        super().__init__(step, shapes)
        self._capability = capability
        self._context = shapes.pages_per_sequence * shapes.page_tokens
        self._tables = [step[n] for n in ("sequences", "positions", "table_starts", "page_table")]
        self._work: tuple[Work, Work | None] | None = None

    def choose(self, cache: Tensor, queries: Tensor, weights: Tensor, most: int) -> Tensor:
        tokens, heads, size = queries.shape
        blocks = index_blocks(heads, queries.dtype)
        rows = min(tokens, max(1, _SCORE_BYTES // (4 * self._context)))
        scores = queries.new_empty((rows, self._context), dtype=torch.float32)
        chosen = queries.new_empty((tokens, most), dtype=torch.int32)
        weights = weights.contiguous()
        for first in range(0, tokens, rows):
            count = min(rows, tokens - first)
            score_keys[count, triton.cdiv(2 * _BUSY_PROGRAMS, count)](
                scores, queries, weights, cache, first, *self._tables,
                self._context, queries.stride(0),
                HEADS=heads, SIZE=size, PAGE=self._page, CHOSEN=most,
                ROWS=blocks.rows, KEYS=blocks.keys, COLUMNS=columns_for(size),
                num_warps=blocks.warps, num_stages=blocks.stages, maxnreg=blocks.registers,
            )  # fmt: skip
            choose_keys[(count,)](
                chosen, scores, first, *self._tables, self._context,
                PAGE=self._page, CHOSEN=most, KEYS=_CHOSEN_AT_ONCE, num_warps=16,
            )  # fmt: skip
        return chosen

    def attend(
        self, cache: Tensor, queries: Tensor, rotated: Tensor, scale: float, chosen: Tensor | None
    ) -> Tensor:
        tokens, heads, size = queries.shape
        for_singles, for_tiles = (
            attention_blocks(rows, queries.dtype, self._capability) for rows in (heads, None)
        )
        head_blocks = triton.cdiv(heads, for_singles.rows)
        shares = triton.cdiv(_BUSY_PROGRAMS, head_blocks)
        most = 0 if chosen is None else chosen.shape[1]
        if not self._work:
            step, is_tiled = self._step, tokens > ALL_SINGLE_TOKENS and not most
            self._work = (
                _split_all(step, most, shares) if most else split_singles(step, None, shares),
                tile_chunks(step, heads, for_tiles.rows) if is_tiled else None,
            )
        singles, tiles = self._work

        output = queries.new_zeros(queries.shape)  # No program writes the bucket's padding.
        partials = queries.new_empty((2 * shares, heads, size), dtype=torch.float32)
        targets = output, partials, partials.new_empty(partials.shape[:2])

        def launch(work: Work, blocks: Blocks, programs: int) -> None:
            attend_latents[(len(work.items) * programs,)](
                *targets, queries, rotated, cache, chosen, *work, len(work.counts), *self._tables,
                *queries.stride()[:2], *rotated.stride()[:2], scale * _LOG2_E,
                HEADS=heads, SIZE=size, ROPE=rotated.shape[2], PAGE=self._page, CHOSEN=most,
                TILED=work is tiles, ROWS=blocks.rows, KEYS=blocks.keys,
                COLUMNS=columns_for(size), ROPE_COLUMNS=columns_for(rotated.shape[2]),
                num_warps=blocks.warps, num_stages=blocks.stages, maxnreg=blocks.registers,
            )  # fmt: skip

        launch(singles, for_singles, head_blocks)
        merge[min(len(singles.counts), shares), heads](
            *targets, *singles, len(singles.counts),
            HEADS=heads, SIZE=size, SPLITS=_MERGED_AT_ONCE, COLUMNS=columns_for(size), maxnreg=128,
        )  # fmt: skip
        if tiles:
            launch(tiles, for_tiles, 1)
        return output


def _split_all(step: Step, keys: int, shares: int) -> Work:
    """Each token has its own choice of `keys`, so all are single, and all are split alike."""
    tokens, device = len(step["tokens"]), step["tokens"].device
    splits = max(1, min(shares // tokens, keys // _LEAST_SPLIT_KEYS))
    firsts = torch.arange(tokens, dtype=torch.int32, device=device)
    return deal(firsts, splits * (firsts < step["starts"][-1]), tokens * splits)
