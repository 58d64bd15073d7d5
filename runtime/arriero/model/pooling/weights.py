"""A pooling model's network and head as plain tensors, for the backends that do not use
transformers' loader."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from arriero.errors import ModelError
from arriero.model.architectures.llama_config import ModelConfig
from arriero.model.formats.gguf_header import GgufTensor


class NotImplementedHereError(ModelError):
    """The model may be sound, but our own code cannot run it."""

    def __init__(self, model: str, feature: str, backend: Literal["torch", "llamacpp"]) -> None:
        super().__init__(
            f"{model} has {feature}, which only the {backend} backend can run; serve it with that."
        )


@dataclass(frozen=True)
class EncoderConfig:
    """BERT, RoBERTa and XLM-R: absolute positions, LayerNorm after each residual, and GELU."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    positions: int
    """Rows in the table of position embeddings."""
    first_position: int
    """The row of an input's first token. RoBERTa and XLM-R start at 2."""
    token_types: int
    norm_eps: float
    gelu: Literal["erf", "tanh"]


@dataclass(frozen=True)
class Dense:
    """One layer of the head, which follows the pooling."""

    weight: NDArray[np.float32]
    """[outputs, inputs]."""
    bias: NDArray[np.float32] | None
    activation: Literal["identity", "tanh"]


class PoolingWeights(Protocol):
    """An encoder's tensors have the names of transformers' BertModel, as in
    encoder.layer.0.attention.self.query.weight. A decoder's have those of `Weights`, and no head.
    """

    @property
    def config(self) -> EncoderConfig | ModelConfig: ...

    def rope_frequencies(self) -> list[float]: ...

    def blocks(self, name: str) -> Iterator[NDArray[np.float32]]:
        """The tensor as [rows, columns] blocks, in transformers' row order. A vector has one."""

    def in_gguf(self, name: str) -> tuple[Path, GgufTensor] | None:
        """Where a GGUF has the tensor, to run it in its own type. None for safetensors.

        There the rows of q_proj and k_proj are permuted if the family is llama.
        """
