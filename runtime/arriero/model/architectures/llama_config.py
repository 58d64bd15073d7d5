"""Parses config.json of the Llama-like families, and lists the tensors that it implies."""

from dataclasses import dataclass
from typing import Any

import pydantic
from pydantic import PositiveFloat, PositiveInt

from arriero.errors import ModelError
from arriero.model.architectures.rope import Positions, Rope, RopeOverride, rope_from_config

_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
# transformers' defaults, where they differ by family. Older files leave such keys out.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class _ConfigJson(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = pydantic.Field(gt=0, le=512)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: Positions
    rms_norm_eps: float = pydantic.Field(1e-6, gt=0, lt=1)
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Positions | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 0
    layer_types: list[str] | None = None
    rope_theta: PositiveFloat | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    sliding_window: int | None
    norm_eps: float
    tied: bool
    biased: frozenset[str]
    """The projections that have a bias."""
    rope: Rope
    full_attention_layers: frozenset[int] = frozenset()
    """The layers that the sliding window does not apply to."""

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.full_attention_layers else self.sliding_window

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the checkpoint must hold, by its safetensors name."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        if self.family == "qwen3":
            layer |= {"self_attn.q_norm": (self.head_dim,), "self_attn.k_norm": (self.head_dim,)}
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, hidden)}
        for index in range(self.layers):
            for name, shape in layer.items():
                shapes[f"model.layers.{index}.{name}.weight"] = shape
                if name.rpartition(".")[2] in self.biased:
                    shapes[f"model.layers.{index}.{name}.bias"] = shape[:1]
        shapes["model.norm.weight"] = (hidden,)
        if not self.tied:
            shapes[HEAD] = (self.vocab_size, hidden)
        return shapes


def parse_config(raw: dict[str, Any], override: RopeOverride) -> ModelConfig:
    family = str(raw.get("model_type"))
    if family not in _FAMILY_DEFAULTS:
        raise ModelError(
            f"The architecture {family!r} cannot be converted, as only Llama, Mistral, Qwen2 and "
            "Qwen3 can; see in `arriero inspect` which backends serve it as it is."
        )
    try:
        config = _ConfigJson.model_validate(_FAMILY_DEFAULTS[family] | raw)
        # transformers 5 moved theta into rope_parameters, and still lets rope_scaling win.
        theta = config.rope_theta or (config.rope_parameters or {}).get("rope_theta")
        rope, context = rope_from_config(
            {"rope_theta": theta} | (config.rope_scaling or config.rope_parameters or {}),
            config.max_position_embeddings,
            override,
        )
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ModelError(
            f"{first['loc'][0]} in config.json is wrong ({first['msg'].lower()}); fix the file."
        ) from error
    if config.hidden_act not in ("silu", "swish"):
        raise ModelError(
            f"The activation {config.hidden_act!r} is not supported; use another model."
        )
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or config.hidden_size // heads
    if heads % kv_heads or head_dim % 2 or not head_dim:
        raise ModelError(
            f"config.json gives {heads} query and {kv_heads} KV heads of size {head_dim}; fix it, "
            "as the first must be a multiple of the second, and the size even."
        )

    biased = set()
    if family == "qwen2":
        biased |= {"q_proj", "k_proj", "v_proj"}
    elif config.attention_bias and family == "qwen3":
        raise ModelError("Qwen3 with attention_bias is not supported; use a model without it.")
    elif family == "llama":
        biased |= {"q_proj", "k_proj", "v_proj", "o_proj"} if config.attention_bias else set()
        biased |= {"gate_proj", "up_proj", "down_proj"} if config.mlp_bias else set()
    windowed = family == "mistral" or config.use_sliding_window
    return ModelConfig(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context_length=context,
        sliding_window=config.sliding_window if windowed else None,
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        biased=frozenset(biased),
        rope=rope,
        full_attention_layers=_full_attention_layers(family, config),
    )


def _full_attention_layers(family: str, config: _ConfigJson) -> frozenset[int]:
    layers = range(config.num_hidden_layers)
    if family == "llama":  # transformers gives it no window, whatever its config says.
        return frozenset(layers)
    if config.layer_types is None:
        return frozenset(layers[: 0 if family == "mistral" else max(0, config.max_window_layers)])
    return frozenset(n for n, kind in enumerate(config.layer_types) if kind != "sliding_attention")
