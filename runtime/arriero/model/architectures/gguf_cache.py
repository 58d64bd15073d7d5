"""What llama.cpp caches for a GGUF model: KV for each token, and a state for each sequence.

The header leaves much of that to each architecture's code, so its rules are tables here.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from arriero.errors import ModelError
from arriero.model.architectures.gguf_support import RECURRENT
from arriero.planning.kv_layout import KvGroup
from arriero.planning.memory import whole_granules

_MAX_LAYERS = 512  # llama.cpp's limit.
_USUAL_STEP_TOKENS = 512

# With no pattern in the header, every nth layer has no window: the last of n, or the first if n is
# negative. 1 is for architectures whose headers must list the layers.
_WINDOW_PERIODS = {
    "gemma2": 2,
    "gpt-oss": 2,
    "gemma3n": 5,
    "ricursive": 5,
    "gemma3": 6,
    "plamo3": 8,
    **dict.fromkeys(("afmoe", "cohere2", "exaone-moe", "exaone4", "limite", "llama4"), 4),
    **dict.fromkeys(("mellum", "muse-glimmer", "olmo2"), 4),
    **dict.fromkeys(("cohere2moe", "laguna", "smallthinker"), -4),
    **dict.fromkeys(("beam", "domynedge", "dots3note", "flint", "gemma4", "granite_swa"), 1),
    **dict.fromkeys(("kolibri1", "maion-coder", "maple", "mimo2", "muse-spark", "spark2_5"), 1),
    "step35": 1,
}
_DEFAULT_WINDOWS = {"gemma2": 4096, "exaone4": 4096, "llama4": 8192}
_FIXED_WINDOWS = {"llama4": 8192, "smallthinker": 4096}  # Whatever size the header gives.

# A hybrid's recurrent layers are those with no KV heads, except in these.
_ATTENTION_INTERVALS = {
    **dict.fromkeys(("clover_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp"), 4),
    "minimax-01": 8,
}
_BOTH_IN_EACH_LAYER = ("falcon-h1", "inkling2", "inkling2_loop", "zaya1")
_NO_ATTENTION = ("arwkv7", "mamba", "mamba2", "rwkv6", "rwkv6qwen2", "rwkv7")
_DELTA_ATTENTION = ("bailingmoe3", "glm5-next", "kimi-k3", "kimi-k31", "kimi-linear")

# Sparse attention caches a key for its indexer too. Some keep several vectors of that size.
_INDEXER_VECTORS = {
    **dict.fromkeys(("deepseek32", "dots3note", "glm-dsa", "hy_v4", "kimi-k31", "minimax-m3"), 1),
    "mistral-large4": 1,
    "qwen4exp": 2,
    "glm5-next": 3,
}
_LATENT = (
    *("deepseek2", "deepseek32", "dots3note", "glm-dsa", "hy_v4", "mistral-large4", "mistral4"),
    *("xing4_0", *_DELTA_ATTENTION),
)


@dataclass(frozen=True)
class CacheLayout:
    kv_groups: tuple[KvGroup, ...]
    state_bytes: int
    draft_layers: range
    """The file's layers for multi-token prediction, which are not loaded."""


def cache_layout(metadata: dict[str, Any], tensors: Collection[str], label: str) -> CacheLayout:
    model = _Model(metadata, tensors, label)
    if model.name in ("deepseek4", "deepseek41"):
        layers, state_bytes = _compressed(model)
    else:
        layers = [group for layer in model.passes() for group in _caches(model, layer)]
        state_bytes = 4 * _state_values(model) if model.name in RECURRENT else 0
    counts = Counter(layer for layer in layers if layer.values_per_token)
    groups = tuple(replace(layer, layers=count) for layer, count in counts.items())
    return CacheLayout(groups, state_bytes, range(model.layers, model.blocks))


