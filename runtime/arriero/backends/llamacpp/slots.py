"""Shares, cuts back, saves and restores slots, as far as each kind of llama.cpp memory allows.

llama.cpp does not check that what is left of a sequence is enough to continue it, so this does.
"""

import ctypes
import mmap

from arriero.backends.contract import Capacity
from arriero.backends.llamacpp.library import llama
from arriero.backends.llamacpp.model import Model
from arriero.errors import ModelError

SEPARATE_CACHES = ("deepseek4", "deepseek41", "minimax-m3")
"""Architectures that need a KV cache for each slot. In one pool, MiniMax would attend densely."""
_CHUNKED = ("llama4",)
_WINDOW_ONLY = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class Slots:
    def __init__(
        self, model: Model, context: llama.llama_context_p, capacity: Capacity, architecture: str
    ) -> None:
        memory = llama.llama_get_memory(context)
        if not memory:
            raise ModelError(
                "This is an embedding model, which cannot generate text; use a causal one."
            )
        self._context, self._memory, self._capacity = context, memory, capacity
        self._window, self._architecture = model.window_tokens, architecture
        self.shared_tokens = [0] * capacity.all_slots
        """For each slot, the length of the prefix whose KV cells another slot may also hold."""

    def share(self, source: int, target: int, length: int) -> int:
        if not self._can_continue(source, length):
            return 0
        if self._architecture in SEPARATE_CACHES:
            # llama.cpp's own copy waits for the next step, by when the source may be gone.
            return self.truncate(target, length) if self.restore(target, self.save(source)) else 0
        end = -1 if self._capacity.recurrent else length  # A range aborts some hybrids.
        llama.llama_memory_seq_cp(self._memory, source, target, 0, end)
        self.shared_tokens[target] = length
        # llama.cpp never reuses a shared cell that has left the window, and a small pool would fill
        # with those. So the target gets a window of its own.
        if self._capacity.window_cache_tokens:
            return length * self.restore(target, self.save(target, _WINDOW_ONLY), _WINDOW_ONLY)
        return length

    def truncate(self, slot: int, length: int) -> int:
        if self._can_continue(slot, length) and self.cut(slot, length):
            self.shared_tokens[slot] = min(self.shared_tokens[slot], length)
            return length
        self.release(slot)
        return 0

    def cut(self, slot: int, length: int) -> bool:
        return bool(llama.llama_memory_seq_rm(self._memory, slot, length, -1))

    def release(self, slot: int) -> None:
        self.cut(slot, -1)
        self.shared_tokens[slot] = 0

    def save(self, slot: int, flags: int = 0) -> mmap.mmap:
        size = llama.llama_state_seq_get_size_ext(self._context, slot, flags)
        # An anonymous mapping, unlike heap memory, returns to the system when it is dropped.
        saved = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        llama.llama_state_seq_get_data_ext(self._context, _bytes_of(saved), size, slot, flags)
        return saved

    def restore(self, slot: int, saved: mmap.mmap, flags: int = 0) -> bool:
        data, size = _bytes_of(saved), len(saved)
        if llama.llama_state_seq_set_data_ext(self._context, data, size, slot, flags):
            return True
        self.release(slot)
        return False

    def _can_continue(self, slot: int, length: int) -> bool:
        """Whether the slot has all that the token at position `length` depends on."""
        if self._capacity.recurrent:
            return length == int(llama.llama_memory_seq_pos_max(self._memory, slot)) + 1
        if not self._window:
            return True
        # Even in a cache of full size, any step may take a cell that is outside its slot's window.
        # The cells before that one are then dropped too, so there are no holes.
        is_chunked = self._architecture in _CHUNKED
        first = length - length % self._window if is_chunked else max(0, length - self._window + 1)
        return first == length or 0 <= llama.llama_memory_seq_pos_min(self._memory, slot) <= first


def _bytes_of(buffer: mmap.mmap) -> "ctypes.Array[ctypes.c_uint8]":
    return (ctypes.c_uint8 * len(buffer)).from_buffer(buffer)
