"""The dimensions of a model that only transformers has code for, without importing transformers."""

from typing import Annotated, Any

import pydantic
from pydantic import AliasChoices, Field, PositiveInt

from arriero.errors import ModelError, OptionError, Setting
from arriero.model.architectures.own_keys import in_usual_keys
from arriero.model.architectures.rope import MAX_POSITIONS, Positions, RopeOverride

# Past a certain length, these types change the frequencies of all of a sequence's tokens. That
# would invalidate the KV cache, so the context is capped at that length.
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope", "su")


def _aliased(*names: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **options)


def _count_or_none(value: object) -> int | None:
    """A few architectures list a count for each layer, and dense ones may give 0."""
    return value if isinstance(value, int) and value > 0 else None


def _largest(value: object) -> object:
    """Gemma 3n lists a size for each layer."""
    is_list = isinstance(value, list) and all(isinstance(each, int) for each in value)
    return max(value, default=None) if isinstance(value, list) and is_list else value


class GenericConfig(pydantic.BaseModel):
    family: str = _aliased("model_type")
    vocab_size: PositiveInt
    hidden_size: PositiveInt = _aliased("hidden_size", "n_embd", "d_model")
    layers: int = _aliased("num_hidden_layers", "n_layer", "num_layers", gt=0, le=512)
    heads: PositiveInt = _aliased("num_attention_heads", "n_head", "num_heads")
    intermediate_size: Annotated[PositiveInt | None, pydantic.BeforeValidator(_largest)] = _aliased(
        "intermediate_size", "n_inner", default=None
    )
    kv_heads: PositiveInt | None = _aliased("num_key_value_heads", default=None)
    head_dim: PositiveInt | None = None
    positions: Positions = _aliased("max_position_embeddings", "n_positions")
    original_positions: Positions | None = _aliased(
        "original_max_position_embeddings", default=None
    )
    experts: Annotated[int | None, pydantic.BeforeValidator(_count_or_none)] = _aliased(
        "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", default=None
    )
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _latent_head_dim(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """In latent attention, `head_dim` is missing or only the part that RoPE turns."""
        return raw | {"head_dim": raw.get("v_head_dim")} if raw.get("kv_lora_rank") else raw

    @property
    def _rope(self) -> dict[str, Any]:
        rope = self.rope_scaling or self.rope_parameters or {}
        full = rope.get("full_attention")  # Where layers differ, these decide the context.
        return full if isinstance(full, dict) else rope

    @property
    def rope_type(self) -> str:
        kind = str(self._rope.get("rope_type") or self._rope.get("type") or "default").lower()
        if (self.family, kind) == ("phi3", "yarn"):  # Early Phi-3 configs call longrope "yarn".
            return "longrope"
        return "none" if kind == "default" else kind

    @property
    def context_length(self) -> int:
        key = "original_max_position_embeddings"
        original = _count_or_none(self.original_positions or self._rope.get(key)) or self.positions
        if self.rope_type in ("longrope", "su"):
            return original
        factor = self._rope.get("factor")
        if self.rope_type == "yarn" and isinstance(factor, int | float) and 1 <= factor <= 1024:
            # Qwen's instructions add yarn and leave max_position_embeddings as it was.
            return min(max(self.positions, int(original * factor)), MAX_POSITIONS)
        return self.positions


def parse_generic_config(
    raw: dict[str, Any], override: RopeOverride, generates: bool = True
) -> GenericConfig:
    family = raw.get("model_type")
    if override:
        raise OptionError(
            Setting("rope_scaling"),
            " and ",
            Setting("rope_factor"),
            f" do not work on the architecture {family!r}; edit its config.json.",
        )
    try:
        return GenericConfig.model_validate(in_usual_keys(raw) if generates else raw)
    except pydantic.ValidationError as error:
        raise wrong_config(family, error) from error


def wrong_config(family: object, error: pydantic.ValidationError) -> ModelError:
    first = error.errors()[0]
    return ModelError(
        f"The architecture {family!r} is not supported, as {first['loc'][0]} in config.json "
        f"is wrong ({first['msg'].lower()}); use a decoder-only transformer."
    )
