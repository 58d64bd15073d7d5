"""Makes the GGUF file that llama.cpp runs a safetensors checkpoint from."""

import ctypes
import logging
import os
import shutil
from pathlib import Path

from arriero.errors import ModelError
from arriero.model import cache
from arriero.model.convert.writer import CONVERTER_VERSION, write_gguf
from arriero.model.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.safetensors_header import FLOAT_BYTES
from arriero.units import MIB

log = logging.getLogger(__name__)


def convert(
    checkpoint: SafetensorsCheckpoint,
    output: Path,
    weight_type: str,
    threads: int,
    need_tokenizer: bool = True,
) -> None:
    """`output` appears whole or not at all, and a file that is there stays until then."""
    # The name is fixed, so that a killed conversion's leftovers are removed by the next.
    scratch = output.with_name(f".{output.name}.partial")
    with cache.writing_to(output):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            plain, result = scratch / "plain.gguf", scratch / "result.gguf"
            if weight_type in FLOAT_BYTES:
                write_gguf(checkpoint, result, weight_type, need_tokenizer)
            else:
                # The checkpoint's own type loses nothing before quantizing.
                write_gguf(checkpoint, plain, checkpoint.facts.weight_type, need_tokenizer)
                _quantize(plain, result, weight_type, threads)
            cache.publish(result, output)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def cached_path(checkpoint: SafetensorsCheckpoint, weight_type: str, root: cache.Cache) -> Path:
    return root.converted / checkpoint.fingerprint() / f"{weight_type}-c{CONVERTER_VERSION}.gguf"


def convert_once(
    checkpoint: SafetensorsCheckpoint, path: Path, weight_type: str, threads: int
) -> None:
    if not path.exists():
        with cache.exclusive(path):
            if not path.exists():
                # Serving reads tokenizer.json, so a tokenizer that GGUF cannot hold is no obstacle.
                convert(checkpoint, path, weight_type, threads, need_tokenizer=False)
                log.info("Cached the conversion as %s", path)


def _quantize(source: Path, target: Path, weight_type: str, threads: int) -> None:
    # Imported here: the float types need no llama.cpp.
    from arriero.backends.llamacpp.library import first_error, initialize, llama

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
