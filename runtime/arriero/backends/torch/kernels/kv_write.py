"""Writes a step's keys and values into the paged cache, and can apply RoPE on the way."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from arriero.backends.torch.attention.interface import Step
from arriero.backends.torch.kernels.norm import RMSNorm


class Rotary(NamedTuple):
    """What is still to be done to queries and keys as they come out of their projection."""

    cos: Tensor
    """[tokens, rotated columns], as is `sin`. Column n turns with column n + half of those."""
    sin: Tensor
    norms: tuple[RMSNorm, RMSNorm] | None = None
    """For each query head and each key head, before the rotation. They differ only in weights."""


@triton.jit
def _rotated(
    heads, real, cos, sin, weight, eps, offset,
    SIZE: tl.constexpr, ROTATED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Loads and rotates the heads that `heads` [rows, 1] points to. Returns [rows, COLUMNS]."""
    column = tl.arange(0, COLUMNS)[None, :]
    held, turns, leads = column < SIZE, column < ROTATED, column < ROTATED // 2
    partner = tl.where(leads, column + ROTATED // 2, column - ROTATED // 2)
    own = tl.load(heads + column, real & held, 0.0).to(tl.float32)
    other = tl.load(heads + partner, real & turns, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / SIZE + eps)[:, None]
        own *= scale * (offset + tl.load(weight + column, held, 0.0).to(tl.float32))
        other *= scale * (offset + tl.load(weight + partner, turns, 0.0).to(tl.float32))
    own *= tl.load(cos + column, turns, 1.0).to(tl.float32)
    other *= tl.load(sin + column, turns, 0.0).to(tl.float32)
    return tl.where(leads, own - other, own + other)


@triton.jit(do_not_specialize=["pages", "positions"])  # Their alignment varies with the bucket.
def store(
    cache, pages, positions, keys, values, queries, new_queries,
    key_stride, key_head_stride, value_stride, value_head_stride, query_stride, query_head_stride,
    cos, sin, query_weight, key_weight, eps, offset,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROTATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VALUE: tl.constexpr,
):  # fmt: skip
    """Handles one KV head of one token, and the query heads of its group."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.arange(0, COLUMNS)[None, :]
    real = column < SIZE
    own_key = keys + token * key_stride + kv_head * key_head_stride
    if ROTATED > 0:
        cos, sin = cos + token * ROTATED, sin + token * ROTATED
        key = _rotated(own_key, real, cos, sin, key_weight, eps, offset, SIZE, ROTATED, COLUMNS)
        row = tl.arange(0, ROWS)[:, None]
        head = kv_head * GROUP + row
        own = queries + token * query_stride + head * query_head_stride
        query = _rotated(
            own, row < GROUP, cos, sin, query_weight, eps, offset, SIZE, ROTATED, COLUMNS
        )
        slot = token * KV_HEADS * GROUP + head
        tl.store(new_queries + slot * SIZE + column, query, (row < GROUP) & real)
    else:
        key = tl.load(own_key + column, real)
    own_value = values + token * value_stride + kv_head * value_head_stride
    value = tl.load(own_value + column, column < VALUE)
    place = tl.load(pages + token).to(tl.int64) * PAGE + tl.load(positions + token) % PAGE
    target = cache + (place * KV_HEADS + kv_head) * (SIZE + VALUE) + column
    tl.store(target, key, real)
    tl.store(target + SIZE, value, column < VALUE)


def write_kv(
    step: Step, cache: Tensor, queries: Tensor, keys: Tensor, values: Tensor, rotary: Rotary | None
) -> Tensor:
    """Returns the queries, rotated if `rotary` is given. Each head's columns must be adjacent."""
    tokens, kv_heads, size = keys.shape
    group = queries.shape[1] // kv_heads
    new_queries, cos, sin = queries, None, None
    norms: tuple[Tensor | None, Tensor | None, float, float] = None, None, 0.0, 0.0
    if rotary:
        new_queries = queries.new_empty(queries.shape)
        cos, sin = rotary.cos.contiguous(), rotary.sin.contiguous()
        if rotary.norms:
            query_norm, key_norm = rotary.norms
            norms = query_norm.weight, key_norm.weight, key_norm.eps, key_norm.offset
    value_size = values.shape[2]
    rows, columns = triton.next_power_of_2(group), triton.next_power_of_2(max(size, value_size))
    store[tokens, kv_heads](
        cache, step["pages"], step["positions"], keys, values, queries, new_queries,
        *keys.stride()[:2], *values.stride()[:2], *queries.stride()[:2], cos, sin, *norms,
        KV_HEADS=kv_heads, GROUP=group, SIZE=size, VALUE=value_size, PAGE=cache.shape[1],
        ROTATED=0 if cos is None else cos.shape[1], ROWS=rows, COLUMNS=columns,
        num_warps=min(8, max(1, rows * columns // 512)),
    )  # fmt: skip
    return new_queries
