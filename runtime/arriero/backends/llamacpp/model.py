"""A GGUF model's weights in libllama, and the tokenizer that comes with them."""

import ctypes
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from arriero.backends.llamacpp.library import first_error, initialize, llama
from arriero.backends.llamacpp.settings import NUMA_MODES, LlamaCppSettings
from arriero.errors import ModelError
from arriero.model.tokenizer.base import Tokenizer, offsets_of_pieces

_LOAD_MODES = {  # By (mmap, mlock).
    (False, False): llama.LLAMA_LOAD_MODE_NONE,
    (True, False): llama.LLAMA_LOAD_MODE_MMAP,
    (False, True): llama.LLAMA_LOAD_MODE_MLOCK,
    (True, True): llama.LLAMA_LOAD_MODE_MMAP_MLOCK,
}

_T = TypeVar("_T")


def without_aborting(work: Callable[[], _T], label: str) -> _T:
    """Runs `work`, and turns a failed llama.cpp assertion into a ModelError, not a core dump.

    The abort callback can neither raise nor return, so `work` runs on a thread that can be left
    blocked in it.
    """
    outcome: queue.SimpleQueue[tuple[_T] | BaseException] = queue.SimpleQueue()

    def on_abort(message: bytes) -> None:
        reason = message.decode(errors="replace").partition(": ")[2].strip()
        outcome.put(_cannot_load(label, reason))
        threading.Event().wait()

    def run(_callback: object) -> None:  # The callback must live as long as the thread.
        try:
            outcome.put((work(),))
        except BaseException as error:
            outcome.put(error)

    callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(on_abort)
    llama._lib.ggml_set_abort_callback(callback)
    try:
        threading.Thread(target=run, args=(callback,), daemon=True).start()
        result = outcome.get()
    finally:
        llama._lib.ggml_set_abort_callback(None)
    if isinstance(result, BaseException):
        raise result
    return result[0]


def _cannot_load(label: str, reason: str) -> ModelError:
    return ModelError(
        f"llama.cpp cannot load {label} ({reason}); "
        "use an undamaged GGUF file of an architecture that it supports."
    )


def model_params(settings: LlamaCppSettings) -> llama.llama_model_params:
    params: llama.llama_model_params = llama.llama_model_default_params()
    params.load_mode = _LOAD_MODES[settings.mmap, settings.mlock]
    params.n_gpu_layers = 0
    if settings.use_gpu:
        params.n_gpu_layers = -1 if settings.n_gpu_layers is None else settings.n_gpu_layers
    if settings.split_mode == "row":
        params.split_mode = llama.LLAMA_SPLIT_MODE_ROW
    elif settings.split_mode != "layer" or not settings.use_gpu:
        params.split_mode = llama.LLAMA_SPLIT_MODE_NONE
        # A negative number leaves the model with no GPU at all, even for single operations.
        params.main_gpu = int(settings.split_mode) if settings.use_gpu else -1
    return params


class Model:
    def __init__(
        self, parts: list[Path], settings: LlamaCppSettings, vocab_only: bool = False
    ) -> None:
        initialize()
        llama.llama_numa_init(NUMA_MODES.index(settings.numa))
        paths = (ctypes.c_char_p * len(parts))(*map(os.fsencode, parts))
        params = model_params(settings)
        params.vocab_only = vocab_only
        handle = llama.llama_model_load_from_splits(paths, len(parts), params)
        if not handle:
            raise _cannot_load(str(parts[0]), first_error())
        self.handle = handle
        vocab = llama.llama_model_get_vocab(handle)
        assert vocab is not None
        self._vocab = vocab
        self.vocab_size = llama.llama_vocab_n_tokens(vocab)
        self.window_tokens: int = llama.llama_model_n_swa(handle)
        """The sliding window of some or all layers, or 0."""
        self.is_recurrent = bool(
            llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle)
        )

    def tokenizer(self) -> Tokenizer:
        """The file's own tokenizer, which is valid until the model is closed."""
        vocab = self._vocab
        if llama.llama_vocab_type(vocab) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise ModelError("The GGUF file holds no tokenizer; use one that does.")
        bos, eos = llama.llama_vocab_bos(vocab), llama.llama_vocab_eos(vocab)
        return Tokenizer(
            _Vocabulary(vocab, self.vocab_size),
            size=self.vocab_size,
            bos_id=bos if bos >= 0 else None,
            adds_bos=llama.llama_vocab_get_add_bos(vocab),
            eos_id=eos if eos >= 0 else None,
            end_ids=[t for t in range(self.vocab_size) if llama.llama_vocab_is_eog(vocab, t)],
        )

    def close(self) -> None:
        llama.llama_model_free(self.handle)


class _Vocabulary:
    def __init__(self, vocab: llama.llama_vocab_p, size: int) -> None:
        self._vocab = vocab
        self._size = size
        self.special_ids = [t for t in range(size) if llama.llama_vocab_is_control(vocab, t)]

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        capacity = len(data) + 1
        while True:
            tokens = (llama.llama_token * capacity)()
            count = llama.llama_tokenize(
                self._vocab, data, len(data), tokens, capacity, False, True
            )
            if count >= 0:
                return list(tokens[:count])
            capacity = -count

    def piece(self, token: int) -> bytes:
        capacity = 64
        while 0 <= token < self._size:
            buffer = ctypes.create_string_buffer(capacity)
            count = llama.llama_token_to_piece(self._vocab, token, buffer, capacity, 0, True)
            if count >= 0:
                return buffer.raw[:count]
            capacity = -count
        return b""

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return offsets_of_pieces(text, map(self.piece, self.encode(text)))
