"""Implements `Backend` and its optional methods on a llama.cpp context with a unified KV cache."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf.constants import GGMLQuantizationType

from arriero.backends.contract import Capacity, Chunk, ChunkResult, Description
from arriero.backends.llamacpp.adapters import OVERFLOWED, Adapters
from arriero.backends.llamacpp.batching import of_equal_size, split_step, turns
from arriero.backends.llamacpp.library import first_error, llama
from arriero.backends.llamacpp.model import Model
from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.backends.llamacpp.slots import SEPARATE_CACHES, Slots
from arriero.backends.sampler import Logits, finish_chunk
from arriero.errors import OptionError, Setting
from arriero.model.adapters.adapter import Adapter
from arriero.model.architectures.rope import Rope
from arriero.planning.facts import ModelFacts
from arriero.planning.memory import whole_granules

_ROPE_TYPES = {
    "none": llama.LLAMA_ROPE_SCALING_TYPE_NONE,
    "linear": llama.LLAMA_ROPE_SCALING_TYPE_LINEAR,
    "yarn": llama.LLAMA_ROPE_SCALING_TYPE_YARN,
}


def context_params(
    capacity: Capacity, settings: LlamaCppSettings, rope: Rope | None = None, unified: bool = True
) -> llama.llama_context_params:
    params: llama.llama_context_params = llama.llama_context_default_params()
    # One pool for all sequences: any may use the whole context, and a prefix is shared, not copied.
    params.kv_unified = unified
    # In a cache of full size, sliding-window layers mostly keep the prefixes that we reuse.
    params.swa_full = unified and not capacity.window_cache_tokens
    params.n_ctx = capacity.total_tokens
    if not unified:
        params.n_ctx = capacity.all_slots * whole_granules(capacity.sequence_tokens)
    params.n_seq_max = capacity.all_slots
    params.n_batch = max(capacity.step_tokens, capacity.all_slots)
    params.n_ubatch = min(settings.physical_batch_tokens, params.n_batch)
    if capacity.recurrent or not unified:  # These run a token of each sequence at once.
        params.n_ubatch = max(params.n_ubatch, capacity.all_slots)
    params.n_outputs_max = max(capacity.step_outputs, capacity.all_slots)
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
        unified = facts.architecture not in SEPARATE_CACHES
        # If llama.cpp has to split a call, it plans all the parts first. That may drop cells which
        # leave a window in a later part, though an earlier one needs them. So no call is split.
        self._avoids_splits = bool(model.window_tokens) or not unified
        if self._avoids_splits and capacity.step_tokens > (most := settings.physical_batch_tokens):
            outputs = min(capacity.step_outputs, most)
            capacity = replace(capacity, step_tokens=most, step_outputs=outputs)
        self.capacity = capacity
        self.description = Description(
            "llamacpp", "gpu" if settings.use_gpu else "cpu", facts.weight_type
        )
        self._model = model
        # llama.cpp splits such a model's call into parts whose chunks are equally long.
        self._needs_equal_sizes = capacity.recurrent or not unified
        # In a batch of several sequences, llama.cpp writes this one's states to the wrong slots.
        self._runs_singly = facts.architecture == "plamo2"
        self._splits_steps = settings.flash_attention and not settings.use_gpu
        # A cell holds one token's KV. Attending to this many costs as much as a token's matmuls.
        self._cells_per_token = facts.parameters / (2 * facts.layers * facts.heads * facts.head_dim)
        params = context_params(capacity, settings, rope, unified)
        context = llama.llama_init_from_model(model.handle, params)
        if not context:
            raise OptionError(
                f"llama.cpp cannot set up a KV cache of {capacity.total_tokens} tokens "
                f"({first_error()}); lower ",
                Setting("max_batch_total_tokens"),
                ", or change the KV types.",
            )
        self._context = context
        self._held = Slots(model, context, capacity, facts.architecture)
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
        if len(chunks) == 1:
            return self._decode(chunks)
        results: dict[int, ChunkResult] = {}
        for call in self._calls(chunks):
            results.update(zip(call, self._decode([chunks[n] for n in call]), strict=True))
        return [results[number] for number in range(len(chunks))]

    def _calls(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        """The indices of the chunks in each call of llama_decode."""
        if self._runs_singly:
            return [[number] for number in range(len(chunks))]
        sizes = [chunk.end - chunk.start + len(chunk.drafts) for chunk in chunks]
        if self._needs_equal_sizes:  # Some kinds of memory batch only slots that follow each other.
            order = sorted(range(len(chunks)), key=lambda number: chunks[number].slot)
            return list(of_equal_size(order, sizes).values()) if self._avoids_splits else [order]
        if not self._splits_steps:
            return [list(range(len(chunks)))]
        cells = [chunk.end - self._held.shared_tokens[chunk.slot] for chunk in chunks]
        return split_step(sizes, cells, self._cells_per_token)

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
        results = [
            finish_chunk(chunk, partial(self._logits, shift))
            for chunk, shift in zip(chunks, shifts, strict=True)
        ]
        if self._model.window_tokens:
            # Rejected drafts have moved the window on, and another call could take its first cells.
            for chunk, result in zip(chunks, results, strict=True):
                if chunk.drafts and result.drawn:
                    self._held.cut(chunk.slot, chunk.end + len(result.drawn) - 1)
        return results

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
        return self._held.share(source, target, length)

    def truncate(self, slot: int, length: int) -> int:
        return self._held.truncate(slot, length)

    def save(self, slot: int) -> object:
        return self._held.save(slot)

    def restore(self, slot: int, saved: object) -> bool:
        assert isinstance(saved, mmap.mmap)
        return self._held.restore(slot, saved)

    def add_adapter(self, adapter_id: int, adapter: Adapter) -> None:
        self._adapters.add(adapter_id, adapter)

    def remove_adapter(self, adapter_id: int) -> None:
        self._adapters.remove(adapter_id)

    def release(self, slot: int) -> None:
        self._held.release(slot)

    def close(self) -> None:
        llama.llama_free(self._context)
        self._model.close()  # It frees its adapters too.
