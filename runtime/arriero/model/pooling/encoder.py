"""Parses config.json of BERT, RoBERTa and XLM-R, and lists the tensors that it implies."""

import re
from typing import Any, Literal

import pydantic
from pydantic import PositiveInt

from arriero.errors import ModelError
from arriero.model.pooling.detection import first_position
from arriero.model.pooling.weights import EncoderConfig, NotImplementedHereError

POSITIONS = "embeddings.position_embeddings.weight"
TOKEN_TYPES = "embeddings.token_type_embeddings.weight"

_GELUS: dict[str, Literal["erf", "tanh"]] = {
    **dict.fromkeys(("gelu", "gelu_python"), "erf"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), "tanh"),
}
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


class _ConfigJson(pydantic.BaseModel):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: int = pydantic.Field(gt=0, le=512)
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: float = pydantic.Field(1e-12, gt=0, lt=1)
    hidden_act: str = "gelu"
    is_decoder: bool = False


def parse_encoder_config(raw: dict[str, Any], model: str) -> EncoderConfig:
    try:
        config = _ConfigJson.model_validate(raw)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ModelError(
            f"{first['loc'][0]} in config.json is wrong ({first['msg'].lower()}); fix the file."
        ) from error
    if config.hidden_act not in _GELUS:
        raise NotImplementedHereError(model, f"the activation {config.hidden_act!r:.60}", "torch")
    if config.is_decoder:
        raise NotImplementedHereError(model, "causal attention (is_decoder)", "torch")
    if config.hidden_size % config.num_attention_heads:
        raise ModelError("hidden_size in config.json is no multiple of the heads; fix the file.")
    return EncoderConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        positions=config.max_position_embeddings,
        first_position=first_position(raw),
        token_types=config.type_vocab_size,
        norm_eps=config.layer_norm_eps,
        gelu=_GELUS[config.hidden_act],
    )


def encoder_shapes(config: EncoderConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor of the network, by its name in BertModel."""
    hidden, inner = config.hidden_size, config.intermediate_size
    layer: dict[str, tuple[int, ...]] = {
        "attention.self.query": (hidden, hidden),
        "attention.self.key": (hidden, hidden),
        "attention.self.value": (hidden, hidden),
        "attention.output.dense": (hidden, hidden),
        "attention.output.LayerNorm": (hidden,),
        "intermediate.dense": (inner, hidden),
        "output.dense": (hidden, inner),
        "output.LayerNorm": (hidden,),
    }
    modules: dict[str, tuple[int, ...]] = {"embeddings.LayerNorm": (hidden,)}
    for index in range(config.layers):
        modules |= {f"encoder.layer.{index}.{name}": shape for name, shape in layer.items()}
    shapes: dict[str, tuple[int, ...]] = {
        "embeddings.word_embeddings.weight": (config.vocab_size, hidden),
        POSITIONS: (config.positions, hidden),
        TOKEN_TYPES: (config.token_types, hidden),
    }
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def bert_name(stored: str) -> str:
    """A stored tensor's name in BertModel, whichever class and release saved it."""
    module, dot, suffix = re.sub(r"^(bert|roberta)\.", "", stored).rpartition(".")
    return f"{module}{dot}{_OLD_NAMES.get(suffix, suffix)}"
