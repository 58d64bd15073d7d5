"""What a generator that only transformers has code for keeps between steps."""

from dataclasses import dataclass
from typing import Any

import pydantic

from arriero.model.architectures import attention_layers, latent_cache, recurrent_state
from arriero.model.architectures.generic_config import GenericConfig, wrong_config
from arriero.model.architectures.own_keys import in_usual_keys
from arriero.model.architectures.transformers_table import is_causal, with_defaults
from arriero.planning.kv_layout import KvGroup

SINK_FAMILIES = ("flint", "gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash")


@dataclass(frozen=True)
class CacheLayout:
    """As in `ModelFacts`."""

    kv_groups: tuple[KvGroup, ...] | None = None
    state_bytes: int | None = None
    torch_only: str | None = None


def cache_layout(raw: dict[str, Any], sizes: GenericConfig) -> CacheLayout:
    family = sizes.family
    if family in latent_cache.LATENT_FAMILIES:
        config = with_defaults(raw)
        groups = latent_cache.kv_groups(config)
        return CacheLayout(
            groups, None, None if latent_cache.expands(config) else "latent attention"
        )
    if not is_causal(family):  # Only its own code knows what its keys mean.
        return CacheLayout()
    attending, state = list(range(sizes.layers)), 0
    if family in recurrent_state.RECURRENT_FAMILIES:
        attending, state = recurrent_state.attention_layers(raw), recurrent_state.state_bytes(raw)
    if family == "diffllama":  # Each layer attends twice, with half of the values each time.
        attending *= 2
    size = sizes.head_dim or sizes.hidden_size // sizes.heads
    usual = KvGroup(sizes.layers, sizes.kv_heads or sizes.heads, size, size)
    try:
        groups = attention_layers.kv_groups(
            in_usual_keys(raw), usual, attending, sizes.context_length
        )
    except pydantic.ValidationError as error:
        raise wrong_config(family, error) from error
    features = {
        "recurrent layers": state,
        "attention sinks": family in SINK_FAMILIES,
        "chunked attention": family == "llama4_text" and any(each.window for each in groups),
        "keys and values of different sizes": any(g.key_size != g.value_size for g in groups),
        "experts with no gate": family == "ergo",
    }
    torch_only = next((feature for feature, has in features.items() if has), None)
    return CacheLayout(None if groups == (usual,) else groups, state or None, torch_only)
