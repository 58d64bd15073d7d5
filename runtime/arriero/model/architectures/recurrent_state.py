"""Which layers of a hybrid model attend, and what the others keep for a sequence.

The sizes are those that backends/torch/layers/recurrent allocates. Defaults are transformers'.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from arriero.errors import ModelError

_MOST_LAYERS = 512
_STATE_ITEM_BYTES = 4  # float32
_ATTENTION, _RECURRENT, _BOTH, _NEITHER = "*", "M", "+", "-"
_KINDS = {
    "full_attention": _ATTENTION,
    "attention": _ATTENTION,
    "linear_attention": _RECURRENT,
    "mamba": _RECURRENT,
}


class _Layers(NamedTuple):
    kinds: str
    """One character for each layer."""
    state_values: int
    """What one recurrent layer keeps for a sequence."""


class _Config:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()

    def wrong(self, key: str, wanted: str) -> ModelError:
        return ModelError(
            f"The {key} in config.json is not {wanted}; use the config.json that the model was "
            "published with."
        )

    def size(self, key: str, default: int) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 1:
            raise self.wrong(key, "a positive integer")
        return value

    def heads(self, key: str, default: int, key_heads: int) -> tuple[int, int]:
        """The heads of a recurrent layer, and `key_heads`, each of which serves as many."""
        if (heads := self.size(key, default)) % key_heads:
            raise self.wrong(key, f"a multiple of the {key_heads} groups that share keys")
        return heads, key_heads

    def layer_count(self, default: int) -> int:
        if (count := self.size("num_hidden_layers", default)) > _MOST_LAYERS:
            raise self.wrong("num_hidden_layers", f"at most {_MOST_LAYERS}")
        return count

    def listed(self, key: str, kinds: Mapping[str, str], count: int | None = None) -> str | None:
        """The kinds of the layers that `key` names one by one, if it is there."""
        if (names := self.values.get(key)) is None:
            return None
        is_list = isinstance(names, list | str) and 0 < len(names) <= _MOST_LAYERS
        if not is_list or not all(isinstance(name, str) and name in kinds for name in names):
            raise self.wrong(key, f"a list of the layer types {', '.join(kinds)}")
        if count is not None and len(names) != count:
            raise self.wrong(key, f"a list of {count} layers, as num_hidden_layers says")
        return "".join(kinds[name] for name in names)

    def indexed(self, key: str, count: int, default: Collection[int]) -> str:
        """The kinds of `count` layers, of which `key` has the indices of those that attend."""
        if key in self.values and not isinstance(self.values[key], list):
            raise self.wrong(key, "a list of layer indices")
        return _attending(self.values.get(key, default), count)


def _attending(indices: Collection[int], count: int) -> str:
    return "".join(_ATTENTION if index in indices else _RECURRENT for index in range(count))


def _state_values(kernel: int, heads: int, key_heads: int, key_size: int, value_size: int) -> int:
    """A convolution's last inputs, over queries, keys and values, and a matrix for each head."""
    channels = 2 * key_heads * key_size + heads * value_size
    return (kernel - 1) * channels + heads * key_size * value_size


def _qwen(config: _Config, layers: int) -> _Layers:
    count, interval = config.layer_count(layers), config.size("full_attention_interval", 4)
    kinds = config.listed("layer_types", _KINDS, count)
    values = _state_values(
        config.size("linear_conv_kernel_dim", 4),
        *config.heads("linear_num_value_heads", 32, config.size("linear_num_key_heads", 16)),
        config.size("linear_key_head_dim", 128),
        config.size("linear_value_head_dim", 128),
    )
    return _Layers(kinds or _attending(range(interval - 1, count, interval), count), values)


