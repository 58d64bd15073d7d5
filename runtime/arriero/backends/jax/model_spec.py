"""A model's compile-time constants, and the array shapes and shardings that follow from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from arriero.backends.paged.layout import Shapes
from arriero.model.architectures.llama_config import ModelConfig
from arriero.planning.hardware import DeviceKind
from arriero.planning.heads import HeadLayout

AXIS = "model"
Tree = dict[str, Any]

# Each projection's matrix is [outputs, inputs]. The fused ones are column-parallel, and o_proj and
# down_proj are row-parallel, so a layer needs two all-reduces. A fused matrix is ordered so that
# each device's shard holds its slice of every member.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclass(frozen=True)
class ModelSpec:
    config: ModelConfig
    shapes: Shapes
    kind: DeviceKind
    mesh: Mesh | AbstractMesh
    """An abstract mesh lets programs be lowered for devices that this machine lacks."""
    dtype: str
    frequencies: tuple[float, ...]
    int8: bool = False
    spans_hosts: bool = False
    stacked: bool = False
    """Whether the layers' weights are stacked and run by `lax.scan`, which compiles much faster. A
    CPU would copy each layer's matrices out of the stack, so there the layers are unrolled."""

    @property
    def devices(self) -> int:
        return int(self.mesh.size)

    @property
    def ragged_kernel(self) -> bool:
        """Whether attention uses the TPU's Pallas kernel, and not plain XLA."""
        return self.kind == "tpu"

    @cached_property
    def heads(self) -> HeadLayout:
        config = self.config
        sizes = config.heads, config.kv_heads, config.head_dim
        return HeadLayout(*sizes, self.devices, self.ragged_kernel)

    def array(self, shape: tuple[int, ...], dtype: Any, *split: str | None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, P(*split)))

    def padded(self, size: int) -> int:
        return size + -size % self.devices

    def layer(self) -> Tree:
        """The shapes of one layer's weights, keyed by the last part of transformers' names."""
        config, heads = self.config, self.heads
        hidden, inner = config.hidden_size, self.padded(config.intermediate_size)
        keys = len(heads.kv_sources()) * config.head_dim
        queries = keys * heads.group_size
        matrices = {"qkv_proj": (queries + 2 * keys, hidden), "o_proj": (hidden, queries)}
        matrices |= {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if config.family == "qwen3":
            norms |= {"q_norm": config.head_dim, "k_norm": config.head_dim}

        layer = {name: {"weight": self.array((size,), self.dtype)} for name, size in norms.items()}
        for name, shape in matrices.items():
            rows, columns = (AXIS, None) if name in FUSED else (None, AXIS)
            layer[name] = {
                "weight": self.array(shape, jnp.int8 if self.int8 else self.dtype, rows, columns)
            }
            if self.int8:
                layer[name]["scale"] = self.array(shape[:1], jnp.float32, rows)
            if config.biased.intersection(FUSED.get(name, [name])):
                layer[name]["bias"] = self.array(shape[:1], self.dtype, rows)
        return layer

    def lora(self, ranks: int) -> Tree:
        """The shapes of one layer's LoRA pools: A as [ranks, inputs], and B as [ranks, outputs].

        Each is split where its projection is, so that LoRA needs no collective of its own.
        """
        config, heads = self.config, self.heads
        keys = len(heads.kv_sources()) * config.head_dim
        queries, inner = keys * heads.group_size, self.padded(config.intermediate_size)
        whole = self.array((ranks, config.hidden_size), self.dtype)

        def split(size: int) -> jax.ShapeDtypeStruct:
            return self.array((ranks, size), self.dtype, None, AXIS)

        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        outputs |= {"gate_proj": inner, "up_proj": inner}
        inputs = {"o_proj": queries, "down_proj": inner}
        pools = {name: {"a": whole, "b": split(size)} for name, size in outputs.items()}
        return pools | {name: {"a": split(size), "b": whole} for name, size in inputs.items()}

    def of_all_layers(self, one: jax.ShapeDtypeStruct) -> Any:
        # Vectors are always stacked, as each array adds to the cost of a launch.
        if one.ndim > 1 and not self.stacked:
            return (one,) * self.config.layers
        return self.array((self.config.layers, *one.shape), one.dtype, None, *one.sharding.spec)

    def weights(self) -> Tree:
        config, of_all_layers = self.config, self.of_all_layers
        vocabulary = self.array(
            (self.padded(config.vocab_size), config.hidden_size), self.dtype, AXIS
        )
        weights = {"embedding": vocabulary, "layers": jax.tree.map(of_all_layers, self.layer())}
        weights["norm"] = self.array((config.hidden_size,), self.dtype)
        if ranks := self.shapes.capacity.lora_ranks:
            weights["lora"] = jax.tree.map(of_all_layers, self.lora(ranks))
        return weights if config.tied else weights | {"head": vocabulary}

    def cache(self) -> Tree:
        """The cache's shapes. All layers share one array, as slicing one out would copy it."""
        heads, page = self.heads, self.shapes.capacity.page_tokens
        # Keys and values are interleaved on the third axis, as the TPU's kernel requires.
        kv = (
            self.config.layers * self.shapes.pages,
            page,
            2 * len(heads.kv_sources()),
            heads.cached_head_dim,
        )
        return {
            "kv": self.array(kv, self.dtype, None, None, AXIS),
            "tokens": self.array((self.shapes.pages, page), jnp.int32),  # For penalties.
        }


def specs(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding.spec, tree)
