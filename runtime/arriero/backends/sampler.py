"""Token selection in numpy, for backends whose logits are in host memory."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from arriero.backends.contract import (
    MIN_TEMPERATURE,
    NO_TOKEN,
    Choice,
    Chunk,
    ChunkResult,
    Sampling,
)
from arriero.backends.watermark import red_list

Logits = NDArray[np.float32]

RACE_BLOCK = 256
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _NoTokenError(Exception):
    pass


def finish_chunk(chunk: Chunk, logits_at: Callable[[int], Logits]) -> ChunkResult:
    """Scores and draws as the chunk asks. `logits_at` takes a position; its rows stay unchanged."""
    result = ChunkResult()
    sampling, history = chunk.sampling, chunk.history
    try:
        # Extreme penalties overflow to infinity, which `_process` brings back into range.
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            for position in chunk.scored:
                token = history[position + 1]
                result.scored.append(_choice(token, logits_at(position), sampling.top_logprobs))
            for index in range(1 + len(chunk.drafts) if chunk.draw else 0):
                so_far = [*history, *chunk.drafts[:index]] if index else history
                choice = _draw(logits_at(len(so_far) - 1), so_far, chunk)
                result.drawn.append(choice)
                if index < len(chunk.drafts) and choice.token != chunk.drafts[index]:
                    break
    except _NoTokenError:
        result.error = NO_TOKEN
    return result


def _draw(raw: Logits, history: list[int], chunk: Chunk) -> Choice:
    sampling = chunk.sampling
    logits = _process(raw, history, chunk)
    token = int(logits.argmax())  # Finds a NaN first, if there is one.
    if not np.isfinite(logits[token]):
        raise _NoTokenError
    if sampling.temperature >= MIN_TEMPERATURE:
        logits = logits - logits[token]
        if sampling.temperature != 1:
            logits *= 1 / sampling.temperature
        weights = np.exp(logits)
        kept = _filter(logits, weights, sampling)
        if kept is not None:
            weights *= kept
            if sampling.logprobs == "processed":
                logits[~kept] = -np.inf
        token = _race(weights, sampling.seed, len(history))
    if sampling.logprobs == "none":
        return Choice(token)
    return _choice(token, raw if sampling.logprobs == "raw" else logits, sampling.top_logprobs)


def _process(raw: Logits, history: list[int], chunk: Chunk) -> Logits:
    """Bias, watermark, penalties and grammar. Copies only when there is something to do."""
    s = chunk.sampling
    whole_history = s.repetition_penalty != 1 or s.relative_frequency_penalty
    output_only = s.frequency_penalty or s.presence_penalty
    if not (s.logit_bias or s.watermark or whole_history or output_only or chunk.allowed):
        return raw
    logits = raw.copy()
    if s.logit_bias:
        logits[list(s.logit_bias)] += list(s.logit_bias.values())
    if s.watermark:
        logits += s.watermark.delta
        red = red_list(history[-1], len(logits), s.watermark.gamma)
        logits[red] -= s.watermark.delta
    if whole_history:
        seen, counts = np.unique(history, return_counts=True)
        values, penalty = logits[seen].astype(np.float64), s.repetition_penalty
        values = np.where(values < 0, values * penalty, values / penalty)
        values -= s.relative_frequency_penalty * counts / len(history)
        logits[seen] = values.clip(-_FLOAT32_MAX / 2, _FLOAT32_MAX / 2)
    if output_only and len(history) > chunk.prompt_length:
        seen, counts = np.unique(history[chunk.prompt_length :], return_counts=True)
        logits[seen] -= s.frequency_penalty * counts + s.presence_penalty
    if chunk.allowed:
        bits = np.frombuffer(chunk.allowed, np.uint8)
        logits[np.unpackbits(bits, count=len(logits), bitorder="little") == 0] = -np.inf
    return logits


def _filter(logits: Logits, weights: Logits, s: Sampling) -> NDArray[np.bool_] | None:
    """The tokens that stay. `logits` peak at 0, and `weights` is their exponential.

    Each filter but the last is a floor on the weight, so ties stay and no index is ever sorted.
    """
    size = len(logits)
    kept = None
    if 0 < s.top_k < size:
        kept = logits >= np.partition(logits, size - s.top_k)[size - s.top_k]
    if s.top_p < 1:
        pool = weights if kept is None else weights[kept]
        total = float(pool.sum())
        # Tokens under this floor weigh too little, even all together, to be in the nucleus.
        likely = np.sort(pool[pool >= min(1.0, (1 - s.top_p) * total / len(pool))])[::-1]
        count = int(np.searchsorted(likely.cumsum(dtype=np.float64), s.top_p * total))
        kept = _both(kept, weights >= likely[min(count, len(likely) - 1)])
    if s.min_p > 0:
        kept = _both(kept, weights >= s.min_p)
    if s.typical_p < 1:
        ids = np.flatnonzero(_both(kept, weights > 0))
        probabilities = weights[ids].astype(np.float64)
        probabilities /= probabilities.sum()
        surprise = -np.log(probabilities)
        distance = np.abs(surprise - (probabilities * surprise).sum())
        order = distance.argsort()
        count = int(np.searchsorted(probabilities[order].cumsum(), s.typical_p))
        kept = np.zeros(size, np.bool_)
        kept[ids[distance <= distance[order[min(count, len(ids) - 1)]]]] = True
    return kept


def _both(first: NDArray[np.bool_] | None, second: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return second if first is None else first & second


def _race(weights: Logits, seed: int, position: int) -> int:
    """Draws a token in proportion to its weight: first a block of the vocabulary, then one in it.

    The winner has the largest weight over exponential noise. Unlike a cumulative sum, that is
    moved by rounding in the logits only at near ties; two rounds need far less noise than one.
    """
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), RACE_BLOCK))
    noise = race_noise(seed, position, len(blocks))
    first = int((blocks / noise[RACE_BLOCK:]).argmax()) * RACE_BLOCK
    inside = weights[first : first + RACE_BLOCK]
    return first + int((inside / noise[: len(inside)]).argmax())


def race_noise(seed: int, position: int, blocks: int) -> NDArray[np.float64]:
    """For the places in a block, and then for the blocks."""
    # Philox's raw stream is fixed by its definition; numpy's distributions may change.
    stream = np.random.Philox(key=np.array([seed, position], np.uint64))
    return -np.log(((stream.random_raw(RACE_BLOCK + blocks) >> 12) + 0.5) / (1 << 52))


def _choice(token: int, logits: Logits, top: int) -> Choice:
    peak = float(logits.max())
    if not np.isfinite(peak):
        raise _NoTokenError
    normalizer = peak + float(np.log(np.exp(logits - peak).sum()))
    choice = Choice(token, float(logits[token]) - normalizer)
    if top:
        cut = max(0, len(logits) - top)
        floor = max(float(np.partition(logits, cut)[cut]), -_FLOAT32_MAX)
        ids = np.flatnonzero(logits >= floor)
        best = ids[np.argsort(-logits[ids], kind="stable")[:top]]
        choice.top = [(int(other), float(logits[other]) - normalizer) for other in best]
    return choice
