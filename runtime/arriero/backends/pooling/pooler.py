"""Turns hidden states on the host into results: the pooling, and then the head."""

from array import array
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from arriero.model.pooling.config import Encoding, PoolingMode
from arriero.model.pooling.weights import Dense

Floats = NDArray[np.float32]


def _weighted_mean(rows: Floats, first: int) -> Floats:
    weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float32)
    mean: Floats = (rows * weights[:, None]).sum(0) / weights.sum()
    return mean


# Each takes the pooled tokens' rows, and the position of the first of them.
_POOLERS: dict[PoolingMode, Callable[[Floats, int], Floats]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.sum(0) / np.float32(len(rows)),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / np.float32(len(rows) ** 0.5),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, _: rows[-1],
}


def pool(hidden: Floats, inputs: Sequence[Encoding], modes: Sequence[PoolingMode]) -> Floats:
    """From the packed inputs' [tokens, hidden] to [inputs, modes * hidden]."""
    pooled, start = np.empty((len(inputs), len(modes), hidden.shape[1]), np.float32), 0
    for result, each in zip(pooled, inputs, strict=True):
        end, first = start + len(each.tokens), min(each.unpooled, len(each.tokens) - 1)
        for index, mode in enumerate(modes):
            result[index] = _POOLERS[mode](hidden[start + first : end], first)
        start = end
    return pooled.reshape(len(inputs), -1)


def through_head(pooled: Floats, head: Sequence[Dense]) -> list["array[float]"]:
    for layer in head:
        # Not BLAS, whose idle threads would spin on the cores that the next step needs.
        pooled = np.einsum("ni,oi->no", pooled, layer.weight)
        if layer.bias is not None:
            pooled += layer.bias
        if layer.activation == "tanh":
            pooled = np.tanh(pooled)
    return [array("f", row.tobytes()) for row in pooled]
