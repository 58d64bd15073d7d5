"""Token selection in numpy, for backends whose logits are in host memory."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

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
Ids = NDArray[np.intp]

GUMBEL_BLOCK = 256  # Tokens in a block of the vocabulary; see `_gumbel_max`.
_GROUPS = 1024
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _NoTokenError(Exception):
    pass


def finish_chunk(chunk: Chunk, logits_at: Callable[[int], Logits]) -> ChunkResult:
    """Scores and samples as the chunk asks. `logits_at(position)` is read, never modified."""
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


def _draw(raw: Logits, history: Sequence[int], chunk: Chunk) -> Choice:
    sampling = chunk.sampling
    logits = _process(raw, history, chunk)
    token = int(logits.argmax())  # Finds a NaN first, if there is one.
    if not np.isfinite(logits[token]):
        raise _NoTokenError
    if sampling.temperature >= MIN_TEMPERATURE:
        size, peak = len(logits), logits[token]
        ids = _top_k(logits, sampling.top_k)  # First, so that the rest sees few tokens.
        logits = (logits if ids is None else logits[ids]) - peak
        if sampling.temperature != 1:
            logits *= 1 / sampling.temperature
        weights = np.exp(logits)
        if (kept := _filter(weights, sampling)) is not None:
            ids, logits, weights = kept if ids is None else ids[kept], logits[kept], weights[kept]
        token = _gumbel_max(weights, ids, size, sampling.seed, len(history))
        if ids is not None and sampling.logprobs == "processed":
            few, logits = logits, np.full(size, -np.inf, np.float32)
            logits[ids] = few
    if sampling.logprobs == "none":
        return Choice(token)
    return _choice(token, raw if sampling.logprobs == "raw" else logits, sampling.top_logprobs)


def _process(raw: Logits, history: Sequence[int], chunk: Chunk) -> Logits:
    """Applies bias, watermark, penalties and grammar to a copy. With none, returns `raw`."""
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


def _top_k(logits: Logits, k: int) -> Ids | None:
    """The ids of the k likeliest tokens and their ties, or None to keep all."""
    size = len(logits)
    if not 0 < k < size:
        return None
    if k > _GROUPS // 2 or size < _GROUPS:
        return np.flatnonzero(logits >= _kth_largest(logits, k))
    # At least k tokens reach the k-th largest of the groups' maxima, and few more do.
    maxima = logits[: size - size % _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    ids = np.flatnonzero(logits >= _kth_largest(maxima, k))
    few = logits[ids]
    return ids[few >= _kth_largest(few, k)]


def _kth_largest(values: Logits, k: int) -> float:
    return float(np.partition(values, len(values) - k)[len(values) - k])


def _filter(weights: Logits, s: Sampling) -> Ids | None:
    """The indices that min-p, top-p and typical-p keep, or None for all. The top weight is 1."""
    floor = s.min_p  # Top-p becomes a threshold too, which keeps ties and needs no argsort.
    if s.top_p < 1:
        total = float(weights.sum())
        # Tokens under this weigh too little, even all together, to be in the nucleus.
        least = min(1.0, (1 - s.top_p) * total / len(weights))
        likely = np.sort(weights.compress(weights >= least))[::-1]
        count = int(likely.cumsum(dtype=np.float64).searchsorted(s.top_p * total))
        floor = max(floor, float(likely[min(count, len(likely) - 1)]))
    if s.typical_p >= 1:
        return np.flatnonzero(weights >= floor) if floor else None
    indices = np.flatnonzero((weights >= floor) & (weights > 0))
    probabilities = weights[indices].astype(np.float64)
    probabilities /= probabilities.sum()
    surprisal = -np.log(probabilities)
    distance = np.abs(surprisal - (probabilities * surprisal).sum())
    order = distance.argsort()
    count = int(np.searchsorted(probabilities[order].cumsum(), s.typical_p))
    typical: Ids = indices[distance <= distance[order[min(count, len(indices) - 1)]]]
    return typical


def _gumbel_max(weights: Logits, ids: Ids | None, size: int, seed: int, position: int) -> int:
    """Samples by Gumbel-max, with noise keyed by (seed, position): a block, then a token in it.

    argmax(weight / exponential noise) equals argmax(logit + Gumbel noise). Unlike inverse-CDF
    sampling, rounding in the logits changes it only at near ties. Two rounds need a few hundred
    random numbers, where one round would need one for each token.
    """
    if ids is not None and len(ids) == 1:
        return int(ids[0])
    count = -(-size // GUMBEL_BLOCK)
    noise = exponential_noise(seed, position, count)
    blocks: NDArray[Any]
    if ids is None:
        blocks = np.add.reduceat(weights, np.arange(0, size, GUMBEL_BLOCK))
    else:
        blocks = np.bincount(ids // GUMBEL_BLOCK, weights, count)
    first = int((blocks / noise[GUMBEL_BLOCK:]).argmax()) * GUMBEL_BLOCK
    if ids is None:
        inside = weights[first : first + GUMBEL_BLOCK]
        return first + int((inside / noise[: len(inside)]).argmax())
    span = slice(*ids.searchsorted((first, first + GUMBEL_BLOCK)))
    return int(ids[span][(weights[span] / noise[ids[span] - first]).argmax()])


class _Noise(threading.local):
    """One Philox generator for each thread, rekeyed: making one costs more than sampling does."""

    def __init__(self) -> None:
        self._stream = np.random.Philox(key=0)
        self._start = self._stream.state

    def keyed(self, *key: int) -> np.random.Philox:
        self._start["state"]["key"][:] = key
        self._stream.state = self._start
        return self._stream


_NOISE = _Noise()


def exponential_noise(seed: int, position: int, blocks: int) -> NDArray[np.float64]:
    """Exp(1) noise: GUMBEL_BLOCK values for a block's tokens, then one for each block."""
    # Philox's raw stream is fixed by its definition; numpy's distributions may change.
    stream = _NOISE.keyed(seed, position)
    return -np.log(((stream.random_raw(GUMBEL_BLOCK + blocks) >> 12) + 0.5) / (1 << 52))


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
