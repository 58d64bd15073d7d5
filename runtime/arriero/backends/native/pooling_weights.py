"""Packs an embedder's or a reranker's weights: a GGUF's as stored, and safetensors encoded."""

from functools import partial

import gguf
import numpy as np
from numpy.typing import NDArray

from arriero.backends.native import library
from arriero.backends.native.library import Matrix
from arriero.backends.native.weights import PackedWeights
from arriero.errors import ModelError
from arriero.model.architectures.llama_config import EMBEDDING, ModelConfig
from arriero.model.conversion import tensors
from arriero.model.pooling.encoder import POSITIONS, TOKEN_TYPES, encoder_shapes
from arriero.model.pooling.weights import PoolingWeights

_RUN_WEIGHTS = 1 << 17  # Encoded at a time, so that the copies stay in the processor's caches.
_MOST_ENCODERS = 2  # Threads. Each holds a block of the source in float32.


class PackedPoolingWeights(PackedWeights):
    def __init__(self, source: PoolingWeights, kernels: int, weight_type: str) -> None:
        """`weight_type` applies to safetensors."""
        config = source.config
        if isinstance(config, ModelConfig):
            shapes, embedding, is_llama = (
                config.tensor_shapes(),
                EMBEDDING,
                config.family == "llama",
            )
        else:
            shapes, embedding, is_llama = encoder_shapes(config), POSITIONS, False
        super().__init__(kernels, shapes, config.norm_eps)
        self._source, self._weight_type = source, weight_type
        self._is_gguf = source.in_gguf(embedding) is not None
        self.permutes_qk = self._is_gguf and is_llama

    def read(self, threads: int) -> None:
        super().read(threads if self._is_gguf else min(threads, _MOST_ENCODERS))

    def _values(self, name: str) -> NDArray[np.float32]:
        values, config = np.concatenate(list(self._source.blocks(name))), self._source.config
        if self.permutes_qk and name.endswith(("q_proj.bias", "k_proj.bias")):
            assert isinstance(config, ModelConfig)
            values = tensors.permute_qk(values, config.head_dim)
        return values.reshape(-1)

    def _reserve(self, name: str) -> Matrix:
        type_name = self._weight_type
        if name in (POSITIONS, TOKEN_TYPES):  # Small, and part of every token: not quantized.
            type_name = "F32" if self._is_gguf else type_name.replace("Q8_0", "F16")
        elif stored := self._source.in_gguf(name):
            return self._reserve_as_stored(name, *stored)
        kind, (rows, columns) = gguf.GGMLQuantizationType[type_name], self._shapes[name]
        # Zeros complete each row's last block, so Q8_0 holds any width.
        padded = columns + -columns % library.GROUP
        start = self._arena.take(self._packed_bytes(kind, rows, padded)).ctypes.data
        self._unread.append(partial(self._encode, name, Matrix(start, None, kind, rows, padded)))
        return Matrix(start, None, kind, rows, columns)

    def _encode(self, name: str, padded: Matrix) -> None:
        type_name, columns = gguf.GGMLQuantizationType(padded.type).name, self._shapes[name][1]
        size = max(1, _RUN_WEIGHTS // (self.panel_rows * padded.columns)) * self.panel_rows
        # The kernels pack whole panels, and the source's blocks may end anywhere.
        run, first, filled = np.zeros((size, padded.columns), np.float32), 0, 0
        for block in self._source.blocks(name):
            rest = block.reshape(-1, columns)
            while count := min(len(rest), size - filled, padded.rows - first - filled):
                run[filled : filled + count, :columns], rest = rest[:count], rest[count:]
                filled += count
                if filled in (size, padded.rows - first):
                    data = np.frombuffer(tensors.encode(run[:filled], type_name, name), np.uint8)
                    self._pack(data, padded, first, filled)
                    first, filled = first + filled, 0
        if first < padded.rows:
            raise ModelError(f"{name} is truncated; download or copy the model again.")
