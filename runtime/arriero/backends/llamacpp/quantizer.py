"""llama.cpp's quantizer, for the types that our converter does not write itself."""

import ctypes
import logging
import os
from pathlib import Path

from arriero.backends.llamacpp.library import first_error, initialize, llama
from arriero.errors import ModelError
from arriero.units import MIB

log = logging.getLogger(__name__)


def quantize(source: Path, target: Path, weight_type: str, threads: int) -> None:
    initialize()
    log.info("Quantizing to %s", weight_type)
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{weight_type}")
    params.nthread = threads
    params.max_buf_size = 128 * MIB  # Rows in memory at once. The default is 8 GiB.
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        raise ModelError(
            f"llama.cpp cannot quantize to {weight_type} ({first_error()}); "
            "check the free disk space, or choose another type."
        )
