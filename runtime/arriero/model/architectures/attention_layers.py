"""What each layer of plain attention caches, by the rules of transformers' config classes."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from arriero.planning.kv_layout import KvGroup

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_GEMMA4 = ("gemma4_text", "gemma4_unified_text")


class _Overrides(pydantic.BaseModel):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class AttentionConfig(pydantic.BaseModel):
    """The keys of config.json that set the layers apart. Which count depends on the family."""

    family: str = pydantic.Field(validation_alias="model_type")
    layer_types: list[str] | None = None
    sliding_window: int | None = None
    sliding_window_size: PositiveInt | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int | None = None
    attention_chunk_size: PositiveInt | None = None
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: PositiveInt = 4
    period: int | str | None = pydantic.Field(
        None,
        validation_alias=pydantic.AliasChoices(
            "sliding_window_pattern",
            "global_attn_every_n_layers",
            "global_attention_every_n_layers",
        ),
    )
    first_k_dense_replace: NonNegativeInt | None = None
    num_kv_shared_layers: NonNegativeInt | None = None
    v_head_dim: PositiveInt | None = None
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    attention_k_eq_v: bool = True
    per_layer_config: dict[int, _Overrides] | None = None

    def has_rope(self, layer: int) -> bool:
        if listed := (self.no_rope_layers or [])[layer : layer + 1]:
            return bool(listed[0])  # Despite the name, 1 stands for RoPE.
        return bool((layer + 1) % self.no_rope_layer_interval)


_Rule = Callable[[AttentionConfig, int, int], bool]
"""Whether a layer, of so many, has a window."""


def _full_every(period: int, is_settable: bool = False, last_too: bool = False) -> _Rule:
    def rule(config: AttentionConfig, layer: int, layers: int) -> bool:
        given = config.period if is_settable and isinstance(config.period, int) else 0
        return bool((layer + 1) % (given or period)) and not (last_too and layer == layers - 1)

    return rule


def _after_dense(config: AttentionConfig, layer: int, layers: int) -> bool:
    dense = config.first_k_dense_replace or 0
    return layer >= dense and _full_every(4, is_settable=True)(config, layer - dense, layers)


def _full_first(config: AttentionConfig, layer: int, layers: int) -> bool:
    return bool(layer % (config.period if isinstance(config.period, int) and config.period else 3))


def _each(families: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(families.split(), rule)


# For a config.json with no `layer_types`.
_WINDOWED: dict[str, _Rule] = {
    **_each("gemma2 gpt_oss vaultgemma", _full_every(2)),
    **_each("afmoe cohere2 ergo exaone4 exaone_moe", _full_every(4, is_settable=True)),
    **_each("gemma3n_text kolibri1", _full_every(5)),
    **_each("beam gemma4_text gemma4_unified_text", _full_every(6, last_too=True)),
    **_each("cwm granite_swa granitemoe_swa", lambda _, layer, __: bool(layer % 4)),
    **_each("cohere_compass_text laguna mellum step3p5", lambda *_: False),
    "cohere2_moe": _after_dense,
    "dots1": lambda config, layer, _: layer >= (config.max_window_layers or 0),
    "flint": lambda _, layer, layers: 1 < layer < layers - 1 and layer % 4 != 1,
    "gemma3_text": _full_every(6, is_settable=True),
    "llama4_text": lambda config, layer, _: config.has_rope(layer),
    "mimo_v2_flash": lambda _, layer, __: bool(layer and (layer + 1) % 6),
    "ministral": lambda *_: True,
    "modernbert-decoder": _full_first,
    **_each("dory olmo3", _full_every(4)),
    "qwen2_moe": lambda config, layer, _: not layer % 2 and layer < (config.max_window_layers or 0),
    "smollm3": lambda config, layer, _: not config.has_rope(layer),
}
# These have no `layer_types`, and give all layers the window if there is one.
_ALL_ALIKE = (
    "ministral3",
    "mixtral",
    "phi3",
    "phi4_multimodal",
    "phimoe",
    "qwen3_moe",
    "starcoder2",
)


def layer_types(config: AttentionConfig, layers: int) -> list[str]:
    if config.family in _ALL_ALIKE:
        return [SLIDING] * layers
    if not (rule := _WINDOWED.get(config.family)):
        return [FULL] * layers
    windowed = CHUNKED if config.family == "llama4_text" else SLIDING
    kinds = [windowed if rule(config, layer, layers) else FULL for layer in range(layers)]
    listed = (config.layer_types or [])[:layers]  # It may go on, for MTP layers.
    kinds[: len(listed)] = listed
    return [*kinds[:-1], FULL] if config.family in _GEMMA4 else kinds


def _window(config: AttentionConfig, kind: str) -> int | None:
    if kind == CHUNKED:
        return config.attention_chunk_size
    is_switched = config.family in ("qwen2_moe", "qwen3_moe")
    is_switched |= config.family == "smollm3" and config.layer_types is None
    if kind != SLIDING or (is_switched and not config.use_sliding_window):
        return None
    if config.family == "mimo_v2_flash" and config.sliding_window_size:
        return config.sliding_window_size + 1  # It counts only the tokens before the query.
    return config.sliding_window


def _shape(config: AttentionConfig, usual: KvGroup, layer: int, kind: str) -> KvGroup:
    if config.family == "mimo_v2_flash":
        heads = usual.kv_heads * (2 if kind == SLIDING else 1)
        return replace(usual, kv_heads=heads, value_size=config.v_head_dim or usual.value_size)
    own = _Overrides()
    if config.per_layer_config is not None:
        own = config.per_layer_config.get(layer, own)
    elif config.family in _GEMMA4 and kind == FULL:
        fewer = config.num_global_key_value_heads if config.attention_k_eq_v else None
        own = _Overrides(head_dim=config.global_head_dim, num_key_value_heads=fewer)
    size = own.head_dim or usual.key_size
    return KvGroup(1, own.num_key_value_heads or usual.kv_heads, size, size)


def kv_groups(
    raw: dict[str, Any], usual: KvGroup, attending: Iterable[int], context: int
) -> tuple[KvGroup, ...]:
    """`usual` has all layers as the top of config.json has them. Raises pydantic's error."""
    config = AttentionConfig.model_validate(raw)
    kinds = layer_types(config, usual.layers)
    # Gemma's last layers attend to the keys and values of earlier ones.
    shared = config.num_kv_shared_layers if config.family in ("gemma3n_text", *_GEMMA4) else 0
    counts: Counter[KvGroup] = Counter()
    for layer in attending:
        if layer < usual.layers - (shared or 0):
            window = _window(config, kinds[layer])
            window = window if window and 0 < window < context else None
            counts[
                replace(_shape(config, usual, layer, kinds[layer]), layers=1, window=window)
            ] += 1
    return tuple(replace(group, layers=count) for group, count in counts.items())
