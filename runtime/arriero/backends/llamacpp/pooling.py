"""Implements `PoolingBackend` on one llama.cpp context."""

import ctypes
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from arriero.backends.contract import Capacity, Description
from arriero.backends.llamacpp.backend import context_params
from arriero.backends.llamacpp.batching import pack_inputs
from arriero.backends.llamacpp.library import first_error, llama
from arriero.backends.llamacpp.model import Model
from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.backends.llamacpp.token_types import PairEmbedder
from arriero.backends.pooling import pooler
from arriero.backends.pooling.contract import PoolingCapacity
from arriero.errors import ModelError, OptionError, Reason, Setting
from arriero.model.architectures.rope import Rope
from arriero.model.pooling.config import Encoding, PoolingMode
from arriero.model.pooling.weights import Dense
from arriero.planning.memory import whole_granules

# Attention and its mask grow with the square of a call, so short inputs are packed only this far.
_PACKED_TOKENS = {"cpu": 256, "gpu": 2048}
# llama.cpp sets a row of logits aside for each sequence, even for an encoder. Its limit is 256.
_PACKED_INPUTS = {"cpu": 32, "gpu": 128}


@dataclass(frozen=True)
class Readout:
    """How hidden states become a result."""

    pooling_type: int
    """llama.cpp's own pooling. With LLAMA_POOLING_TYPE_NONE, we pool by `modes`."""
    modes: Sequence[PoolingMode]
    head: Sequence[Dense]
    """The layers that llama.cpp does not apply itself."""


class LlamaCppPooling:
    def __init__(
        self,
        model: Model,
        capacity: PoolingCapacity,
        description: Description,
        settings: LlamaCppSettings,
        readout: Readout,
        pairs: PairEmbedder | None = None,
        rope: Rope | None = None,
    ) -> None:
        """Takes ownership of `model`. `rope` overrides the RoPE scaling in the file."""
        self.capacity, self.description = capacity, description
        self._model, self._readout, self._pairs = model, readout, pairs
        self._packed = min(capacity.step_tokens, _PACKED_TOKENS[description.device])
        self._inputs = min(capacity.step_inputs, self._packed, _PACKED_INPUTS[description.device])
        if model.is_recurrent:  # llama.cpp runs these one by one, and each would take a state.
            self._inputs = 1
        tokens = max(self._packed, capacity.sequence_tokens)
        sizes = Capacity(self._inputs, tokens, whole_granules(tokens), tokens, tokens)
        params = context_params(sizes, settings, rope)
        params.n_ubatch = tokens  # llama.cpp attends and pools only within one of these.
        params.embeddings, params.pooling_type = True, readout.pooling_type
        context = llama.llama_init_from_model(model.handle, params)
        if not context:
            model.close()
            raise OptionError(
                f"llama.cpp cannot set up inputs of {tokens} tokens ({first_error()}); lower ",
                Setting("max_input_tokens"),
                ".",
                reason=Reason.INSUFFICIENT_MEMORY,
            )
        self._context = context
        self._memory = llama.llama_get_memory(context)  # An encoder has none.
        self._pools = readout.pooling_type != llama.LLAMA_POOLING_TYPE_NONE
        if self._memory and not self._pools:
            self.close()  # It would compute and keep every token's logits too.
            raise ModelError(
                "llama.cpp cannot leave the prompt out of a decoder's pooling (include_prompt); "
                "serve the safetensors checkpoint."
            )
        self._width = llama.llama_model_n_embd_out(model.handle)

    def pool(self, inputs: Sequence[Encoding]) -> list["array[float]"]:
        results: dict[int, array[float]] = {}
        for call in pack_inputs([len(each.tokens) for each in inputs], self._packed, self._inputs):
            pooled = self._pooled([inputs[number] for number in call])
            results.update(zip(call, pooler.through_head(pooled, self._readout.head), strict=True))
        return [results[number] for number in range(len(inputs))]

    def _pooled(self, inputs: Sequence[Encoding]) -> pooler.Floats:
        tokens = self._decode(inputs)
        if not self._pools:
            states = llama.llama_get_embeddings(self._context)
            hidden = np.ctypeslib.as_array(states, (tokens, self._width))
            return pooler.pool(hidden, inputs, self._readout.modes)
        rows = (llama.llama_get_embeddings_seq(self._context, n) for n in range(len(inputs)))
        return np.stack([np.ctypeslib.as_array(row, (self._width,)) for row in rows])

    def _decode(self, inputs: Sequence[Encoding]) -> int:
        """Runs each input as a sequence of its own, and returns the count of their tokens."""
        lengths = [len(each.tokens) for each in inputs]
        tokens = np.concatenate([each.tokens for each in inputs], dtype=np.int32)
        positions = np.concatenate([np.arange(length) for length in lengths], dtype=np.int32)
        sequences = np.arange(len(inputs), dtype=np.int32).repeat(lengths)
        pointers = sequences.ctypes.data + 4 * np.arange(len(tokens), dtype=np.uintp)
        ones, outputs = np.ones_like(tokens), np.ones(len(tokens), np.int8)
        int32s, floats = ctypes.POINTER(ctypes.c_int32), ctypes.POINTER(ctypes.c_float)
        rows = self._pairs(tokens, inputs) if self._pairs else None
        batch = llama.llama_batch(
            n_tokens=len(tokens),
            token=tokens.ctypes.data_as(int32s) if rows is None else None,
            embd=None if rows is None else rows.ctypes.data_as(floats),
            pos=positions.ctypes.data_as(int32s),
            n_seq_id=ones.ctypes.data_as(int32s),
            seq_id=pointers.ctypes.data_as(ctypes.POINTER(int32s)),
            logits=outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )
        if self._memory:
            llama.llama_memory_clear(self._memory, False)
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}: {first_error()}")
        return len(tokens)

    def close(self) -> None:
        llama.llama_free(self._context)
        self._model.close()
