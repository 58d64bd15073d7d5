"""The interface between the pooling engine and a backend. No input leaves any state behind."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from arriero.backends.contract import Description
from arriero.model.pooling.config import Encoding


@dataclass(frozen=True)
class PoolingCapacity:
    sequence_tokens: int
    """The longest input. It is at most `step_tokens`."""
    step_tokens: int
    """Tokens of all inputs in one step. Inputs are packed, with no padding."""
    step_inputs: int


class PoolingBackend(Protocol):
    """Called from one thread. An exception means that the backend can no longer be used."""

    @property
    def capacity(self) -> PoolingCapacity: ...

    @property
    def description(self) -> Description: ...

    def pool(self, inputs: Sequence[Encoding]) -> list["array[float]"]:
        """Each input's `PoolingConfig.dimensions` float32 values: pooled, and through the head.

        They are not normalized, and a score is a logit. No input is empty.
        """

    def close(self) -> None: ...
