"""What a GGUF file's header says about pooling, in llama.cpp's keys and in one of our own."""

from collections.abc import Collection
from typing import Any, Literal

import pydantic
from gguf.constants import PoolingType
from pydantic import PositiveInt

from arriero.errors import ModelError
from arriero.model.pooling.config import PoolingMode, PoolingTask
from arriero.planning.architectures import GGUF_ENCODERS

SETTINGS_KEY = "arriero.pooling"  # `OwnSettings` as JSON. llama.cpp ignores it.
TOKENIZER_KEY = "tokenizer.huggingface.json"
POOLER, CLASSIFIER = "cls", "cls.output"

POOLING_TYPES: dict[PoolingMode, PoolingType] = {
    "mean": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class OwnSettings(pydantic.BaseModel):
    """What GGUF has no keys for. The defaults are for other converters' files."""

    normalize: bool = True  # As llama-server does.
    include_prompt: bool = True
    prompts: dict[str, str] = {}
    default_prompt: str | None = None
    dimensions: PositiveInt | None = None
    longest_input: PositiveInt | None = None
    gelu: Literal["erf", "tanh"] = "erf"
    token_types: bool | None = None
    """Whether a pair is given them. If this is set, `TOKENIZER_KEY` holds the tokenizer."""


def own_settings(metadata: dict[str, Any]) -> OwnSettings:
    try:
        settings = OwnSettings.model_validate_json(metadata.get(SETTINGS_KEY, "{}"))
    except pydantic.ValidationError:
        settings = None
    if not settings or settings.default_prompt not in (None, *settings.prompts):
        raise ModelError(f"The GGUF file's {SETTINGS_KEY} is damaged; convert the model again.")
    return settings


def pooling_type(metadata: dict[str, Any]) -> Any:
    return metadata.get(f"{metadata.get('general.architecture')}.pooling_type")


def detect_task(metadata: dict[str, Any], tensors: Collection[str]) -> PoolingTask | None:
    """None for a model that generates text."""
    kind = pooling_type(metadata)
    if kind == PoolingType.RANK:
        return "rerank"
    if (
        kind not in POOLING_TYPES.values()
        and metadata.get("general.architecture") not in GGUF_ENCODERS
    ):
        return None
    # llama.cpp's converter gives a cross-encoder no pooling type.
    has_head = f"{CLASSIFIER}.weight" in tensors or (f"{POOLER}.weight" in tensors and not kind)
    return "rerank" if has_head else "embed"