class _Model:
    """A header's numbers, with llama.cpp's defaults."""

    def __init__(self, metadata: dict[str, Any], tensors: Collection[str], label: str) -> None:
        self._metadata, self._label = metadata, label
        self.name: str = metadata["general.architecture"]
        self.blocks = self.count("block_count")
        self.layers = self.blocks - self.count("nextn_predict_layers")
        if not 0 < self.layers <= self.blocks <= _MAX_LAYERS:
            raise ModelError(
                f"{label} declares {self.layers} layers, and llama.cpp runs 1 to {_MAX_LAYERS}; "
                "download or convert it again."
            )
        has_draft = f"blk.{self.layers}.nextn.eh_proj.weight" in tensors
        if self.name.startswith("deepseek4") and not has_draft:
            self.layers = self.blocks
        self.hidden = self.count("embedding_length")
        self.heads = self.each("attention.head_count") or [0] * self.blocks
        self.kv_heads = self.each("attention.head_count_kv") or self.heads
        head_size = self.hidden // self.heads[0] if self.heads[0] else 0
        self.key_size = self.count("attention.key_length", head_size)
        self.value_size = self.count("attention.value_length", head_size)

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"{self.name}.{key}", default)

    def count(self, key: str, default: int = 0) -> int:
        return self._checked(key, self.get(key, default))

    def counts(self, key: str) -> list[int]:
        values = self.get(key, [])
        return [self._checked(key, each) for each in (values if type(values) is list else [values])]

    def each(self, key: str) -> list[int]:
        """A number for each layer, from a list or one for all. Empty if the key is missing."""
        values = self.counts(key)
        if isinstance(self.get(key), list):
            return (values + [0] * self.blocks)[: self.blocks]
        return values * self.blocks

    def _checked(self, key: str, value: object) -> int:
        if isinstance(value, int) and value >= 0:
            return int(value)
        raise ModelError(
            f"{self._label} is damaged ({self.name}.{key} is not a count); "
            "download or convert it again."
        )

    def passes(self) -> list[int]:
        """The layers in the order that they run. One that runs again has another cache."""
        layers = list(range(self.layers))
        if self.name == "nanbeige":
            return layers * min(self.count("num_loops", 1), _MAX_LAYERS)
        if self.name == "inkling2_loop":
            repeated = layers[self.count("loop.start") : self.count("loop.end")]
            return layers + repeated * min(self.count("loop.count") - 1, _MAX_LAYERS)
        return layers


def _caches(model: _Model, layer: int) -> Iterator[KvGroup]:
    name = model.name
    if name in RECURRENT and name not in _BOTH_IN_EACH_LAYER and _is_recurrent(model, layer):
        return
    is_latent = name in _LATENT and model.count("attention.key_length_mla") > 0
    window, keys, values = _window(model, layer), model.key_size, model.value_size
    if _has_window_sizes(model, layer):
        keys = model.count("attention.key_length_swa", keys)
        values = model.count("attention.value_length_swa", values)
    if _owns_kv(model, layer):
        yield KvGroup(1, model.kv_heads[layer], keys, 0 if is_latent else values, window)
    if name in _INDEXER_VECTORS and not window and _has_indexer(model, layer):
        size = model.count("attention.indexer.key_length")
        if name != "qwen4exp" or any(model.counts("attention.compress_ratios")):
            size *= _INDEXER_VECTORS[name]
        # Beside plain attention, llama.cpp sets values aside that the indexer never uses.
        yield KvGroup(1, 1, size, 0 if is_latent or name in RECURRENT else values)
    if name == "graniteswitch" and layer == 0:  # Its router attends, with one head.
        yield KvGroup(1, 1, keys, values)


def _window(model: _Model, layer: int) -> int | None:
    """None in a hybrid, whose windowed layers we let llama.cpp cache in full."""
    name = model.name
    if name not in _WINDOW_PERIODS or (name == "exaone4" and model.layers != 64):
        return None
    size = model.count("attention.sliding_window", _DEFAULT_WINDOWS.get(name, 0))
    key = "attention.sliding_window_pattern"
    if isinstance(model.get(key), list):
        slides = bool(model.each(key)[layer])
    else:
        period = model.count(key, abs(_WINDOW_PERIODS[name]))
        slides = not period or (layer + (_WINDOW_PERIODS[name] > 0)) % period != 0
    return _FIXED_WINDOWS.get(name, size) if size and slides else None


def _has_window_sizes(model: _Model, layer: int) -> bool:
    if model.name in ("inkling2", "inkling2_loop", "lfm3"):
        return any(model.each("attention.sliding_window_pattern")[layer : layer + 1])
    return _window(model, layer) is not None


