"""The LoRA adapters of one llama.cpp context, of which one at a time is active."""

import contextlib
import ctypes
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from arriero.backends.llamacpp.library import first_error, llama
from arriero.backends.llamacpp.model import Model
from arriero.errors import ModelError
from arriero.model.adapters.adapter import Adapter, LoraModule
from arriero.model.adapters.base_model import PROJECTIONS
from arriero.model.cache import writing_to
from arriero.model.conversion.tensors import permute_qk
from arriero.planning.facts import ModelFacts

log = logging.getLogger(__name__)

OVERFLOWED = "The adapter's values have overflowed, so it is switched off; replace it."


class Adapters:
    def __init__(
        self, model: Model, context: llama.llama_context_p, facts: ModelFacts, scratch: Path
    ) -> None:
        """`scratch` is a folder for temporary files."""
        self._model = model
        self._context = context
        self._facts = facts
        self._scratch = scratch
        self._handles: dict[int, Any] = {}
        self.active = 0
        self.overflowed: set[int] = set()
        """Those that have put NaN into the KV cache, and must not run again."""

    def add(self, adapter_id: int, adapter: Adapter) -> None:
        # llama.cpp reads adapters only from files. One that is a GGUF already is written anew too,
        # as it may be in F32, which is twice what the plan allows for.
        with _nameless_file(self._scratch) as path:
            write_adapter(adapter, self._facts, path)
            first_error()  # Forgets earlier errors.
            handle = llama.llama_adapter_lora_init(self._model.handle, os.fsencode(path))
        if not handle:
            raise ModelError(
                f"llama.cpp cannot load the adapter ({first_error()}); "
                "use one that was made for this model, or allow more memory."
            )
        self._handles[adapter_id] = handle

    def remove(self, adapter_id: int) -> None:
        if self.active == adapter_id:  # The context would keep a pointer to the freed adapter.
            self.activate(0)
        llama.llama_adapter_lora_free(self._handles.pop(adapter_id))
        self.overflowed.discard(adapter_id)

    def activate(self, adapter_id: int) -> None:
        """After a change, the next decode builds and reserves three graphs before its own."""
        if adapter_id == self.active:
            return
        handles = [self._handles[adapter_id]] if adapter_id else []
        pointers = (llama.llama_adapter_lora_p_ctypes * len(handles))(*handles)
        llama.llama_set_adapters_lora(
            self._context, pointers, len(handles), (ctypes.c_float * 1)(1)
        )
        self.active = adapter_id

    def contain_overflow(self) -> None:
        """Switches the active adapter off, and zeroes the free KV cells. Release its slots first.

        All sequences share the cells, and llama.cpp's mask does not hide a NaN, even in a free one.
        It can only zero them all, so the rest of the KV waits in a file meanwhile.
        """
        log.error("An adapter's values have overflowed; its requests fail until it is replaced")
        self.overflowed.add(self.active)
        context, tokens, count = self._context, (llama.llama_token * 1)(), ctypes.c_size_t()
        with _nameless_file(self._scratch) as path:
            saved = llama.llama_state_save_file(context, bytes(path), tokens, 0)
            llama.llama_memory_clear(llama.llama_get_memory(context), True)
            if not saved or not llama.llama_state_load_file(
                context, bytes(path), tokens, 0, ctypes.byref(count)
            ):
                raise RuntimeError(f"The KV cache could not be rid of NaN: {first_error()}")


def write_adapter(adapter: Adapter, facts: ModelFacts, path: Path) -> None:
    """Writes it in F16 for the GGUF model of `facts`, with one module in memory at a time."""
    writer = gguf.GGUFWriter(path, facts.architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    # With no adapter.lora.alpha, llama.cpp does not scale by alpha / rank. B has the scale.
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    for module in adapter.modules:
        name = _gguf_name(module)
        shapes = {"a": (module.rank, module.inputs), "b": (module.outputs, module.rank)}
        for part, (rows, columns) in shapes.items():
            writer.add_tensor_info(
                f"{name}.lora_{part}", (rows, columns), np.dtype(np.float16), 2 * rows * columns
            )
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for module in adapter.modules:
            a, b = map(np.asarray, adapter.read(module))
            if facts.architecture == "llama" and module.name.endswith((".q_proj", ".k_proj")):
                b = permute_qk(b, facts.head_dim)
            writer.write_tensor_data(a.astype(np.float16, order="C"))
            writer.write_tensor_data(b.astype(np.float16, order="C"))


def _gguf_name(module: LoraModule) -> str:
    """A GGUF adapter's matrix that Llama lacks has its GGUF name already."""
    match = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module.name)
    name = f"blk.{match[1]}.{PROJECTIONS[match[2]]}" if match else module.name
    return f"{name}.weight"


@contextlib.contextmanager
def _nameless_file(folder: Path) -> Iterator[Path]:
    """A path to a file that even a killed process does not leave behind."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # A cache that was filled ahead may be read-only.
        folder = Path(tempfile.gettempdir())
    with writing_to(folder / "adapter.gguf"), tempfile.TemporaryFile(dir=folder) as file:
        yield Path(f"/dev/fd/{file.fileno()}")
