"""Paged attention in Triton, for prompts and decoding in one step.

Counts are read on the device and grids depend on the bucket alone, so a CUDA graph can capture it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arriero.backends.paged.layout import ALL_SINGLE_TOKENS, TILE_TOKENS
from arriero.backends.torch.attention.interface import Layer, Step

_BUSY_PROGRAMS = 512  # About four for each multiprocessor of a large GPU.
_MAX_SPLITS = 32


@triton.jit
def store(
    cache, keys, values, pages, positions,
    key_stride, key_head_stride, value_stride, value_head_stride,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1)
    column = tl.arange(0, COLUMNS)
    real = column < SIZE
    place = tl.load(pages + token).to(tl.int64) * PAGE + tl.load(positions + token) % PAGE
    target = cache + (place * KV_HEADS + head) * 2 * SIZE + column
    key = tl.load(keys + token * key_stride + head * key_head_stride + column, real)
    value = tl.load(values + token * value_stride + head * value_head_stride + column, real)
    tl.store(target, key, real)
    tl.store(target + SIZE, value, real)


@triton.jit
def attend(
    output, log_sums, queries, cache, items, item_count, sequences, positions, page_table,
    query_stride, query_head_stride, table_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, TILED: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Attends for one KV head: some of a tile's tokens, or a single token over a split of its keys.

    A row is a (token, query head) pair. With several splits, `merge` combines their outputs.
    """
    item, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if item >= tl.load(item_count):
        return
    if TILED:
        skipped = part * (ROWS // GROUP)
        first = tl.load(items + 2 * item) + skipped
        count = tl.minimum(tl.load(items + 2 * item + 1) - skipped, ROWS // GROUP)
        if count <= 0:
            return
    else:
        first = tl.load(items + item)
        count = 1

    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    token, head = first + row // GROUP, kv_head * GROUP + row % GROUP
    real_row, real_column = row // GROUP < count, (column < SIZE)[None, :]
    own = queries + (token * query_stride + head * query_head_stride)[:, None] + column[None, :]
    query = tl.load(own, real_row[:, None] & real_column, 0.0)
    table = page_table + tl.load(sequences + first) * table_stride
    start = tl.load(positions + first)
    position = start + row // GROUP

    low, high = 0, start + count
    if WINDOW > 0:
        low = tl.maximum(0, start - WINDOW + 1)
    if SPLITS > 1:
        span = tl.cdiv(high - low, SPLITS * KEYS) * KEYS
        low += part * span
        high = tl.minimum(high, low + span)

    row_max = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for block in range(low, high, KEYS):
        place = block + tl.arange(0, KEYS)
        held = place < high  # Stale KV past the end may be NaN, so it is never loaded.
        page = tl.load(table + place // PAGE, held, 0).to(tl.int64)
        offset = ((page * PAGE + place % PAGE) * KV_HEADS + kv_head) * 2 * SIZE
        source = cache + offset[:, None] + column[None, :]
        key = tl.load(source, held[:, None] & real_column, 0.0)
        value = tl.load(source + SIZE, held[:, None] & real_column, 0.0)
        scores = scale * tl.dot(query, tl.trans(key), input_precision="ieee")
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh
        seen = held[None, :] & (place[None, :] <= position[:, None])
        if WINDOW > 0:
            seen &= place[None, :] > position[:, None] - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        total = rescale * total + tl.sum(weights, 1)
        update = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        acc = rescale[:, None] * acc + update
        row_max = new_max

    total = tl.where(total == 0, 1.0, total)  # A split with no keys.
    slot = token * KV_HEADS * GROUP + head
    if SPLITS > 1:
        slot = (item * KV_HEADS * GROUP + head) * SPLITS + part
        tl.store(log_sums + slot, row_max + tl.log(total), real_row)
    target = output + slot[:, None] * SIZE + column[None, :]
    tl.store(target, acc / total[:, None], real_row[:, None] & real_column)


@triton.jit
def merge(
    output, parts, log_sums, items, item_count,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    item, head = tl.program_id(0), tl.program_id(1)
    if item >= tl.load(item_count):
        return
    column = tl.arange(0, COLUMNS)
    slot = (item * HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    log_sum = tl.load(log_sums + slot)
    weights = tl.exp(log_sum - tl.max(log_sum, 0))
    each = tl.load(parts + slot[:, None] * SIZE + column[None, :], (column < SIZE)[None, :], 0.0)
    acc = tl.sum(each * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + (tl.load(items + item) * HEADS + head) * SIZE + column, acc, column < SIZE)


def paged_attention(
    step: Step, layer: Layer, cache: Tensor, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Stores the new keys and values, and attends. With `step` bound, this is an `Attend`."""
    tokens, heads, size = queries.shape
    kv_heads, group = layer.kv_heads, heads // layer.kv_heads
    queries, keys, values = (
        x if x.stride(2) == 1 else x.contiguous() for x in (queries, keys, values)
    )
    columns = max(16, triton.next_power_of_2(size))  # 16 is the least that `tl.dot` takes.
    sizes = {"SIZE": size, "COLUMNS": columns}
    layout = sizes | {"KV_HEADS": kv_heads, "PAGE": cache.shape[1]}
    strides = (*keys.stride()[:2], *values.stride()[:2])
    store[tokens, kv_heads](
        cache, keys, values, step["pages"], step["positions"], *strides, **layout
    )

    # Blocks of 16 KiB, so that two stages of keys and values fit any GPU's shared memory.
    block = min(64, max(16, (16 << 10) // (columns * queries.element_size())))

    def launch(grid: tuple[int, ...], kind: str, *targets: Tensor, **constants: int) -> None:
        attend[grid](
            *targets, queries, cache, step[f"{kind}s"], step[f"{kind}_count"],
            step["sequences"], step["positions"], step["page_table"],
            *queries.stride()[:2], step["page_table"].stride(0), layer.scale,
            GROUP=group, WINDOW=layer.window or 0, SOFTCAP=layer.softcap or 0.0,
            TILED=kind == "tile", KEYS=block, num_stages=2, **layout, **constants,
        )  # fmt: skip

    output = queries.new_zeros(queries.shape)
    rows = max(16, triton.next_power_of_2(group))
    singles = tokens if tokens <= ALL_SINGLE_TOKENS else len(step["lengths"])
    # Few tokens would leave most of the GPU idle, so their keys are split between programs.
    splits = min(
        _MAX_SPLITS, triton.next_power_of_2(max(1, _BUSY_PROGRAMS // (singles * kv_heads)))
    )
    if splits == 1:
        launch((singles, kv_heads, 1), "single", output, output, SPLITS=1, ROWS=rows)
    else:
        parts = queries.new_empty((singles, heads, splits, size), dtype=torch.float32)
        partial = parts, parts.new_empty(parts.shape[:3])
        launch((singles, kv_heads, splits), "single", *partial, SPLITS=splits, ROWS=rows)
        items = step["singles"], step["single_count"]
        merge[singles, heads](output, *partial, *items, HEADS=heads, SPLITS=splits, **sizes)
    if tokens > ALL_SINGLE_TOKENS:
        rows = max(rows, block)
        grid = len(step["tiles"]), kv_heads, triton.cdiv(TILE_TOKENS, rows // group)
        launch(grid, "tile", output, output, SPLITS=1, ROWS=rows)
    return output
