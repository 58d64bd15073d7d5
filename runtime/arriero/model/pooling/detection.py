"""Tells from a safetensors checkpoint's small files what it is for, and its longest input."""

from typing import Any

from arriero.errors import ModelError
from arriero.model.architectures.text_model import is_multimodal
from arriero.model.architectures.transformers_table import is_known
from arriero.model.architectures.unserved import NOT_ALONE, layer_problem, remedy_for
from arriero.model.pooling.config import PoolingTask
from arriero.model.pooling.modules import Modules
from arriero.planning.architectures import ENCODER_FAMILIES

_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")
# These count positions from the row after the padding token's.
_AFTER_PADDING = (
    *("camembert", "data2vec-text", "ibert", "longformer", "luke", "mpnet", "roberta"),
    *("roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
)


def class_name(config: dict[str, Any]) -> str:
    """The transformers class that the checkpoint was saved from."""
    default = "Model" if config.get("model_type") in ENCODER_FAMILIES else "ForCausalLM"
    classes = config.get("architectures") or [default]
    return str(classes[0]) if isinstance(classes, list) else ""


def can_generate(config: dict[str, Any]) -> bool:
    name = class_name(config)
    if is_multimodal(config) and name.endswith("ForConditionalGeneration"):
        return True
    return name.endswith(("ForCausalLM", "LMHeadModel"))


def own_classes(config: dict[str, Any]) -> list[str]:
    """The Auto classes for which the checkpoint brings code of its own."""
    classes = config.get("auto_map")
    return list(classes) if isinstance(classes, dict) else []


def detect_task(config: dict[str, Any], modules: Modules) -> PoolingTask | None:
    """None for a model that generates text. Raises ModelError for one that does none of these."""
    name = class_name(config)
    if not modules.listed and can_generate(config):
        return None
    if not config.get("is_encoder_decoder"):
        if modules.listed:
            return "rerank" if modules.model.model_type == "CrossEncoder" else "embed"
        if name.endswith("ForSequenceClassification"):
            return "rerank"
        # ChatGLMModel, for one, is a generator.
        if name.endswith(_ENCODERS) and "AutoModelForCausalLM" not in own_classes(config):
            return "embed"
    family = str(config.get("model_type"))
    why, remedy = "", "use a model that generates text from text, an embedder, or a cross-encoder"
    if isinstance(config.get("text_config"), dict) and name.endswith("ForConditionalGeneration"):
        otherwise = NOT_ALONE if is_known(family) else f"transformers lacks {family!r:.60}"
        why = f", as {layer_problem(config['text_config']) or otherwise}"
        remedy = remedy_for(family)
    raise ModelError(
        f"The architecture {name!r:.100} is not supported in safetensors{why}; {remedy}."
    )


def first_position(config: dict[str, Any]) -> int:
    """The row of an input's first token in the table of position embeddings."""
    if config.get("model_type") not in _AFTER_PADDING:
        return 0
    padding = config.get("pad_token_id")
    return padding + 1 if isinstance(padding, int) and padding >= 0 else 2


def longest_input(positions: int, modules: Modules, tokenizer_config: dict[str, Any]) -> int:
    """As sentence-transformers takes it, but never more than the model has `positions` for."""
    stated = (
        modules.transformer.tokenizer_options.get("model_max_length")
        or modules.transformer.max_seq_length
        or tokenizer_config.get("model_max_length", tokenizer_config.get("max_len"))
    )
    return int(stated) if isinstance(stated, int | float) and 1 <= stated < positions else positions
