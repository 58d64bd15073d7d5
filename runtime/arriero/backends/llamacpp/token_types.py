"""Token types for BERT on llama.cpp, which gives every token type 0.

A pair is fed as embeddings instead, and its second part has the two types' difference added.
"""

from collections.abc import Sequence

import gguf
import numpy as np
from numpy.typing import NDArray

from arriero.backends.pooling.pooler import Floats
from arriero.errors import ModelError
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.pooling.config import Encoding
from arriero.model.weights import can_dequantize

_WORDS, _TYPES = "token_embd.weight", "token_types.weight"


class _Table:
    """A matrix in a mapped GGUF file, whose rows are dequantized as they are needed."""

    def __init__(self, checkpoint: GgufCheckpoint, name: str) -> None:
        tensor = checkpoint.tensors[name]
        path, shape = checkpoint.files.fetch(tensor.file), (tensor.shape[0], -1)
        self._rows = np.memmap(path, np.uint8, "r", tensor.offset, tensor.nbytes).reshape(shape)
        self._type = gguf.GGMLQuantizationType[tensor.type]

    def __getitem__(self, rows: NDArray[np.int32]) -> Floats:
        return np.array(gguf.dequantize(np.asarray(self._rows[rows]), self._type), np.float32)


def has_token_types(checkpoint: GgufCheckpoint) -> bool:
    types = checkpoint.tensors.get(_TYPES)
    return types is not None and len(types.shape) == 2 and types.shape[0] > 1


def check_tables(checkpoint: GgufCheckpoint) -> None:
    """Raises, from the header, unless `PairEmbedder` can read the file's tables."""
    for name in (_WORDS, _TYPES):
        if (tensor := checkpoint.tensors.get(name)) and not can_dequantize(tensor.type):
            raise ModelError(
                f"{checkpoint.name} has its {name} in {tensor.type}, which a reranker with token "
                "types cannot use; use another quantization of the model."
            )


class PairEmbedder:
    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self._words = _Table(checkpoint, _WORDS)
        first, second = _Table(checkpoint, _TYPES)[np.arange(2, dtype=np.int32)]
        self._difference = second - first

    def __call__(self, tokens: NDArray[np.int32], inputs: Sequence[Encoding]) -> Floats:
        """[tokens, hidden], for the packed `tokens` of `inputs`."""
        rows, start = self._words[tokens], 0
        for each in inputs:
            end = start + len(each.tokens)
            if each.first_segment is not None:
                rows[start + each.first_segment : end] += self._difference
            start = end
        return rows
