"""A pooling model's tokenizer.json, with the settings that other files lay over it."""

import json
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from arriero.errors import ModelError
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.pooling.splitters import split_at_spaces
from arriero.model.sources.base import read_json
from arriero.model.tokenizer.tokenizer_json import flatten_steps

# By the start of the tokenizer's class name, or the model_type: those that give token types.
_WITH_TOKEN_TYPES = (
    *("bert", "convbert", "deberta", "electra", "ernie", "fnet", "megatron-bert"),
    *("mobilebert", "squeezebert"),
)
_SPLIT_AT_SPACES = ("xlmroberta", "xlm-roberta", "camembert")
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def fast_tokenizer(checkpoint: SafetensorsCheckpoint) -> tokenizers.Tokenizer:
    fast, settings = checkpoint.tokenizer_files().fast, _settings(checkpoint)
    if fast.get_vocab_size() > checkpoint.facts.vocab_size:
        raise ModelError(
            f"The tokenizer of {checkpoint.files.label} has {fast.get_vocab_size()} tokens and the "
            f"model {checkpoint.facts.vocab_size}; use the tokenizer.json that belongs with it."
        )
    is_metaspace = isinstance(fast.pre_tokenizer, pre_tokenizers.Metaspace)
    if is_metaspace and _kind(checkpoint).startswith(_SPLIT_AT_SPACES):
        split_at_spaces(fast, settings.get("add_prefix_space") is not False)
    normalizer = fast.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer) and not _is_generic(checkpoint):
        for key, attribute in _BERT_SETTINGS.items():
            if isinstance(settings.get(key), bool):
                setattr(normalizer, attribute, settings[key])
    if checkpoint.modules.transformer.do_lower_case:
        steps = flatten_steps(normalizer and json.loads(normalizer.__getstate__()))
        if not any(step["type"] == "Lowercase" for step in steps):
            rest = [] if normalizer is None else [normalizer]
            fast.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
    return fast


def gives_token_types(checkpoint: SafetensorsCheckpoint) -> bool:
    """Whether transformers' tokenizer passes them with a pair, to a model that has several."""
    if checkpoint.task != "rerank" or checkpoint.raw_config.get("type_vocab_size") in (0, 1):
        return False
    names = _settings(checkpoint).get("model_input_names")
    if isinstance(names, list):
        return "token_type_ids" in names
    return _kind(checkpoint).startswith(_WITH_TOKEN_TYPES)


def _is_generic(checkpoint: SafetensorsCheckpoint) -> bool:
    return _kind(checkpoint).startswith(("pretrainedtokenizer", "tokenizersbackend"))


def _kind(checkpoint: SafetensorsCheckpoint) -> str:
    named = (each.get("tokenizer_class") for each in (_settings(checkpoint), checkpoint.raw_config))
    return str(next(filter(None, named), checkpoint.architecture)).lower()


def _settings(checkpoint: SafetensorsCheckpoint) -> dict[str, Any]:
    return read_json(checkpoint.files, "tokenizer_config.json")
