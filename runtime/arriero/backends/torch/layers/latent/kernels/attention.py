"""Latent attention in Triton. A block of keys is read once, for all of a program's heads, and is
its own block of values."""

import triton
import triton.language as tl

# These vary with the bucket, and Triton would compile again for each size and alignment.
_OF_THE_STEP = ["item_count", "firsts", "sequences", "positions", "table_starts", "page_table"]


@triton.jit(do_not_specialize=_OF_THE_STEP)
def attend_latents(
    output, partials, log_sums, queries, rotated, cache, chosen, items, firsts, counts, ends,
    item_count, sequences, positions, table_starts, page_table,
    query_stride, query_head_stride, rotated_stride, rotated_head_stride, scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr,
    CHOSEN: tl.constexpr, TILED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    COLUMNS: tl.constexpr, ROPE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Attends for one piece of `Work`: a tile, or a split of a token's keys for ROWS of its heads.

    A row is a (token, head) pair. Unless CHOSEN is 0, a token sees only the
    entries in its row of `chosen`. Where a token has several splits, `merge` combines them.
    """
    head_blocks: tl.constexpr = 1 if TILED else (HEADS + ROWS - 1) // ROWS
    piece = tl.program_id(0) // head_blocks  # Programs that read the same keys run together.
    item = tl.load(items + piece)
    if item >= item_count:
        return
    part = tl.load(ends + item) - 1 - piece  # Backwards, as a chunk's last tile has the most keys.
    first = tl.load(firsts + item)
    row, count = tl.program_id(0) % head_blocks * ROWS + tl.arange(0, ROWS), 1
    if TILED:
        skipped = part * ROWS // HEADS
        row += part * ROWS % HEADS
        count = tl.minimum(tl.load(firsts + item + 1) - first, tl.cdiv((part + 1) * ROWS, HEADS))
        first, count = first + skipped, count - skipped

    column, rope_column = tl.arange(0, COLUMNS)[None, :], tl.arange(0, ROPE_COLUMNS)[None, :]
    token, head = (first + row // HEADS).to(tl.int64), (row % HEADS).to(tl.int64)
    real_row = row // HEADS < count
    real = real_row[:, None] & (column < SIZE)
    own = (token * query_stride + head * query_head_stride)[:, None]
    query = tl.load(queries + own + column, real, 0.0)
    own = (token * rotated_stride + head * rotated_head_stride)[:, None]
    rope_query = tl.load(rotated + own + rope_column, real_row[:, None] & (rope_column < ROPE), 0.0)
    table = page_table + tl.load(table_starts + tl.load(sequences + first))
    start = tl.load(positions + first)
    position = start + row // HEADS

    low, high = 0, start + count
    if CHOSEN > 0:
        high = tl.minimum(high, CHOSEN)
    if not TILED:
        splits = tl.load(counts + item)
        span = tl.cdiv(high, splits * KEYS) * KEYS
        low = part * span
        high = tl.minimum(high, low + span)

    row_max = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for block in range(low, high, KEYS):
        place = block + tl.arange(0, KEYS)
        held = place < high  # Stale entries past the end may be NaN, so they are never loaded.
        if CHOSEN > 0:
            entry = tl.load(chosen + first.to(tl.int64) * CHOSEN + place, held, 0)
        else:
            entry = tl.load(table + place // PAGE, held, 0) * PAGE + place % PAGE
        source = cache + entry.to(tl.int64)[:, None] * (SIZE + ROPE)
        latent = tl.load(source + column, held[:, None] & (column < SIZE), 0.0)
        rope_key = tl.load(source + SIZE + rope_column, held[:, None] & (rope_column < ROPE), 0.0)
        scores = tl.dot(rope_query, tl.trans(rope_key), input_precision="ieee")
        scores = scale * tl.dot(query, tl.trans(latent), scores, input_precision="ieee")
        seen = held[None, :]
        if TILED:
            seen = place[None, :] <= position[:, None]
        scores = tl.where(seen, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        total = rescale * total + tl.sum(weights, 1)
        acc = tl.dot(
            weights.to(latent.dtype), latent, rescale[:, None] * acc, input_precision="ieee"
        )
        row_max = new_max

    total = tl.where(total == 0, 1.0, total)  # A split with no keys.
    acc /= total[:, None]
    if not TILED:  # noqa: SIM102, as this is decided at compile time and the next is not.
        if splits > 1:
            slot = piece * HEADS + head
            tl.store(log_sums + slot, row_max + tl.log2(total), real_row)
            tl.store(partials + slot[:, None] * SIZE + column, acc, real)
            return
    tl.store(output + (token * HEADS + head)[:, None] * SIZE + column, acc, real)
