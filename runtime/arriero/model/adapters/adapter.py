"""A LoRA adapter as the engine and the backends see it, whatever format it was stored in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class LoraModule:
    """One linear layer that an adapter changes, from W x to W x + B A x."""

    name: str
    """As in transformers' causal model: model.layers.0.self_attn.q_proj."""
    rank: int
    inputs: int
    outputs: int


class Adapter(Protocol):
    """Downloaded, and checked against its base model. Its weights are finite and fit float16."""

    @property
    def modules(self) -> Sequence[LoraModule]: ...

    @property
    def rank(self) -> int:
        """The largest rank of a module. It is what the adapter takes of `Capacity.lora_ranks`."""

    @property
    def identity(self) -> str:
        """A hash of the weights, the same on every replica."""

    @property
    def revision(self) -> str | None:
        """The revision that its source resolved to."""

    def read(self, module: LoraModule) -> tuple[memoryview, memoryview]:
        """A as [rank, inputs] and B as [outputs, rank], in float32 and in transformers' row order.

        The adapter's scale is in B. `numpy.asarray` takes both without a copy.
        """
