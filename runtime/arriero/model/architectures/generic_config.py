"""The dimensions of a model that only transformers has code for, without importing transformers."""

from typing import Annotated, Any

import pydantic
from pydantic import AliasChoices, Field, PositiveInt

from arriero.errors import ModelError, OptionError, Setting
from arriero.model.architectures.rope import Positions, RopeOverride

# Past a certain length, these types change the frequencies of all of a sequence's tokens. That
# would invalidate the KV cache, so the context is capped at that length.
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope", "su")


def _aliased(*names: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **options)


def _count_or_none(value: object) -> int | None:
    """A few architectures list a count for each layer, and dense ones may give 0."""
    return value if isinstance(value, int) and value > 0 else None


class GenericConfig(pydantic.BaseModel):
    family: str = _aliased("model_type")
    vocab_size: PositiveInt
    hidden_size: PositiveInt = _aliased("hidden_size", "n_embd", "d_model")
    layers: int = _aliased("num_hidden_layers", "n_layer", "num_layers", gt=0, le=512)
    heads: PositiveInt = _aliased("num_attention_heads", "n_head", "num_heads")
    intermediate_size: PositiveInt | None = _aliased("intermediate_size", "n_inner", default=None)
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

    @property
    def _rope(self) -> dict[str, Any]:
        return self.rope_scaling or self.rope_parameters or {}

    @property
    def rope_type(self) -> str:
        kind = str(self._rope.get("rope_type") or self._rope.get("type") or "default").lower()
        if (self.family, kind) == ("phi3", "yarn"):  # Early Phi-3 configs call longrope "yarn".
            return "longrope"
        return "none" if kind == "default" else kind

    @property
    def context_length(self) -> int:
        if self.rope_type not in ("longrope", "su"):
            return self.positions
        original = self.original_positions or self._rope.get("original_max_position_embeddings")
        return original if isinstance(original, int) and original > 0 else self.positions


def parse_generic_config(raw: dict[str, Any], override: RopeOverride) -> GenericConfig:
    family = raw.get("model_type")
    if override:
        raise OptionError(
            Setting("rope_scaling"),
            " and ",
            Setting("rope_factor"),
            f" do not work on the architecture {family!r}; edit its config.json.",
        )
    try:
        return GenericConfig.model_validate(raw)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ModelError(
            f"The architecture {family!r} is not supported, as {first['loc'][0]} in config.json "
            f"is wrong ({first['msg'].lower()}); use a decoder-only transformer."
        ) from error
