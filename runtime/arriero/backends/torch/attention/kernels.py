"""Paged attention in Triton, for prompts and decoding in one step.

Counts are read on the device and grids depend on the bucket alone, so a CUDA graph can capture it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arriero.backends.paged.layout import ALL_SINGLE_TOKENS
from arriero.backends.torch.attention.blocks import Blocks, columns_for, single_blocks, tile_blocks
from arriero.backends.torch.attention.interface import Layer, Step
from arriero.backends.torch.attention.work import Work, split_singles, tile_chunks
from arriero.backends.torch.kernels.kv_write import Rotary, write_kv

_BUSY_PROGRAMS = 512  # About four for each multiprocessor of a large GPU.
_MERGED_AT_ONCE = 16
_MERGED_VALUES = 16 * 256  # More would not fit the registers.
_LOG2_E = 1.4426950408889634  # Scores are in base 2, which the GPU's exponential takes.
_SINK_SCALE = tl.constexpr(_LOG2_E)

# These vary with the bucket, and Triton would compile again for each size and alignment.
_OF_THE_STEP = ["item_count", "firsts", "sequences", "positions", "table_starts", "page_table"]


@triton.jit(do_not_specialize=_OF_THE_STEP)
def attend(
    output, partials, log_sums, queries, cache, items, firsts, counts, ends, item_count,
    sequences, positions, table_starts, page_table, query_stride, query_head_stride, scale, sinks,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, CHUNKED: tl.constexpr, SOFTCAP: tl.constexpr, TILED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
    VALUE_SIZE: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Attends for one KV head and one piece of `Work`: a tile, or a split of a token's keys.

    A row is a (token, query head) pair. Where a token has several splits, `merge` combines them.
    """
    piece, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    item = tl.load(items + piece)
    if item >= item_count:
        return
    part = tl.load(ends + item) - 1 - piece  # Backwards, as a chunk's last tile has the most keys.
    first = tl.load(firsts + item)
    row, count = tl.arange(0, ROWS), 1
    if TILED:
        skipped = part * ROWS // GROUP
        row += part * ROWS % GROUP
        count = tl.minimum(tl.load(firsts + item + 1) - first, tl.cdiv((part + 1) * ROWS, GROUP))
        first, count = first + skipped, count - skipped

    column, value_column = tl.arange(0, COLUMNS), tl.arange(0, VALUE_COLUMNS)[None, :]
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    real_row, real_column = token < count, (column < SIZE)[None, :]
    real_value = value_column < VALUE_SIZE
    own = queries + first.to(tl.int64) * query_stride
    own += (token * query_stride + head * query_head_stride)[:, None] + column[None, :]
    query = tl.load(own, real_row[:, None] & real_column, 0.0)
    table = page_table + tl.load(table_starts + tl.load(sequences + first))
    start = tl.load(positions + first)
    position = start + token

    low, high = 0, start + count
    # Pages before `low` may be gone, or another sequence's, so they are never loaded.
    if CHUNKED:
        low = start - start % WINDOW
    elif WINDOW > 0:
        low = tl.maximum(0, start - WINDOW + 1)
    if not TILED:
        splits = tl.load(counts + item)
        span = tl.cdiv(high - low, splits * KEYS) * KEYS
        low += part * span
        high = tl.minimum(high, low + span)

    row_max = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # One more key, with a value of zero. Of a token's splits, one has it.
        sink = tl.load(sinks + head, real_row, 0.0).to(tl.float32) * _SINK_SCALE
        if not TILED:
            sink = tl.where(part == 0, sink, row_max)
        row_max, total = tl.maximum(sink, row_max), total + 1
    acc = tl.zeros([ROWS, VALUE_COLUMNS], tl.float32)
    for block in range(low, high, KEYS):
        place = block + tl.arange(0, KEYS)
        held = place < high  # Stale KV past the end may be NaN, so it is never loaded.
        page = tl.load(table + place // PAGE, held, 0).to(tl.int64)
        offset = ((page * PAGE + place % PAGE) * KV_HEADS + kv_head) * (SIZE + VALUE_SIZE)
        source = cache + offset[:, None]
        key = tl.load(source + column[None, :], held[:, None] & real_column, 0.0)
        value = tl.load(source + value_column + SIZE, held[:, None] & real_value, 0.0)
        scores = scale * tl.dot(query, tl.trans(key), input_precision="ieee")
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh
        seen = held[None, :]
        if TILED:
            seen = place[None, :] <= position[:, None]
            if CHUNKED:
                seen &= place[None, :] >= (position - position % WINDOW)[:, None]
            elif WINDOW > 0:
                seen &= place[None, :] > position[:, None] - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        total = rescale * total + tl.sum(weights, 1)
        acc = tl.dot(weights.to(value.dtype), value, rescale[:, None] * acc, input_precision="ieee")
        row_max = new_max

    total = tl.where(total == 0, 1.0, total)  # A split with no keys.
    acc /= total[:, None]
    real = real_row[:, None] & real_value
    if not TILED:  # noqa: SIM102, as this is decided at compile time and the next is not.
        if splits > 1:
            slot = piece * KV_HEADS * GROUP + head
            tl.store(log_sums + slot, row_max + tl.log2(total), real_row)
            tl.store(partials + slot[:, None] * VALUE_SIZE + value_column, acc, real)
            return
    target = output + first.to(tl.int64) * KV_HEADS * GROUP * VALUE_SIZE
    target += (token * KV_HEADS * GROUP + head)[:, None] * VALUE_SIZE
    tl.store(target + value_column, acc, real)


@triton.jit(do_not_specialize=["item_count"])
def merge(
    output, partials, log_sums, items, firsts, counts, ends, item_count,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Combines one head's splits, for the token with the nth most keys."""
    item, head = tl.load(items) + tl.program_id(0), tl.program_id(1)
    splits = tl.load(counts + item, item < item_count, 0)
    if splits <= 1:
        return
    end, column = tl.load(ends + item), tl.arange(0, COLUMNS)
    # Each of SPLITS lanes keeps sums of its own, so that the loop needs no reduction.
    lane_max = tl.full([SPLITS], -1e30, tl.float32)
    total = tl.zeros([SPLITS], tl.float32)
    acc = tl.zeros([SPLITS, COLUMNS], tl.float32)
    for block in range(end - splits, end, SPLITS):
        piece = block + tl.arange(0, SPLITS)
        slot, held = piece * HEADS + head, piece < end
        log_sum = tl.load(log_sums + slot, held, float("-inf"))
        source = partials + slot[:, None] * SIZE + column[None, :]
        each = tl.load(source, held[:, None] & (column < SIZE)[None, :], 0.0)
        new_max = tl.maximum(lane_max, log_sum)
        weights, rescale = tl.exp2(log_sum - new_max), tl.exp2(lane_max - new_max)
        total = rescale * total + weights
        acc = rescale[:, None] * acc + weights[:, None] * each
        lane_max = new_max
    shares = tl.exp2(lane_max - tl.max(lane_max, 0))
    merged = tl.sum(acc * shares[:, None], 0) / tl.sum(total * shares, 0)
    slot_out = tl.load(firsts + item).to(tl.int64) * HEADS + head
    tl.store(output + slot_out * SIZE + column, merged, column < SIZE)


class TritonAttention:
    """An `Attend` for one step with packed page tables. Layers of one kind share their `Work`."""

    def __init__(self, step: Step, capability: tuple[int, int]) -> None:
        self._step, self._capability = step, capability
        self._work: dict[object, tuple[Work, Work | None]] = {}

    def __call__(
        self,
        layer: Layer,
        cache: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        rotary: Rotary | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        step, (tokens, heads, size), value_size = self._step, queries.shape, layer.value_size
        kv_heads, group = layer.kv_heads, heads // layer.kv_heads
        queries, keys, values = (
            x if x.stride(2) == 1 else x.contiguous() for x in (queries, keys, values)
        )
        if layer.reads is None:
            queries = write_kv(step, cache, queries, keys, values, rotary)

        columns, shares = columns_for(value_size), triton.cdiv(_BUSY_PROGRAMS, kv_heads)
        for_tiles = tile_blocks(layer, queries.dtype, self._capability)
        kind = layer.window, layer.chunked, kv_heads, group, for_tiles.rows
        if kind not in self._work:
            tiles = tile_chunks(step, group, for_tiles.rows) if tokens > ALL_SINGLE_TOKENS else None
            self._work[kind] = split_singles(step, layer.window, shares, layer.chunked), tiles
        singles, tiles = self._work[kind]

        output = queries.new_zeros((tokens, heads, value_size))  # No program writes the padding.
        partials = queries.new_empty((2 * shares, heads, value_size), dtype=torch.float32)
        targets = output, partials, partials.new_empty(partials.shape[:2])

        def launch(work: Work, blocks: Blocks) -> None:
            attend[(len(work.items) * kv_heads,)](
                *targets, queries, cache, *work, len(work.counts),
                step["sequences"], step["positions"], step["table_starts"], step["page_table"],
                *queries.stride()[:2], layer.scale * _LOG2_E, sinks,
                KV_HEADS=kv_heads, GROUP=group, SIZE=size, PAGE=cache.shape[1],
                WINDOW=layer.window or 0, CHUNKED=layer.chunked,
                SOFTCAP=(layer.softcap or 0.0) * _LOG2_E,
                TILED=work is tiles, ROWS=blocks.rows, KEYS=blocks.keys,
                COLUMNS=columns_for(size), VALUE_SIZE=value_size, VALUE_COLUMNS=columns,
                num_warps=blocks.warps, num_stages=blocks.stages, maxnreg=blocks.registers,
            )  # fmt: skip

        launch(singles, single_blocks(layer, queries.dtype))
        merge[min(len(singles.counts), shares), heads](
            *targets, *singles, len(singles.counts),
            HEADS=heads, SIZE=value_size, SPLITS=min(_MERGED_AT_ONCE, _MERGED_VALUES // columns),
            COLUMNS=columns,
            maxnreg=128,  # Left to choose, ptxas may spill to fit in more programs.
        )  # fmt: skip
        if tiles:
            launch(tiles, for_tiles)
        return output
