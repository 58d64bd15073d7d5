"""Loads libllama once, and routes its log into ours."""

import ctypes
import logging
import re
from collections import deque
from functools import cache
from pathlib import Path

from arriero.errors import OptionError
from arriero.extras import how_to_install

try:
    import llama_cpp.llama_cpp as llama
except (ImportError, OSError, RuntimeError) as error:
    raise OptionError(
        f"llama.cpp cannot be loaded ({error}); {how_to_install('llamacpp')}."
    ) from error

__all__ = [
    "first_error",
    "free_gpu_memory",
    "has_gpu",
    "initialize",
    "llama",
    "vector_instructions",
]

log = logging.getLogger(__name__)

_ERROR = 4  # GGML_LOG_LEVEL_ERROR. The bindings' own table of levels is out of date.
_GPU = 1  # GGML_BACKEND_DEVICE_TYPE_GPU.
_errors: deque[str] = deque(maxlen=16)


def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _ERROR:
        _errors.append(line)
    if line.strip("."):
        log.debug("%s", line)


_log_callback = llama.llama_log_callback(_on_log)  # libllama keeps only the pointer.


@cache
def initialize() -> None:
    llama.llama_log_set(_log_callback, ctypes.c_void_p(0))
    folder = Path(llama._base_path)
    ggml = llama._lib  # Symbols of the libraries that libllama links resolve through it.
    if not ggml.ggml_backend_reg_count():
        # A portable build has one CPU library for each instruction set, and looks for them only
        # beside the executable, which is Python. ggml loads the best that this CPU can run.
        ggml.ggml_backend_load_all_from_path(bytes(folder))
    if not ggml.ggml_backend_reg_count():
        raise OptionError(f"No library in {folder} can run on this CPU; rebuild llama-cpp-python.")
    llama.llama_backend_init()


def first_error() -> str:
    """The first error since the last call, which is the cause of those after it."""
    message = _errors[0] if _errors else "no reason given"
    _errors.clear()
    return re.sub(r"^\w+: (error loading model: )?", "", message.splitlines()[0]).rstrip(".")


def has_gpu() -> bool:
    initialize()
    return bool(llama.llama_supports_gpu_offload())


def vector_instructions() -> list[str]:
    """The vector instruction sets that the loaded CPU kernels were compiled for."""
    initialize()
    info = llama.llama_print_system_info().decode()
    return re.findall(r"\b((?:AVX|AMX|NEON|SVE|SME|DOTPROD|MATMUL_INT8|VSX|RISCV_V)\w*) = 1", info)


def free_gpu_memory() -> list[int]:
    """The free bytes on each GPU."""
    initialize()
    ggml, size = llama._lib, ctypes.c_size_t
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    sizes = []
    for index in range(ggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(ggml.ggml_backend_dev_get(size(index)))
        if ggml.ggml_backend_dev_type(device) == _GPU:
            free, total = size(), size()
            ggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            sizes.append(free.value)
    return sizes
