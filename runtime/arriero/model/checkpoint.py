"""Opens the MODEL argument as a safetensors or GGUF checkpoint."""

import hashlib
import json
from collections.abc import Callable

from arriero.errors import ModelError
from arriero.model.architectures.rope import RopeOverride
from arriero.model.cache import Cache
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.gguf_names import choose_gguf, is_gguf
from arriero.model.formats.safetensors_checkpoint import INDEX, SINGLE_FILE, SafetensorsCheckpoint
from arriero.model.sources.base import read_json
from arriero.model.sources.source import Source, open_source
from arriero.model.tokenizer.base import Tokenizer
from arriero.model.tokenizer.chat_template import ChatTemplate
from arriero.model.tokenizer.gguf_tokenizer import chat_templates_from_gguf, tokenizer_from_gguf
from arriero.model.tokenizer.kimi_tiktoken import RANKS

Checkpoint = SafetensorsCheckpoint | GgufCheckpoint

_SAMPLES, _SAMPLE_BYTES = 64, 4096


def open_checkpoint(
    model: str, cache: Cache, revision: str | None = None, rope: RopeOverride | None = None
) -> Checkpoint:
    """Opens a model without downloading its weights."""
    return checkpoint_from(open_source(model, revision, cache, is_complete), rope or RopeOverride())


def is_complete(source: Source) -> bool:
    try:
        checkpoint = checkpoint_from(source, RopeOverride())
        if isinstance(checkpoint, GgufCheckpoint):
            return True
        return not {"tokenizer.json", RANKS}.isdisjoint(checkpoint.needed_files())
    except ModelError:
        return False


def checkpoint_from(source: Source, rope: RopeOverride) -> Checkpoint:
    files = source.files
    wants_gguf = source.gguf_file or source.gguf_type
    if not wants_gguf and (SINGLE_FILE in files.names or INDEX in files.names):
        return SafetensorsCheckpoint(files, source.name, rope)
    has_safetensors = any(name.endswith(".safetensors") for name in files.names)
    if has_safetensors and not wants_gguf and not any(map(is_gguf, files.names)):
        raise ModelError(
            f"{files.label} has neither {SINGLE_FILE} nor {INDEX}; "
            "use a whole model in transformers' layout."
        )
    file = source.gguf_file or choose_gguf(files.names, source.gguf_type, files.label)
    return GgufCheckpoint(files, file, source.name, rope)


def load_tokenizer(
    checkpoint: Checkpoint, llamacpp_tokenizer: Callable[[], Tokenizer]
) -> tuple[Tokenizer, ChatTemplate]:
    """`llamacpp_tokenizer` is called for a GGUF tokenizer that only llama.cpp can load."""
    if isinstance(checkpoint, SafetensorsCheckpoint):
        files = checkpoint.tokenizer_files()
        tokenizer = files.tokenizer()
        return tokenizer, ChatTemplate(files.chat_templates(), tokenizer, files.response_template())
    tokenizer = tokenizer_from_gguf(checkpoint.metadata, fallback=llamacpp_tokenizer)
    return tokenizer, ChatTemplate(chat_templates_from_gguf(checkpoint.metadata), tokenizer)


def fingerprint(checkpoint: Checkpoint) -> str:
    """A hash of samples of the weights, which tells fine-tunes apart. Downloads the weights."""
    digest = hashlib.sha256()
    if isinstance(checkpoint, GgufCheckpoint):
        names = checkpoint.parts
    else:
        names = sorted(checkpoint.weight_files)
        config = read_json(checkpoint.files, "config.json")
        digest.update(json.dumps(config, sort_keys=True).encode())
    for path in map(checkpoint.files.fetch, names):
        with path.open("rb") as file:
            for part in range(_SAMPLES):
                file.seek(path.stat().st_size * part // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]