def _olmo(config: _Config) -> _Layers:
    count, heads = config.layer_count(32), config.size("num_attention_heads", 30)
    key_heads = config.size("linear_num_key_heads", heads)
    three_quarters = 3 * config.size("hidden_size", 3840) // 4
    key_size = config.size("linear_key_head_dim", three_quarters // key_heads)
    values = _state_values(
        config.size("linear_conv_kernel_dim", 4),
        *config.heads("linear_num_value_heads", heads, key_heads),
        key_size,
        config.size("linear_value_head_dim", 2 * key_size),
    )
    every_fourth = _attending(range(3, count, 4) or [count - 1], count)
    return _Layers(config.listed("layer_types", _KINDS, count) or every_fourth, values)


def _nemotron(config: _Config) -> _Layers:
    """Its layers are those that it lists, whatever `num_hidden_layers` says."""
    names = _KINDS | {"mlp": _NEITHER, "moe": _NEITHER}
    letters = {"*": _ATTENTION, "M": _RECURRENT, "-": _NEITHER, "E": _NEITHER}
    kinds = (
        config.listed("layer_types", names)
        or config.listed("layers_block_type", names)
        or config.listed("hybrid_override_pattern", letters)
        or _RECURRENT + _NEITHER + _ATTENTION + _NEITHER
    )
    groups = config.size("mamba_n_groups", config.size("n_groups", 8))
    values = _state_values(
        config.size("mamba_d_conv", config.size("conv_kernel", 4)),
        *config.heads("mamba_num_heads", 128, groups),
        config.size("ssm_state_size", 128),
        config.size("mamba_head_dim", 64),
    )
    return _Layers(kinds, values)


def _bamba_state_values(config: _Config, width: int | None = None) -> int:
    """Granite and Falcon-H1 took their keys from Bamba. `width` is that of all heads together."""
    heads, groups = config.heads("mamba_n_heads", 128, config.size("mamba_n_groups", 1))
    width = width or config.size("mamba_expand", 2) * config.size("hidden_size", 4096)
    kernel, key_size = config.size("mamba_d_conv", 4), config.size("mamba_d_state", 256)
    return _state_values(kernel, heads, groups, key_size, width // heads)


def _bamba(config: _Config) -> _Layers:
    kinds = config.indexed("attn_layer_indices", config.layer_count(32), ())
    return _Layers(kinds, _bamba_state_values(config))


def _granite(config: _Config) -> _Layers:
    count = config.layer_count(32)
    kinds = config.listed("layers_block_type", _KINDS, count)
    kinds = kinds or config.listed("layer_types", _KINDS, count) or _RECURRENT * count
    return _Layers(kinds, _bamba_state_values(config))


def _falcon(config: _Config) -> _Layers:
    width = None if "mamba_d_ssm" in config.nulls else config.size("mamba_d_ssm", 1024)
    return _Layers(_BOTH * config.layer_count(32), _bamba_state_values(config, width))


def _lfm2(config: _Config, hidden_size: int) -> _Layers:
    count, names = config.layer_count(32), {"full_attention": _ATTENTION, "conv": _RECURRENT}
    kinds = config.listed("layer_types", names, count)
    values = (config.size("conv_L_cache", 3) - 1) * config.size("hidden_size", hidden_size)
    return _Layers(kinds or config.indexed("full_attn_idxs", count, range(count)), values)


_FAMILIES: dict[str, Callable[[_Config], _Layers]] = {
    "qwen3_5_text": lambda config: _qwen(config, layers=32),
    "qwen3_5_moe_text": lambda config: _qwen(config, layers=40),
    "qwen3_next": lambda config: _qwen(config, layers=48),
    "olmo_hybrid": _olmo,
    "nemotron_h": _nemotron,
    "bamba": _bamba,
    "granitemoehybrid": _granite,
    "falcon_h1": _falcon,
    "lfm2": lambda config: _lfm2(config, hidden_size=2560),
    "lfm2_moe": lambda config: _lfm2(config, hidden_size=2048),
}
RECURRENT_FAMILIES: Collection[str] = _FAMILIES.keys()
"""The `model_type`s of the text models whose recurrent layers the torch backend runs."""


def _layers(config: Mapping[str, Any]) -> _Layers:
    layers = _FAMILIES[config["model_type"]](_Config(config))
    if not {_ATTENTION, _BOTH} & set(layers.kinds):
        raise ModelError(
            f"This {config['model_type']!r} model has no attention layer, which safetensors need "
            "here; use a hybrid model, with both kinds of layers."
        )
    return layers


def layer_count(config: Mapping[str, Any]) -> int:
    return len(_layers(config).kinds)


def attention_layers(config: Mapping[str, Any]) -> list[int]:
    """The indices of the layers that cache keys and values."""
    kinds = _layers(config).kinds
    return [index for index, kind in enumerate(kinds) if kind in (_ATTENTION, _BOTH)]


def state_bytes(config: Mapping[str, Any]) -> int:
    """The state of one sequence in all layers. It is 0 if every layer attends."""
    kinds, values = _layers(config)
    return (kinds.count(_RECURRENT) + kinds.count(_BOTH)) * values * _STATE_ITEM_BYTES
