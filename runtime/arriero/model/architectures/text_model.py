"""The language model in a checkpoint that may also hold other towers, or layers for drafting."""

import re
from dataclasses import dataclass
from typing import Any

from arriero.errors import ModelError
from arriero.model.architectures.multimodal import FLAT, MULTIMODAL, NOT_SEPARABLE, RUNS_AS
from arriero.model.architectures.transformers_table import with_defaults
from arriero.planning.architectures import NATIVE_FAMILIES

Json = dict[str, Any]

# Each release of transformers, and each publisher, has nested the decoder in its own way.
_HEAD = re.compile(r"^(model\.)?(language_model\.)?(?=lm_head\.)")
_DECODER = re.compile(
    r"^(model\.)?(language_model|text_model)\.(model\.)*|^model\.(?=(embed_tokens|layers|norm)\.)"
)
_MTP = re.compile(r"^(model\.)?mtp[._]")
_LAYER = re.compile(r"^model\.layers\.(\d{1,9})\.")
_TIE = "tie_word_embeddings"


@dataclass(frozen=True)
class TextModel:
    config: Json
    """As the config.json of a checkpoint with only this model, and in floats."""
    multimodal: str | None
    """The checkpoint's own `model_type`, if it has other towers."""

    @property
    def family(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def leaves_tying_open(self) -> bool:
        """Whether only the tensors show if the embedding is also the LM head."""
        return bool(self.multimodal) and _TIE not in self.config

    def name_of(self, stored: str) -> str | None:
        """A tensor's name in the causal LM. None if it is of another tower, or of an MTP layer."""
        name = stored
        if self.multimodal:
            if _HEAD.match(stored):
                return _HEAD.sub("", stored)
            if not _DECODER.match(stored):
                return None
            name = _DECODER.sub("model.", stored)
            if self.multimodal == "kimi_k25":  # transformers saves it with the vision tower's word.
                name = name.replace("model.blocks.", "model.layers.")
        layer, layers = _LAYER.match(name), self.config.get("num_hidden_layers")
        has_more = self.config.get("num_nextn_predict_layers") and isinstance(layers, int)
        is_past_the_end = has_more and layer and int(layer[1]) >= self.config["num_hidden_layers"]
        return None if is_past_the_end or _MTP.match(name) else name


def is_multimodal(raw: Json) -> bool:
    return str(raw.get("model_type")) in MULTIMODAL.keys() | NOT_SEPARABLE.keys()


def whole_model(raw: Json) -> TextModel:
    """The checkpoint as it is, for an embedder or a reranker."""
    config = {key: value for key, value in raw.items() if key != "quantization_config"}
    return TextModel(config, None)


def text_model_of(raw: Json) -> TextModel:
    """Raises ModelError if the language model cannot run without the other towers."""
    family = str(raw.get("model_type"))
    if why := NOT_SEPARABLE.get(family):
        raise ModelError(
            f"The multimodal architecture {family!r} is not supported, as {why}; use another model."
        )
    if family not in MULTIMODAL:
        return TextModel(_as_run(whole_model(raw).config), None)
    nested = raw.get("text_config")
    if not isinstance(nested, dict | None):
        raise ModelError("text_config in config.json is wrong (it is no object); fix the file.")
    if not nested and family not in FLAT:  # transformers would build its default model.
        raise ModelError(
            f"The architecture {family!r} cannot be loaded, as config.json has no text_config, "
            "from which transformers takes every size; use a config.json that has it."
        )
    own = ("model_type", "vision_config", "text_config")
    text = nested or {key: value for key, value in raw.items() if key not in own}
    config = {"model_type": MULTIMODAL[family]} | text
    if family in (config["model_type"], "step3p7"):  # Step's may name a class of its own code.
        config["model_type"] = MULTIMODAL[family]
    if str(config["model_type"]) in NATIVE_FAMILIES:  # LLaVA's leaves out what is the default.
        config = with_defaults(config)
    for key in ("architectures", "auto_map", _TIE):
        config.pop(key, None)
    # Which level has this key depends on the release that saved it. A stored head is always used.
    if raw.get(_TIE) or text.get(_TIE):
        config[_TIE] = True
    elif raw.get(_TIE) is False:
        config[_TIE] = False
    config.pop("quantization_config", None)
    return TextModel(_as_run(config), family)


def _as_run(config: Json) -> Json:
    """The config under the `model_type` that computes the same on text."""
    if not (same := RUNS_AS.get(str(config.get("model_type")))):
        return config
    config = {**same.defaults, **config, **same.fixed, "model_type": same.family}
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := config.get(key), dict):
            config[key] = _without_mrope(rope)
            if "rope_theta" in rope:
                config["rope_theta"] = rope["rope_theta"]
    return config


def _without_mrope(rope: Json) -> Json:
    """M-RoPE gives a text token the same position on all three axes, which is plain RoPE."""
    return {
        key: "default" if value == "mrope" else value
        for key, value in rope.items()
        if not key.startswith("mrope_")
    }