def _owns_kv(model: _Model, layer: int) -> bool:
    if _is_only_mlp(model, layer):
        return False
    if model.name == "gemma3n":
        return layer < 20
    if model.name == "gemma4":
        return layer < model.blocks - model.count("attention.shared_kv_layers")
    sources = model.each("attention.kv_source_map") if model.name == "mistral-large4" else []
    return not sources or sources[layer] == layer


def _has_indexer(model: _Model, layer: int) -> bool:
    if model.name == "hy_v4" and not model.count("attention.indexer.top_k"):
        return False
    if model.name in ("deepseek32", "qwen4exp"):
        return True
    if listed := model.each("attention.indexer.types"):
        return bool(listed[layer])
    if model.name == "minimax-m3":
        return layer >= model.count("leading_dense_block_count")
    if model.name == "glm-dsa" and model.count("context_length") >= 1 << 20:  # GLM-5.2.
        return layer < 2 or layer % 4 == 2
    return True


def _is_recurrent(model: _Model, layer: int) -> bool:
    name = model.name
    if name in _NO_ATTENTION or name in _BOTH_IN_EACH_LAYER:
        return True
    if name in _ATTENTION_INTERVALS:
        if listed := model.each("attention.recurrent_layers"):
            return bool(listed[layer])
        interval = model.count("full_attention_interval", _ATTENTION_INTERVALS[name])
        return (layer + 1) % max(interval, 1) != 0
    return not model.kv_heads[layer] and not _is_only_mlp(model, layer)


def _is_only_mlp(model: _Model, layer: int) -> bool:
    sizes = model.each("feed_forward_length") if model.name.startswith("nemotron_h") else []
    return bool(sizes and sizes[layer])


def _state_values(model: _Model) -> int:
    values = _layer_state_values(model) * sum(_is_recurrent(model, n) for n in model.passes())
    if model.name == "qwen4exp" and model.counts("ple.layers"):  # A convolution over n-grams.
        history = max(0, model.count("ple.conv_kernel") - 1) * model.count("ple.ngram_size")
        values += history * model.count("hyper_connection.count") * model.hidden
    return values


def _layer_state_values(model: _Model) -> int:
    """The inputs that a convolution still needs, and the recurrent state."""
    name, heads, kv_heads = model.name, model.heads[0], model.kv_heads[0]
    history = max(0, model.count("ssm.conv_kernel") - 1)
    short_history = max(0, model.count("shortconv.l_cache") - 1)
    if "rwkv" in name:
        return model.hidden * (model.count("token_shift_count", 2) + model.count("wkv.head_size"))
    if name.startswith("lfm"):
        return short_history * model.hidden
    if name.startswith("inkling2"):
        keys = (
            group.kv_heads * group.key_size for n in model.passes() for group in _caches(model, n)
        )
        return short_history * 2 * (max(keys) + model.hidden)
    if name == "zaya1":
        return 2 * history * (heads + kv_heads) * model.key_size + kv_heads * model.value_size // 2
    if name == "minimax-01":
        return heads * model.key_size**2
    if name in _DELTA_ATTENTION:
        size = model.count("kda.head_dim")
        return heads * size * (3 * (history or 3) + size)
    inner, size = model.count("ssm.inner_size"), model.count("ssm.state_size")
    groups = 0 if name in ("jamba", "mamba") else model.count("ssm.group_count")
    return history * (inner + 2 * groups * size) + inner * size


def _compressed(model: _Model) -> tuple[list[KvGroup], int]:
    """DeepSeek V4 caches one key for several tokens. Its last window counts as state."""
    size, index_size = model.key_size, model.count("attention.indexer.key_length")
    ratios = model.each("attention.compress_ratios")[: model.layers]
    if model.name == "deepseek41":
        sources = model.counts("attention.kv_source_layers")
        ratios = [ratio for layer, ratio in enumerate(ratios) if layer in sources]
    groups, pending = [], 0
    for ratio in filter(None, ratios):
        overlaps = model.name == "deepseek4" and ratio == 4
        cached = size + index_size * (overlaps or model.name == "deepseek41")
        groups.append(KvGroup(1, 1, math.ceil(cached / ratio), 0))
        # The keys and scores of the tokens that are yet to be compressed.
        pending += 2 * ratio * (4 * cached if overlaps else size)
    window = whole_granules(model.count("attention.sliding_window") + _USUAL_STEP_TOKENS)
    return groups, 4 * pending + 2 * window * model.blocks * size
