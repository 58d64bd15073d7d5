"""The structure of BERT, RoBERTa and XLM-R, as a program."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from arriero.backends.native.library import Tensor
from arriero.backends.native.program import KvCache, Program
from arriero.backends.native.weights import PackedWeights
from arriero.model.pooling.config import Encoding
from arriero.model.pooling.weights import EncoderConfig


@dataclass(frozen=True)
class EncoderInputs:
    """Each token's rows in the two tables that are added to its embedding."""

    config: EncoderConfig
    positions: NDArray[np.int32]
    token_types: NDArray[np.int32]

    def write(self, row: int, encoding: Encoding) -> None:
        count, first = len(encoding.tokens), self.config.first_position
        if first + count > self.config.positions:
            raise ValueError("An input is longer than the model's positions.")
        positions, types = self.positions[row : row + count], self.token_types[row : row + count]
        positions[:] = np.arange(first, first + count)
        # RoBERTa counts from its padding token's id. That token has this position, and no count.
        if first and first - 1 in encoding.tokens:
            counted = np.not_equal(encoding.tokens, first - 1)
            positions[:] = counted.cumsum() * counted + first - 1
        types[:] = 0
        if encoding.first_segment is not None and self.config.token_types > 1:
            types[encoding.first_segment :] = 1


def build(
    program: Program, config: EncoderConfig, weights: PackedWeights, cache: KvCache, selects: bool
) -> tuple[Tensor, EncoderInputs]:
    """Returns the last hidden state. If it `selects`, that has only the step's output rows."""
    hidden, queries, keys, values, attended = (program.tensor(config.hidden_size) for _ in range(5))
    inner = program.tensor(config.intermediate_size)

    program.embed(weights.matrix("embeddings.word_embeddings"), hidden)
    token_types = program.add_rows(weights.matrix("embeddings.token_type_embeddings"), hidden)
    positions = program.add_rows(weights.matrix("embeddings.position_embeddings"), hidden)
    program.layer_norm(hidden, *weights.layer_norm("embeddings.LayerNorm"))
    for layer in range(config.layers):
        block = f"encoder.layer.{layer}"
        program.linear(
            hidden,
            None,
            (weights.matrix(f"{block}.attention.self.query"), queries),
            (weights.matrix(f"{block}.attention.self.key"), keys),
            (weights.matrix(f"{block}.attention.self.value"), values),
        )
        program.attention((queries, keys, values), attended, cache, layer, None, bidirectional=True)
        if selects and layer == config.layers - 1:
            program.select_outputs(hidden, attended)
        program.add_linear(attended, weights.matrix(f"{block}.attention.output.dense"), hidden)
        program.layer_norm(hidden, *weights.layer_norm(f"{block}.attention.output.LayerNorm"))

        program.gelu(hidden, weights.matrix(f"{block}.intermediate.dense"), inner, config.gelu)
        program.add_linear(inner, weights.matrix(f"{block}.output.dense"), hidden)
        program.layer_norm(hidden, *weights.layer_norm(f"{block}.output.LayerNorm"))
    return hidden, EncoderInputs(config, positions, token_types)
