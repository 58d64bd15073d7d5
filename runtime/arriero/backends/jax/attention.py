"""Paged attention on one device, in Pallas or plain XLA. In and out: [tokens, heads, size]."""

import jax.numpy as jnp
from jax import Array, lax

from arriero.backends.paged.layout import ALL_SINGLE_TOKENS, TILE_TOKENS

Step = dict[str, Array]

_KERNEL_KV_TOKENS = 512  # Per block. Two blocks must fit the smallest TPU's vector memory.
_KERNEL_QUERIES = 32
_SINGLES_AT_ONCE = 8
_MASKED = -1e30


def kernel_inputs(queries: Array, kv: Array, step: Step, first_page: Array) -> tuple[Array, ...]:
    table = step["page_table"] + first_page
    return queries, kv, step["lengths"], table, step["starts"], step["sequence_count"]


def ragged_kernel(queries: Array, kv: Array, step: Step, first_page: Array, scale: float) -> Array:
    """Attention by the TPU's Pallas kernel."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    pages = min(max(1, _KERNEL_KV_TOKENS // kv.shape[1]), step["page_table"].shape[1])
    result: Array = ragged_paged_attention(
        *kernel_inputs(queries, kv, step, first_page),
        sm_scale=scale,
        num_kv_pages_per_block=pages,
        num_queries_per_block=min(_KERNEL_QUERIES, len(queries)),
    )
    # The kernel leaves padding rows unwritten.
    return jnp.where(jnp.arange(len(queries))[:, None, None] < step["starts"][-1], result, 0)


def plain(queries: Array, kv: Array, step: Step, first_page: Array, scale: float) -> Array:
    """Attention in plain XLA. Loop bounds are dynamic, so the cost follows the pages in use."""
    total = len(queries)

    def attend(output: Array, tokens: Array, real: Array) -> Array:
        """`tokens` is [rows, queries], and each row belongs to one sequence."""
        tokens = jnp.where(real, tokens, total)
        sequences = step["sequences"].at[tokens[:, 0]].get(mode="clip")
        positions = step["positions"].at[tokens].get(mode="fill", fill_value=0)
        table = step["page_table"][sequences] + first_page
        own = queries.at[tokens].get(mode="clip")
        return output.at[tokens].set(_over_pages(own, kv, table, positions, scale), mode="drop")

    def singles(number: Array | int, output: Array, width: int = _SINGLES_AT_ONCE) -> Array:
        indices = number * width + jnp.arange(width)
        tokens = step["singles"].at[indices].get(mode="clip")
        return attend(output, tokens[:, None], (indices < step["single_count"])[:, None])

    def tile(number: Array, output: Array) -> Array:
        first, count = step["tiles"][number]
        offsets = jnp.arange(TILE_TOKENS)[None]
        return attend(output, first + offsets, offsets < count)

    output = jnp.zeros_like(queries)
    if total <= ALL_SINGLE_TOKENS:
        return singles(0, output, total)
    output = lax.fori_loop(0, -(-step["single_count"] // _SINGLES_AT_ONCE), singles, output)
    result: Array = lax.fori_loop(0, step["tile_count"], tile, output)
    return result


def _over_pages(queries: Array, kv: Array, table: Array, positions: Array, scale: float) -> Array:
    """Online softmax by page. queries: [rows, q, heads, size]; positions: [rows, q]."""
    rows, count, _, size = queries.shape
    page, groups = kv.shape[1], kv.shape[2] // 2
    grouped = queries.reshape(rows, count, groups, -1, size).transpose(0, 2, 1, 3, 4)
    last = positions.max(axis=1)

    def add_page(number: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row_max, total, acc = state
        block = kv.at[table[:, number]].get(mode="promise_in_bounds")
        indices = number * page + jnp.arange(page)
        # Stale KV past the sequence's end may be NaN, which a weight of zero would not hide.
        block = jnp.where((indices <= last[:, None])[:, :, None, None], block, 0)
        block = block.reshape(rows, page, groups, 2, size).transpose(3, 0, 2, 1, 4)
        scores = scale * einsum("rgqhd,rgpd->rgqhp", grouped, block[0])
        visible = indices <= positions[:, None, :, None, None]
        scores = jnp.where(visible, scores, _MASKED)
        new_max = jnp.maximum(row_max, scores.max(axis=-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        acc = rescale * acc + einsum("rgqhp,rgpd->rgqhd", weights.astype(kv.dtype), block[1])
        return new_max, rescale * total + weights.sum(axis=-1, keepdims=True), acc

    zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = (zeros + _MASKED, zeros, jnp.zeros(grouped.shape, jnp.float32))
    _, total, acc = lax.fori_loop(0, last.max() // page + 1, add_page, start)
    result: Array = (acc / total).transpose(0, 2, 1, 3, 4).reshape(queries.shape)
    return result.astype(queries.dtype)


def einsum(axes: str, first: Array, second: Array) -> Array:
    """Accumulates in float32, and keeps TPUs and GPUs from narrowing float32 inputs."""
    precision = lax.Precision.HIGHEST if first.dtype == jnp.float32 else None
    return jnp.einsum(axes, first, second, precision=precision, preferred_element_type=jnp.float32)
