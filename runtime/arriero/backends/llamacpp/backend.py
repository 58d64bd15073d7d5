"""Implements `Backend` and its optional methods on a llama.cpp context with a unified KV cache."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from gguf.constants import GGMLQuantizationType

from arriero.backends.contract import Capacity, Chunk, ChunkResult, Description
from arriero.backends.llamacpp.adapters import OVERFLOWED, Adapters
from arriero.backends.llamacpp.batching import split_step, turns
from arriero.backends.llamacpp.library import first_error, llama
from arriero.backends.llamacpp.model import Model
from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.backends.sampler import Logits, finish_chunk
from arriero.errors import ModelError, OptionError, Setting
from arriero.model.adapters.adapter import Adapter
from arriero.model.architectures.rope import Rope
from arriero.planning.facts import ModelFacts

_ROPE_TYPES = {
    "none": llama.LLAMA_ROPE_SCALING_TYPE_NONE,
    "linear": llama.LLAMA_ROPE_SCALING_TYPE_LINEAR,
    "yarn": llama.LLAMA_ROPE_SCALING_TYPE_YARN,
}


def context_params(
    capacity: Capacity, settings: LlamaCppSettings, rope: Rope | None = None
) -> llama.llama_context_params:
    params: llama.llama_context_params = llama.llama_context_default_params()
    # One pool for all sequences: any may use the whole context, and a prefix is shared, not copied.
    params.kv_unified = True
    params.swa_full = True  # Otherwise sliding-window layers forget the prefixes that we reuse.
    params.n_ctx = capacity.total_tokens
    params.n_seq_max = capacity.slots
    params.n_batch = max(capacity.step_tokens, capacity.slots)
    params.n_ubatch = min(settings.physical_batch_tokens, params.n_batch)
    params.n_outputs_max = capacity.step_outputs
    params.n_threads = settings.n_threads
    params.n_threads_batch = settings.n_threads_batch
    params.offload_kqv = settings.offload_kqv
    params.flash_attn_type = (
        llama.LLAMA_FLASH_ATTN_TYPE_AUTO
        if settings.flash_attention
        else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    )
    params.type_k = GGMLQuantizationType[settings.type_k]
    params.type_v = GGMLQuantizationType[settings.type_v]
    params.no_perf = True
    if rope:
        params.rope_scaling_type = _ROPE_TYPES[rope.type]
        params.rope_freq_scale = 1 / rope.factor
        params.yarn_orig_ctx = rope.original_context
    return params


def _bytes_of(buffer: mmap.mmap) -> "ctypes.Array[ctypes.c_uint8]":
    return (ctypes.c_uint8 * len(buffer)).from_buffer(buffer)


class _OverflowError(Exception):
    """Ends the turn of an adapter that has been switched off."""


class LlamaCppBackend:
    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        settings: LlamaCppSettings,
        facts: ModelFacts,
        scratch: Path,
        rope: Rope | None = None,
    ) -> None:
        """Takes ownership of `model`. `rope` overrides the RoPE scaling in the file.

        `scratch` is a folder for temporary files.
        """
        self.capacity = capacity
        self.description = Description(
            "llamacpp", "gpu" if settings.use_gpu else "cpu", facts.weight_type
        )
        self._model = model
        self._splits_steps = settings.flash_attention and not settings.use_gpu
        # A cell holds one token's KV. Attending to this many costs as much as a token's matmuls.
        self._cells_per_token = facts.parameters / (2 * facts.layers * facts.heads * facts.head_dim)
        # For each slot, the length of the prefix whose KV cells another slot may also hold.
        self._shared_tokens = [0] * capacity.slots
        context = llama.llama_init_from_model(
            model.handle, context_params(capacity, settings, rope)
        )
        if not context:
            raise OptionError(
                f"llama.cpp cannot set up a KV cache of {capacity.total_tokens} tokens "
                f"({first_error()}); lower ",
                Setting("max_batch_total_tokens"),
                ", or change the KV types.",
            )
        self._context = context
        memory = llama.llama_get_memory(context)
        if not memory:
            raise ModelError(
                "This is an embedding model, which cannot generate text; use a causal one."
            )
        self._memory = memory
        self._adapters = Adapters(model, context, facts, scratch)

        # The batch points into these arrays, so that a chunk is written with a few slice writes.
        size = capacity.step_tokens
        self._tokens, self._positions, self._slots = np.zeros((3, size), np.int32)
        self._wants_logits = np.zeros(size, np.int8)
        self._ones = np.ones(size, np.int32)
        self._slot_pointers = self._slots.ctypes.data + 4 * np.arange(size, dtype=np.uintp)
        int32s = ctypes.POINTER(ctypes.c_int32)
        self._batch = llama.llama_batch(
            token=self._tokens.ctypes.data_as(int32s),
            pos=self._positions.ctypes.data_as(int32s),
            n_seq_id=self._ones.ctypes.data_as(int32s),
            seq_id=self._slot_pointers.ctypes.data_as(ctypes.POINTER(int32s)),
            logits=self._wants_logits.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )
        self._row_type = ctypes.c_float * model.vocab_size

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        if not self.capacity.lora_ranks:
            return self._turn(chunks)
        results: dict[int, ChunkResult] = {}
        for adapter, turn in turns([chunk.adapter for chunk in chunks], self._adapters.active):
            if adapter not in self._adapters.overflowed:
                self._adapters.activate(adapter)
                with contextlib.suppress(_OverflowError):
                    results.update(zip(turn, self._turn([chunks[n] for n in turn]), strict=True))
            if adapter in self._adapters.overflowed:
                results.update({number: ChunkResult(error=OVERFLOWED) for number in turn})
        return [results[number] for number in range(len(chunks))]

    def _turn(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        """Runs chunks of the active adapter."""
        if len(chunks) == 1 or not self._splits_steps:
            return self._decode(chunks)
        sizes = [chunk.end - chunk.start + len(chunk.drafts) for chunk in chunks]
        cells = [chunk.end - self._shared_tokens[chunk.slot] for chunk in chunks]
        results: dict[int, ChunkResult] = {}
        for call in split_step(sizes, cells, self._cells_per_token):
            results.update(zip(call, self._decode([chunks[n] for n in call]), strict=True))
        return [results[number] for number in range(len(chunks))]

    def _decode(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        shifts, used = [], 0  # A chunk's position plus its shift is an index into the batch.
        for chunk in chunks:
            tokens = chunk.tokens
            span = slice(used, used + len(tokens))
            self._tokens[span] = tokens
            self._positions[span] = range(chunk.start, chunk.start + len(tokens))
            self._slots[span] = chunk.slot
            self._wants_logits[span] = 0
            shifts.append(used - chunk.start)
            for position in chunk.outputs:
                self._wants_logits[position + shifts[-1]] = 1
            used = span.stop
        self._batch.n_tokens = used
        probes = self._probe(chunks, shifts) if self._adapters.active else ()
        if status := llama.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode returned {status}: {first_error()}")
        if not all(np.isfinite(self._logits(0, index).max()) for index in probes):
            for chunk in chunks:
                self.release(chunk.slot)
            self._adapters.contain_overflow()
            raise _OverflowError
        return [
            finish_chunk(chunk, partial(self._logits, shift))
            for chunk, shift in zip(chunks, shifts, strict=True)
        ]

    def _probe(self, chunks: Sequence[Chunk], shifts: Sequence[int]) -> list[int]:
        """Asks for the logits of each chunk's last token, which show a NaN anywhere in its KV."""
        wanted = self._wants_logits[: self._batch.n_tokens]
        lasts = [
            shift + chunk.end + len(chunk.drafts) - 1
            for chunk, shift in zip(chunks, shifts, strict=True)
        ]
        spare = self.capacity.step_outputs - np.count_nonzero(wanted)
        wanted[[index for index in lasts if not wanted[index]][:spare]] = 1
        return [index for index in lasts if wanted[index]]

    def _logits(self, shift: int, position: int) -> Logits:
        """A view of llama.cpp's buffer, valid until the next step."""
        pointer = llama.llama_get_logits_ith(self._context, position + shift)
        row = self._row_type.from_address(ctypes.addressof(pointer.contents))
        return np.frombuffer(row, np.float32)

    def share(self, source: int, target: int, length: int) -> int:
        llama.llama_memory_seq_cp(self._memory, source, target, 0, length)
        self._shared_tokens[target] = length
        return length

    def truncate(self, slot: int, length: int) -> int:
        if llama.llama_memory_seq_rm(self._memory, slot, length, -1):
            self._shared_tokens[slot] = min(self._shared_tokens[slot], length)
            return length
        self.release(slot)
        return 0

    def save(self, slot: int) -> object:
        size = llama.llama_state_seq_get_size(self._context, slot)
        # An anonymous mapping, unlike heap memory, returns to the system when it is dropped.
        saved = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        llama.llama_state_seq_get_data(self._context, _bytes_of(saved), size, slot)
        return saved

    def restore(self, slot: int, saved: object) -> bool:
        assert isinstance(saved, mmap.mmap)
        if llama.llama_state_seq_set_data(self._context, _bytes_of(saved), len(saved), slot):
            return True
        self.release(slot)
        return False

    def add_adapter(self, adapter_id: int, adapter: Adapter) -> None:
        self._adapters.add(adapter_id, adapter)

    def remove_adapter(self, adapter_id: int) -> None:
        self._adapters.remove(adapter_id)

    def release(self, slot: int) -> None:
        llama.llama_memory_seq_rm(self._memory, slot, -1, -1)
        self._shared_tokens[slot] = 0

    def close(self) -> None:
        llama.llama_free(self._context)
        self._model.close()  # It frees its adapters too.
