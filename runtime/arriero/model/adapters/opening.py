"""Opens an adapter from any source, and a MODEL that may turn out to be one."""

import logging
import os
from pathlib import Path

from arriero.errors import ArrieroError, ModelError, Setting
from arriero.model.adapters.base_model import is_hub_id
from arriero.model.adapters.gguf_adapter import GgufAdapter, is_adapter
from arriero.model.adapters.peft_adapter import PICKLE, WEIGHTS, PeftAdapter
from arriero.model.adapters.peft_config import CONFIG
from arriero.model.adapters.stored import StoredAdapter
from arriero.model.architectures.rope import RopeOverride
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, checkpoint_from, is_complete, open_checkpoint
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.gguf_names import choose_gguf, is_gguf
from arriero.model.formats.safetensors_checkpoint import INDEX, SINGLE_FILE
from arriero.model.sources.base import redact_urls
from arriero.model.sources.folder import FolderFiles
from arriero.model.sources.source import Source, open_source

__all__ = ["StoredAdapter", "open_adapter", "open_model"]

log = logging.getLogger(__name__)


def open_adapter(source: str, cache: Cache, revision: str | None = None) -> StoredAdapter:
    """Reads only headers."""
    opened = open_source(source, revision, cache, _has_adapter_files)
    files = opened.files
    if _is_peft(opened):
        return PeftAdapter(files, opened.name)
    if opened.gguf_file or any(map(is_gguf, files.names)):
        name = opened.gguf_file or choose_gguf(files.names, opened.gguf_type, files.label)
        file = GgufCheckpoint(files, name, opened.name, RopeOverride())
        if is_adapter(file):
            return GgufAdapter(file)
        raise ModelError(f"{files.label}/{name} is a whole model; name a LoRA adapter.")
    raise ModelError(f"{files.label} has neither {CONFIG} nor a GGUF file; name a LoRA adapter.")


def open_model(
    model: str, cache: Cache, revision: str | None = None, rope: RopeOverride | None = None
) -> tuple[Checkpoint, StoredAdapter | None]:
    """The base, and the adapter that MODEL is or has beside its weights. Reads only headers."""
    rope = rope or RopeOverride()
    source = open_source(model, revision, cache, lambda s: is_complete(s) or _has_peft_files(s))
    adapter: StoredAdapter
    if _is_peft(source):
        if whole := _model_in_place_of_adapter(source, rope):
            return whole, None
        adapter = PeftAdapter(source.files, source.name)
        if _has_base_weights(source):
            adapter.base_model = None  # As in transformers, the weights beside it are its base.
            base = checkpoint_from(source, rope)
        else:
            base = _open_base(adapter, cache, rope)
    else:
        base = checkpoint_from(source, rope)
        if not isinstance(base, GgufCheckpoint) or not is_adapter(base):
            return base, None
        adapter = GgufAdapter(base)
        base = _open_base(adapter, cache, rope)
    adapter.check(base)
    return base, adapter


def _model_in_place_of_adapter(source: Source, rope: RopeOverride) -> Checkpoint | None:
    """Trainers leave an adapter's files in the folder of the model that they merged it into."""
    files = source.files
    if _has_base_weights(source):
        return (
            None if {WEIGHTS, PICKLE}.intersection(files.names) else checkpoint_from(source, rope)
        )
    try:
        name = choose_gguf(files.names, None, files.label)
    except ModelError:
        return None
    if is_adapter(file := GgufCheckpoint(files, name, source.name, rope)):
        return None
    log.warning(
        "Serving %s without the LoRA adapter beside it, which is usually merged into such a file; "
        "if it is not, give it with --lora",
        name,
    )
    return file


def _has_base_weights(source: Source) -> bool:
    return SINGLE_FILE in source.files.names or INDEX in source.files.names


def _is_peft(source: Source) -> bool:
    return CONFIG in source.files.names and not (source.gguf_file or source.gguf_type)


def _has_peft_files(source: Source) -> bool:
    return _is_peft(source) and WEIGHTS in source.files.names


def _has_adapter_files(source: Source) -> bool:
    return _has_peft_files(source) or any(map(is_gguf, source.files.names))


def _open_base(adapter: StoredAdapter, cache: Cache, rope: RopeOverride) -> Checkpoint:
    named, label = (adapter.base_model or "").strip(), adapter.files.label
    remedy = "serve its base, and give the adapter with ", Setting("lora"), "."
    if not named:
        raise ModelError(f"{label} is a LoRA adapter that names no base; ", *remedy)
    shown = redact_urls(named)[:200]
    try:
        if folder := _local_base(adapter, named):
            return open_checkpoint(str(folder), cache, None, rope)
        if is_hub_id(named) or named.replace("-", "").isalnum():  # Old ids have no owner.
            return open_checkpoint(f"hf://{named}", cache, adapter.base_revision, rope)
    except ArrieroError as error:
        prefix = f"{label} is a LoRA adapter for {shown!r}: "
        raise ModelError(prefix, *error.parts, reason=error.reason) from error
    raise ModelError(f"{label} is a LoRA adapter for {shown!r}, which is not here; ", *remedy)


def _local_base(adapter: StoredAdapter, named: str) -> Path | None:
    """Only a local adapter may name a path. A downloaded one must not choose what we open here."""
    files = adapter.files
    if not isinstance(files, FolderFiles) or files.revision:
        return None
    places = (Path(named), files.fetch(adapter.file).parent / named)
    return next((place for place in places if os.path.exists(place)), None)  # noqa: PTH110 - never raises
