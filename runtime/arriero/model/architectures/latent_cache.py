"""What the layers of latent attention cache, as backends/torch/layers/latent allocates it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, cast

import pydantic
from pydantic import Field, PositiveInt

from arriero.errors import ModelError
from arriero.planning.kv_layout import KvGroup

SPARSE_FAMILIES = ("deepseek_v32", "glm_moe_dsa")
"""An indexer chooses the tokens that each attends to, from keys of its own."""
LATENT_FAMILIES = (
    *("axk1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "longcat_flash", "minicpm3"),
    *("mistral4", "sarvam_mla", "youtu", *SPARSE_FAMILIES),
)

# Where transformers' defaults for a family are not DeepSeek's.
_DEFAULTS = {
    "minicpm3": {"kv_lora_rank": 256, "qk_rope_head_dim": 32},
    "mistral4": {"kv_lora_rank": 256},
}
_IndexerTypes = list[Literal["full", "shared"]]


class _Config(pydantic.BaseModel):
    family: str = Field(validation_alias="model_type")
    layers: int = Field(
        validation_alias=pydantic.AliasChoices("num_hidden_layers", "num_layers"), gt=0, le=512
    )
    kv_lora_rank: PositiveInt = 512
    qk_rope_head_dim: int = Field(64, gt=0, multiple_of=2)
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 2048
    indexer_types: _IndexerTypes | None = None
    index_topk_pattern: Annotated[str, Field(pattern="^[FS]+$")] | _IndexerTypes | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    @property
    def own_indexers(self) -> list[bool]:
        """For each layer. One without an indexer takes the choice of the layer before it."""
        if self.family != "glm_moe_dsa":
            return [True] * self.layers
        listed = self.index_topk_pattern if self.indexer_types is None else self.indexer_types
        if listed is not None:
            return [each in ("F", "full") for each in listed[: self.layers]]
        period, offset = max(self.index_topk_freq, 1), self.index_skip_topk_offset
        return [max(layer - offset + 1, 0) % period == 0 for layer in range(self.layers)]


def kv_groups(config: Mapping[str, Any]) -> tuple[KvGroup, ...]:
    """From the text model's config.json. The second group, if any, is the indexers' keys."""
    family = config["model_type"]
    try:
        parsed = _Config.model_validate(_DEFAULTS.get(family, {}) | dict(config))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise _wrong(family, str(first["loc"][0]), first["msg"].lower()) from error
    layers = parsed.layers
    if family == "longcat_flash" and "num_hidden_layers" not in config:
        layers *= 2  # Each of its `num_layers` attends twice.
    latent = KvGroup(layers, 1, parsed.kv_lora_rank + parsed.qk_rope_head_dim, 0)
    if family not in SPARSE_FAMILIES:
        return (latent,)
    if parsed.index_head_dim < parsed.qk_rope_head_dim:
        raise _wrong(family, "index_head_dim", "it is less than qk_rope_head_dim")
    own = parsed.own_indexers
    if len(own) < layers or not own[0]:
        raise _wrong(family, "indexer_types", "each layer needs one, and the first must be 'full'")
    return latent, KvGroup(sum(own), 1, parsed.index_head_dim, 0)


def expands(config: Mapping[str, Any]) -> bool:
    """Whether it also runs as plain attention, whose keys and values have one size."""
    sizes = [config.get(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")]
    if config["model_type"] in SPARSE_FAMILIES or not all(isinstance(n, int) for n in sizes):
        return False
    unrotated, rotated, value = cast(list[int], sizes)
    return unrotated + rotated == value


def _wrong(family: str, key: str, why: str) -> ModelError:
    return ModelError(
        f"The architecture {family!r} cannot be loaded, as {key} in config.json is wrong ({why}); "
        "use the config.json that belongs with these weights."
    )
