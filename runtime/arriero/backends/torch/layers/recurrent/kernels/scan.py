"""A `Recurrence` over a flat step. A program holds some columns of one head's state in registers.

Decodes and short chunks go token by token. Longer ones go in blocks, on the tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arriero.backends.torch.attention.interface import Step
from arriero.backends.torch.layers.recurrent.interface import NORM_EPS, Recurrence
from arriero.backends.torch.layers.recurrent.kernels.convolution import OF_THE_STEP

SHORT_TOKENS = 16
_TOKEN_COLUMNS = 32  # 128 bytes of each row of a state.
_LEAST_DOT_SIZE = 16


@triton.jit(do_not_specialize=OF_THE_STEP)
def scan_tokens(
    output, pool, queries, keys, values, log_decays, rates, starts, lengths, sources, targets,
    stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    DELTA_RULE: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SHORT: tl.constexpr,
):  # fmt: skip
    head, sequence = tl.program_id(1), tl.program_id(2)
    first = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - first
    if (count == 0) | (count > SHORT):
        return
    row, column = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    real = (row[:, None] < KEY) & (column[None, :] < VALUE)
    own = pool + (head * KEY + row[:, None]) * VALUE + column[None, :]
    source = tl.load(sources + sequence).to(tl.int64) * (HEADS * KEY * VALUE)
    # A new sequence's row may hold NaN, so it is never loaded.
    known_rows = tl.where(tl.load(lengths + sequence) > count, KEY, 0)
    state = tl.load(own + source, real & (row[:, None] < known_rows), 0.0)
    for offset in range(count):
        token = (first + offset).to(tl.int64)
        in_keys = token * stride + head // GROUP * KEY + row
        query = tl.load(queries + in_keys, row < KEY, 0.0).to(tl.float32)
        key = tl.load(keys + in_keys, row < KEY, 0.0).to(tl.float32)
        value = tl.load(values + token * stride + head * VALUE + column, column < VALUE, 0.0)
        value = value.to(tl.float32)
        state *= tl.exp(tl.load(log_decays + token * HEADS + head))
        if DELTA_RULE:
            query *= tl.rsqrt((tl.sum(query * query, 0) + EPS) * KEY)
            key *= tl.rsqrt(tl.sum(key * key, 0) + EPS)
            value -= tl.sum(key[:, None] * state, 0)
        state += key[:, None] * (tl.load(rates + token * HEADS + head) * value)[None, :]
        read = tl.sum(query[:, None] * state, 0)
        tl.store(output + (token * HEADS + head) * VALUE + column, read, column < VALUE)
    tl.store(own + tl.load(targets + sequence).to(tl.int64) * (HEADS * KEY * VALUE), state, real)


@triton.jit
def _inverse(lower, TOKENS: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr):
    """The inverse of `I + lower`, from those of its diagonal blocks, which double in size.

    A power series would take as few products, but its terms cancel badly where keys repeat.
    """
    row, column = tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((row ^ column) >> level == 1, lower, 0.0)
        corners = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(corners, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=OF_THE_STEP)
def scan_blocks(
    output, pool, queries, keys, values, log_decays, rates, starts, lengths, sources, targets,
    stride, sequences,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    DELTA_RULE: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SHORT: tl.constexpr, TOKENS: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The same as `_block` in cpu.py, for the chunk with the nth most tokens."""
    head, sequence = tl.program_id(1), tl.load(sequences + tl.program_id(2))
    first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if end - first <= SHORT:
        return
    row, offset = tl.arange(0, ROWS), tl.arange(0, TOKENS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = (row[:, None] < KEY) & (column < VALUE)
    own = (head * KEY + row[:, None]) * VALUE + column
    source = pool + tl.load(sources + sequence).to(tl.int64) * (HEADS * KEY * VALUE)
    known_rows = tl.where(tl.load(lengths + sequence) > end - first, KEY, 0)
    state = tl.load(source + own, real & (row[:, None] < known_rows), 0.0)
    for start in range(first, end, TOKENS):
        # Past the end the decay is 1 and the rate is 0, which leaves the state as it is.
        held, token = start + offset < end, (start + offset).to(tl.int64)
        in_keys = token[:, None] * stride + head // GROUP * KEY + row[None, :]
        real_key, real_value = held[:, None] & (row < KEY), held[:, None] & (column < VALUE)
        key = tl.load(keys + in_keys, real_key, 0.0)
        value = tl.load(values + token[:, None] * stride + head * VALUE + column, real_value, 0.0)
        rate = tl.load(rates + token * HEADS + head, held, 0.0)
        logs = tl.cumsum(tl.load(log_decays + token * HEADS + head, held, 0.0), 0)
        last = tl.min(logs, 0)
        earlier = offset[None, :] <= offset[:, None]
        between = tl.exp(tl.where(earlier, logs[:, None] - logs[None, :], float("-inf")))
        since_start, written = tl.exp(logs), value.to(tl.float32)

        # Queries and keys enter the products as they are, which is exact, and are scaled after.
        if DELTA_RULE:
            overlaps = tl.dot(key, tl.trans(key), input_precision=PRECISION)
            diagonal = offset[None, :] == offset[:, None]
            key_scale = tl.rsqrt(tl.sum(tl.where(diagonal, overlaps, 0.0), 1) + EPS)
            system = (rate * key_scale)[:, None] * between * overlaps * key_scale[None, :]
            inverse = _inverse(tl.where(diagonal, 0.0, system), TOKENS, LEVELS, PRECISION)
            known = tl.dot(key.to(tl.float32), state, input_precision=PRECISION)
            wanted = rate[:, None] * (written - (since_start * key_scale)[:, None] * known)
            written = key_scale[:, None] * tl.dot(inverse, wanted, input_precision=PRECISION)
        else:
            written *= rate[:, None]
        query = tl.load(queries + in_keys, real_key, 0.0)
        wide = query.to(tl.float32)
        read = since_start[:, None] * tl.dot(wide, state, input_precision=PRECISION)
        scores = between * tl.dot(query, tl.trans(key), input_precision=PRECISION)
        read = tl.dot(scores, written, read, input_precision=PRECISION)
        if DELTA_RULE:
            read *= tl.rsqrt((tl.sum(wide * wide, 1) + EPS) * KEY)[:, None]
        tl.store(output + (token[:, None] * HEADS + head) * VALUE + column, read, real_value)
        written *= tl.exp(last - logs)[:, None]
        state *= tl.exp(last)
        state = tl.dot(tl.trans(key).to(tl.float32), written, state, input_precision=PRECISION)
    target = pool + tl.load(targets + sequence).to(tl.int64) * (HEADS * KEY * VALUE)
    tl.store(target + own, state, real)


def longest_chunks(step: Step) -> Tensor:
    """The sequences that may have over `SHORT_TOKENS` tokens in this step, longest first."""
    most = min(len(step["lengths"]), len(step["tokens"]) // (SHORT_TOKENS + 1))
    starts: Tensor = step["starts"]
    return starts.diff().topk(most).indices if most else starts[:0]


def scan(step: Step, longest: Tensor, pool: Tensor, recurrence: Recurrence) -> Tensor:
    queries, keys, values, log_decays, rates, delta_rule = recurrence
    _, heads, key_size, value_size = pool.shape
    output = pool.new_zeros(values.shape)
    arguments = (
        *(output, pool, queries, keys, values, log_decays.contiguous(), rates.contiguous()),
        *(step["starts"], step["lengths"], step["state_sources"], step["state_targets"]),
        values.stride(0),
    )
    rows = max(_LEAST_DOT_SIZE, triton.next_power_of_2(key_size))
    sizes = {"HEADS": heads, "GROUP": heads // keys.shape[1], "KEY": key_size, "VALUE": value_size}
    sizes |= {"ROWS": rows, "SHORT": SHORT_TOKENS}
    scan_tokens[(triton.cdiv(value_size, _TOKEN_COLUMNS), heads, len(step["lengths"]))](
        *arguments, **sizes, DELTA_RULE=delta_rule, EPS=NORM_EPS, COLUMNS=_TOKEN_COLUMNS
    )
    if len(longest):
        # TF32 has as many digits as float16, and the state still adds up in float32.
        precision = "tf32x3" if keys.dtype == torch.float32 else "tf32"
        # A block's tokens and columns: the most whose operands fit in registers.
        side = _LEAST_DOT_SIZE if delta_rule or rows > 128 else 2 * _LEAST_DOT_SIZE
        scan_blocks[(triton.cdiv(value_size, side), heads, len(longest))](
            *arguments, longest, **sizes, DELTA_RULE=delta_rule, EPS=NORM_EPS,
            TOKENS=side, COLUMNS=side, LEVELS=side.bit_length() - 1, PRECISION=precision,
            num_warps=4 if rows <= 128 else 8, num_stages=2,
        )  # fmt: skip
    return output
