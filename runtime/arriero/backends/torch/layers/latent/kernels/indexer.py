"""The indexer of sparse attention in Triton: the scores of a token's keys, and the highest of them.

Their loops end at the token's position, so a short sequence does not pay for the longest context.
"""

import triton
import triton.language as tl

# These vary with the bucket, and Triton would compile again for each size and alignment.
_OF_THE_STEP = ["first", "sequences", "positions", "table_starts", "page_table"]


@triton.jit(do_not_specialize=_OF_THE_STEP)
def score_keys(
    scores, queries, weights, cache, first, sequences, positions, table_starts, page_table,
    score_stride, query_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, CHOSEN: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Scores one share of the keys of one token. Row 0 of `scores` is token `first`."""
    token = first + tl.program_id(0).to(tl.int64)
    length = tl.load(positions + token) + 1
    if length <= CHOSEN:
        return
    span = tl.cdiv(length, tl.num_programs(1) * KEYS) * KEYS
    low = tl.program_id(1) * span
    high = tl.minimum(length, low + span)

    head, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    own = queries + token * query_stride + head[:, None] * SIZE + column
    query = tl.load(own, (head < HEADS)[:, None] & (column < SIZE), 0.0)
    weight = tl.load(weights + token * HEADS + head, head < HEADS, 0.0)
    table = page_table + tl.load(table_starts + tl.load(sequences + token))
    target = scores + tl.program_id(0).to(tl.int64) * score_stride
    for block in range(low, high, KEYS):
        place = block + tl.arange(0, KEYS)
        held = place < high
        entry = tl.load(table + place // PAGE, held, 0).to(tl.int64) * PAGE + place % PAGE
        key = tl.load(cache + entry[:, None] * SIZE + column, held[:, None] & (column < SIZE), 0.0)
        products = tl.dot(key, tl.trans(query), input_precision="ieee")
        tl.store(target + place, tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1), held)


@triton.jit
def _ranks(scores, held):
    """Unsigned integers in the order of the floats."""
    bits = tl.load(scores, held, 0.0).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=_OF_THE_STEP)
def choose_keys(
    chosen, scores, first, sequences, positions, table_starts, page_table, score_stride,
    PAGE: tl.constexpr, CHOSEN: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Writes the cache entries of one token's CHOSEN highest scores, in the order of positions.

    A radix selection: four passes find the lowest of them, a byte each. Ties go to earlier keys.
    """
    token = first + tl.program_id(0).to(tl.int64)
    length = tl.load(positions + token) + 1
    table = page_table + tl.load(table_starts + tl.load(sequences + token))
    own, target = scores + tl.program_id(0).to(tl.int64) * score_stride, chosen + token * CHOSEN
    if length <= CHOSEN:
        for block in range(0, length, KEYS):
            place = block + tl.arange(0, KEYS)
            page = tl.load(table + place // PAGE, place < length, 0)
            tl.store(target + place, page * PAGE + place % PAGE, place < length)
        return

    byte = tl.arange(0, 256)
    lowest = tl.zeros([], tl.uint32)  # Its bytes so far.
    wanted = tl.full([], CHOSEN, tl.int32)  # Of the scores that begin with those.
    for shift in tl.static_range(24, -8, -8):
        counts = tl.zeros([256], tl.int32)
        for block in range(0, length, KEYS):
            place = block + tl.arange(0, KEYS)
            leading = _ranks(own + place, place < length) >> shift
            is_open = (place < length) & (leading >> 8 == lowest)
            counts += tl.histogram((leading & 255).to(tl.int32), 256, is_open)
        found = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= wanted, byte, 0), 0)
        wanted -= tl.sum(tl.where(byte > found, counts, 0), 0)
        lowest = lowest << 8 | found.to(tl.uint32)

    written = 0
    for block in range(0, length, KEYS):
        place = block + tl.arange(0, KEYS)
        rank = _ranks(own + place, place < length)
        is_tied = (place < length) & (rank == lowest)
        is_taken = is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= wanted)
        is_taken |= (place < length) & (rank > lowest)
        page = tl.load(table + place // PAGE, is_taken, 0)
        index = written + tl.cumsum(is_taken.to(tl.int32), 0) - 1
        tl.store(target + index, page * PAGE + place % PAGE, is_taken)
        wanted -= tl.sum(is_tied.to(tl.int32), 0)
        written += tl.sum(is_taken.to(tl.int32), 0)
