"""Token selection on the device. backends/sampler.py is the reference for what each option means.

Options are data, so no request causes a compilation. A stage that no row needs is skipped.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from arriero.backends.contract import MAX_TOP_LOGPROBS, MIN_TEMPERATURE
from arriero.backends.paged.sampling_metadata import FLOATS, INTEGERS, LOGPROBS

Options = dict[str, Array]  # Each is [rows, 1].

_BLOCK = 256
_LARGE = float(np.finfo(np.float32).max) / 2


def sample(raw: Array, packed: Options, biases: Array, masks: Array, history: Array) -> Array:
    """Returns the rows that `Runner.fetch` describes. `history` holds the cache's token ids."""
    columns = (*packed["integers"].T, *_as_floats(packed["floats"]).T)
    o = {name: column[:, None] for name, column in zip(INTEGERS + FLOATS, columns, strict=True)}
    rows = jnp.arange(len(raw))[:, None]
    width = raw.shape[1]

    def bits(which: int) -> Array:
        return jnp.unpackbits(masks[:, which], axis=1, count=width, bitorder="little") > 0

    x = _when(
        biases[:, 1] != 0, lambda x: x.at[rows, biases[:, 0]].add(_as_floats(biases[:, 1])), raw
    )
    x = _when(o["watermark_delta"] != 0, lambda x: x + o["watermark_delta"] * bits(1), x)
    x = _when(o["penalized"], lambda x: _penalize(x, o, packed["page_table"], history), x)
    x = _when(o["masked"], lambda x: jnp.where(bits(0) | (o["masked"] == 0), x, -jnp.inf), x)

    best, peak = x.argmax(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
    is_random = o["temperature"] >= MIN_TEMPERATURE

    def draw(_: object) -> tuple[Array, Array]:
        scaled = _filter((x - peak) / jnp.where(is_random, o["temperature"], 1), o, is_random)
        return jnp.where(is_random, _gumbel_max(jnp.exp(scaled), o), best), scaled

    token, x = lax.cond(is_random.any(), draw, lambda _: (best, x), None)
    token = jnp.where(o["given"] >= 0, o["given"], token)

    def report(_: object) -> Array:
        logprobs = jax.nn.log_softmax(jnp.where(o["logprobs"] == LOGPROBS["raw"], raw, x))
        chosen = jnp.take_along_axis(logprobs, token, axis=1)
        return jnp.hstack([_as_int32(chosen), *_top_logprobs(logprobs, o["top_logprobs"].max())])

    nothing = jnp.zeros((len(raw), 1 + 2 * MAX_TOP_LOGPROBS), jnp.int32)
    details = lax.cond(o["logprobs"].any(), report, lambda _: nothing, None)
    # XLA's max may drop a NaN, so check for one separately.
    finite = jnp.isfinite(peak) & ~jnp.isnan(raw).any(axis=1, keepdims=True)
    return jnp.hstack([jnp.where(finite, token, -1).astype(jnp.int32), details])


def _when(wanted: Array, change: Callable[[Array], Array], x: Array) -> Array:
    result: Array = lax.cond(wanted.any(), change, lambda x: x, x)
    return result


def _as_floats(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _as_int32(floats: Array) -> Array:
    return lax.bitcast_convert_type(floats, jnp.int32)


def _penalize(x: Array, o: Options, page_table: Array, history: Array) -> Array:
    rows, page = jnp.arange(len(x))[:, None], history.shape[1]
    length = o["length"] * o["penalized"]

    def count(number: Array, counts: tuple[Array, Array]) -> tuple[Array, Array]:
        indices, tokens = number * page + jnp.arange(page), history[page_table[:, number]]
        held = indices < length
        generated = held & (indices >= o["prompt_length"])
        return counts[0].at[rows, tokens].add(held), counts[1].at[rows, tokens].add(generated)

    zeros = jnp.zeros(x.shape, jnp.int32)
    seen, output = lax.fori_loop(0, -(-length.max() // page), count, (zeros, zeros))
    penalty = jnp.maximum(o["repetition_penalty"], 1 / _LARGE * 4)  # Less would be flushed to zero.
    changed = jnp.where(x < 0, x * penalty, x / penalty)
    changed -= o["relative_frequency_penalty"] * (seen / o["length"])
    x = jnp.where(seen > 0, changed.clip(-_LARGE, _LARGE), x)
    result: Array = x - o["frequency_penalty"] * output - o["presence_penalty"] * (output > 0)
    return result


def _filter(x: Array, o: Options, is_random: Array) -> Array:
    """Sets the logits that top-k, top-p, min-p or typical-p drop to -inf. `x` peaks at 0."""

    def keep(wanted: Array, kept: Callable[[Array], Array], x: Array) -> Array:
        wanted &= is_random
        return _when(wanted, lambda x: jnp.where(kept(x) | ~wanted, x, -jnp.inf), x)

    def nucleus(key: Array, x: Array, share: Array) -> Array:
        weights = jnp.exp(x)
        return _highest(key, weights, share * weights.sum(axis=1, keepdims=True))

    def typical(x: Array) -> Array:
        surprisal = -jax.nn.log_softmax(x)
        terms = jnp.where(x > -jnp.inf, jnp.exp(-surprisal) * surprisal, 0)
        distance = jnp.abs(surprisal - terms.sum(axis=1, keepdims=True))
        return nucleus(-distance, x, o["typical_p"])

    x = keep(o["top_k"] > 0, lambda x: _highest(x, jnp.ones_like(x), o["top_k"]), x)
    x = keep(o["top_p"] < 1, lambda x: nucleus(x, x, o["top_p"]), x)
    x = keep(o["min_p"] > 0, lambda x: jnp.exp(x) >= o["min_p"], x)
    return keep(o["typical_p"] < 1, typical, x)


def _highest(key: Array, weights: Array, enough: Array) -> Array:
    """A mask of the fewest tokens, by descending key, whose weights reach `enough`, and their ties.

    Keys are at most 0, so the bits of their magnitudes sort as they do. The threshold is found
    one bit at a time, as sorting the vocabulary is slow on a TPU.
    """
    depth = _as_int32(jnp.abs(key))

    def next_bit(number: Array, floor: Array) -> Array:
        trial = floor | (1 << (30 - number))
        above = jnp.where(depth < trial, weights, 0).sum(axis=1, keepdims=True)
        return jnp.where((above < enough) | (above == 0), trial, floor)

    floor: Array = lax.fori_loop(0, 31, next_bit, jnp.zeros((len(key), 1), jnp.int32))
    return depth <= floor


def _gumbel_max(weights: Array, o: Options) -> Array:
    """Samples by Gumbel-max in two rounds, as backends/sampler.py does: a block, then a token."""

    def one(weights: Array, low: Array, high: Array, length: Array) -> Array:
        blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)
        seed = lax.bitcast_convert_type(jnp.concatenate([high, low]), jnp.uint32)
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), length[0])
        bits = jax.random.bits(key, (len(blocks) + _BLOCK,), jnp.uint32)
        noise = -jnp.log(((bits >> 9) + 0.5) / (1 << 23))
        block = (blocks.sum(axis=1) / noise[_BLOCK:]).argmax()
        return block * _BLOCK + (blocks[block] / noise[:_BLOCK]).argmax(keepdims=True)

    return jax.vmap(one)(weights, o["seed_low"], o["seed_high"], o["length"])


def _top_logprobs(logprobs: Array, count: Array) -> tuple[Array, Array]:
    """The top `count` tokens and logprobs, by repeated argmax, as `count` is usually small."""
    indices = jnp.arange(logprobs.shape[1])

    def take(rank: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        left, tokens, values = state
        best = left.argmax(axis=1).astype(jnp.int32)
        tokens, values = tokens.at[:, rank].set(best), values.at[:, rank].set(left.max(axis=1))
        return jnp.where(indices == best[:, None], -jnp.inf, left), tokens, values

    shape = len(logprobs), MAX_TOP_LOGPROBS
    start = logprobs, jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)
    _, tokens, values = lax.fori_loop(0, count, take, start)
    return tokens, _as_int32(values)
