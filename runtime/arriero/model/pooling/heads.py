"""The linear layers that follow the pooling, in either format."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from arriero.errors import ModelError
from arriero.model.pooling.weights import Dense


@dataclass(frozen=True)
class HeadLayer:
    """A `Dense` whose shapes are checked, and whose values are not yet read."""

    outputs: int
    has_bias: bool
    activation: Literal["identity", "tanh"]
    blocks: Callable[[str], Iterator[NDArray[np.float32]]]
    """Takes "weight" or "bias"."""


def load_head(layers: list[HeadLayer]) -> list[Dense]:
    return [
        Dense(
            np.concatenate(list(layer.blocks("weight"))),
            np.concatenate(list(layer.blocks("bias"))).ravel() if layer.has_bias else None,
            layer.activation,
        )
        for layer in layers
    ]


def with_truncation(head: list[Dense], pooled: int, dimensions: int) -> list[Dense]:
    """The head, with only its first `dimensions` outputs. `pooled` is the size of its input."""
    if head:
        last = head[-1]
        bias = None if last.bias is None else last.bias[:dimensions]
        return [*head[:-1], Dense(last.weight[:dimensions], bias, last.activation)]
    if dimensions < pooled:
        return [Dense(np.eye(dimensions, pooled, dtype=np.float32), None, "identity")]
    return []


def check_one_label(labels: int, model: str) -> None:
    if labels != 1:
        raise ModelError(
            f"{model} is a classifier with {labels} labels, and a reranker gives one score; "
            "use a cross-encoder with one label."
        )
