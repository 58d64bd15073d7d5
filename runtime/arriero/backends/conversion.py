"""Converts a safetensors checkpoint to a GGUF file, and caches the result."""

import contextlib
import glob
import logging
import pkgutil
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from arriero.errors import ModelError, OptionError, Setting
from arriero.extras import how_to_install
from arriero.model.architectures.rope import RopeOverride
from arriero.model.cache import Cache, exclusive, publish, writing_to
from arriero.model.conversion.pooling_writer import write_pooling_gguf
from arriero.model.conversion.writer import CONVERTER_VERSION, WRITTEN_TYPES, write_gguf
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.sources.folder import FolderFiles
from arriero.model.sources.weight_files import check_loaded, unchanged
from arriero.progress import in_phase

log = logging.getLogger(__name__)

_QUANTIZER = "arriero.backends.llamacpp.quantizer:quantize"
_Quantizer = Callable[[Path, Path, str, int], None]


def converted(
    checkpoint: SafetensorsCheckpoint,
    cache: Cache,
    weight_type: str,
    threads: int,
    check_fit: Callable[[], object],
) -> GgufCheckpoint:
    """The cached conversion. If there is none yet, `check_fit` may raise before any download."""
    path = cached_path(checkpoint, weight_type, cache)
    if not path.exists():
        _quantizer_for(weight_type)
        check_fit()
        with unchanged(checkpoint.fetch(), cache) as files:
            convert_once(checkpoint, path, weight_type, threads)
            try:
                check_loaded(files)
            except ModelError:
                path.unlink(missing_ok=True)  # It may be half of one model and half of another.
                raise
    return GgufCheckpoint(FolderFiles(path.parent), path.name, checkpoint.name, RopeOverride())


def convert(
    checkpoint: SafetensorsCheckpoint,
    output: Path,
    weight_type: str,
    threads: int,
    for_serving: bool = False,
) -> None:
    """Writes `output` atomically: an existing file is kept until the new one is complete.

    A file `for_serving` is used only to generate text, and with the checkpoint's tokenizer.json.
    So a tokenizer that GGUF cannot hold is no obstacle.
    """

    def write(path: Path, dtype: str) -> None:
        if checkpoint.task and not for_serving:
            write_pooling_gguf(checkpoint, path, dtype, threads)
        else:
            write_gguf(checkpoint, path, dtype, not for_serving, threads)

    quantize = _quantizer_for(weight_type)
    with writing_to(output), _scratch_folder(output) as scratch:
        unquantized, result = scratch / "unquantized.gguf", scratch / "result.gguf"
        if quantize is None:
            write(result, weight_type)
        else:
            # The checkpoint's own float type loses nothing before quantizing, and BF16 little.
            facts = checkpoint.facts
            write(unquantized, "BF16" if facts.is_quantized else facts.weight_type)
            with in_phase("Converting"):
                quantize(unquantized, result, weight_type, threads)
        publish(result, output)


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


def cached_path(checkpoint: SafetensorsCheckpoint, weight_type: str, cache: Cache) -> Path:
    return cache.converted / checkpoint.fingerprint() / f"{weight_type}-c{CONVERTER_VERSION}.gguf"


def convert_once(
    checkpoint: SafetensorsCheckpoint, path: Path, weight_type: str, threads: int
) -> None:
    if not path.exists():
        with exclusive(path):
            if not path.exists():
                convert(checkpoint, path, weight_type, threads, for_serving=True)
                log.info("Cached the conversion as %s", path)


def _quantizer_for(weight_type: str) -> _Quantizer | None:
    """llama.cpp's quantizer, if the type needs it. It is found by name, as it is optional."""
    if weight_type in WRITTEN_TYPES:
        return None
    try:
        quantizer: _Quantizer = pkgutil.resolve_name(_QUANTIZER)
    except OptionError as error:
        raise OptionError(
            f"Quantizing to {weight_type} needs llama.cpp, which cannot be loaded "
            f"({error.__cause__}); pass ",
            Setting("quantize", "Q8_0"),
            f", or {how_to_install('llamacpp')}.",
        ) from error
    return quantizer
