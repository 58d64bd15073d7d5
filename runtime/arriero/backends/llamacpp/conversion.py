"""Converts a safetensors checkpoint to a GGUF file for llama.cpp, and caches the result."""

import contextlib
import ctypes
import glob
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from arriero.errors import ModelError
from arriero.model import cache
from arriero.model.conversion.writer import CONVERTER_VERSION, write_gguf
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.formats.safetensors_header import FLOAT_BYTES
from arriero.units import MIB

log = logging.getLogger(__name__)


def convert(
    checkpoint: SafetensorsCheckpoint,
    output: Path,
    weight_type: str,
    threads: int,
    need_tokenizer: bool = True,
) -> None:
    """Writes `output` atomically: an existing file is kept until the new one is complete."""
    with cache.writing_to(output), _scratch_folder(output) as scratch:
        unquantized, result = scratch / "unquantized.gguf", scratch / "result.gguf"
        if weight_type in FLOAT_BYTES:
            write_gguf(checkpoint, result, weight_type, need_tokenizer)
        else:
            # The checkpoint's own type loses nothing before quantizing.
            write_gguf(checkpoint, unquantized, checkpoint.facts.weight_type, need_tokenizer)
            _quantize(unquantized, result, weight_type, threads)
        cache.publish(result, output)


@contextlib.contextmanager
def _scratch_folder(output: Path) -> Iterator[Path]:
    """A new folder beside `output`. Also deletes the folders that killed conversions left."""
    for other in output.parent.glob(f".{glob.escape(output.name)}.{'?' * 32}.partial"):
        # A folder whose lock is held belongs to a conversion that is still running.
        with contextlib.suppress(filelock.Timeout, OSError), _locked_then_deleted(other):
            pass
    scratch = output.with_name(f".{output.name}.{uuid.uuid4().hex}.partial")
    with _locked_then_deleted(scratch):
        scratch.mkdir()
        yield scratch


@contextlib.contextmanager
def _locked_then_deleted(folder: Path) -> Iterator[None]:
    """The lock file is outside the folder, so that it can be held before the folder exists."""
    lock_path = folder.with_suffix(".lock")
    with filelock.FileLock(lock_path, timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock_path.unlink(missing_ok=True)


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
