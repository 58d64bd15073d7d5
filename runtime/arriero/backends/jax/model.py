"""Llama, Mistral, Qwen2 and Qwen3 as pure functions. Each sees one device's shards."""

from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import Array, lax

from arriero.backends.jax import attention
from arriero.backends.jax.attention import Step, einsum
from arriero.backends.jax.model_spec import AXIS, FUSED, ModelSpec, Tree


def forward(
    spec: ModelSpec, weights: Tree, cache: Tree, step: Step, drawn: Array
) -> tuple[Array, Tree]:
    """Returns the final hidden states at the step's output positions, and the updated cache."""
    tokens, page = step["tokens"], spec.shapes.capacity.page_tokens
    tokens = jnp.where(tokens < 0, drawn.at[-1 - tokens].get(mode="clip"), tokens)
    history = cache["tokens"].at[step["pages"], step["positions"] % page].set(tokens)
    angles = step["positions"][:, None, None] * jnp.array(spec.frequencies, jnp.float32)
    scale = spec.config.rope.attention_scale
    rotation = scale * jnp.cos(angles), scale * jnp.sin(angles)

    layers = weights["layers"] | {"lora": weights.get("lora")}
    layer = jax.jit(partial(_layer, spec))  # Traced once, however many times it is unrolled.
    state = _embed(spec, weights["embedding"], tokens), cache["kv"]
    if spec.stacked:
        state, _ = lax.scan(
            lambda state, each: (layer(*state, *each, step, rotation), None),
            state,
            (layers, jnp.arange(spec.config.layers)),
        )
    else:
        for number in range(spec.config.layers):
            own = jax.tree.map(itemgetter(number), layers, is_leaf=_is_tuple)
            state = layer(*state, own, jnp.int32(number), step, rotation)
    hidden, kv = state
    return _norm(spec, hidden[step["outputs"]], weights["norm"]), {"kv": kv, "tokens": history}


def _is_tuple(node: object) -> bool:
    return isinstance(node, tuple)


def logits(spec: ModelSpec, head: Array, hidden: Array) -> Array:
    """Returns [rows, vocabulary] logits in float32, replicated on every device."""
    own = _matmul(spec, hidden, head)
    whole: Array = lax.all_gather(own, AXIS, axis=1, tiled=True) if spec.devices > 1 else own
    return whole[:, : spec.config.vocab_size]


def _embed(spec: ModelSpec, table: Array, tokens: Array) -> Array:
    rows = tokens - lax.axis_index(AXIS) * len(table)
    mine = (rows >= 0) & (rows < len(table))
    return _sum(spec, jnp.where(mine[:, None], table.at[rows].get(mode="clip"), 0))


def _layer(
    spec: ModelSpec,
    x: Array,
    kv: Array,
    own: Tree,
    number: Array,
    step: Step,
    rotation: tuple[Array, Array],
) -> tuple[Array, Array]:
    count, size = len(x), spec.config.head_dim
    project = partial(_project, spec, own, step)
    with jax.named_scope("attention"):
        normed = _norm(spec, x, own["input_layernorm"]["weight"])
        heads = project("qkv_proj", normed).reshape(count, -1, size)
        groups = spec.heads.groups_per_device
        q, k, v = heads[:, : -2 * groups], heads[:, -2 * groups : -groups], heads[:, -groups:]
        if "q_norm" in own:
            q, k = _norm(spec, q, own["q_norm"]["weight"]), _norm(spec, k, own["k_norm"]["weight"])
        q, k = _rotate(q, *rotation), _rotate(k, *rotation)

        padding = (0, 0), (0, 0), (0, spec.heads.cached_head_dim - size)
        new = jnp.pad(jnp.stack([k, v], axis=2).reshape(count, -1, size), padding)
        first_page = number * spec.shapes.pages
        kv = kv.at[first_page + step["pages"], step["positions"] % kv.shape[1]].set(new)
        attend = attention.ragged_kernel if spec.ragged_kernel else attention.plain
        attended = attend(jnp.pad(q, padding), kv, step, first_page, size**-0.5)[..., :size]
        x += project("o_proj", attended.reshape(count, -1))
    with jax.named_scope("mlp"):
        normed = _norm(spec, x, own["post_attention_layernorm"]["weight"])
        gate, up = jnp.split(project("gate_up_proj", normed), 2, axis=1)
        return x + project("down_proj", jax.nn.silu(gate) * up), kv


def _project(spec: ModelSpec, layer: Tree, step: Step, name: str, x: Array) -> Array:
    own = layer[name]
    y = _matmul(spec, x, own["weight"].astype(x.dtype))
    y = y * own["scale"] if "scale" in own else y
    if pools := layer["lora"]:
        y += jnp.hstack([_lora(spec, step, pools[each], x) for each in FUSED.get(name, [name])])
    y = y.astype(x.dtype) if name in FUSED else _sum(spec, y.astype(x.dtype))
    return y + own["bias"] if "bias" in own else y


def _lora(spec: ModelSpec, step: Step, pools: Tree, x: Array) -> Array:
    """What each token's adapter adds to a projection of `x`, in float32."""
    is_own = step["adapters"][:, None] == step["owners"]
    low = jnp.where(is_own, _matmul(spec, x, pools["a"]), 0).astype(x.dtype)
    return einsum("tr,ro->to", low, pools["b"])


def _matmul(spec: ModelSpec, x: Array, weight: Array) -> Array:
    if spec.kind != "cpu":
        return einsum("ti,oi->to", x, weight)
    # XLA's CPU kernel is nearly twice as fast with the weights on the left. The barrier keeps the
    # compiler from swapping them back.
    by_output = lax.dot_general(weight, x, (([1], [1]), ([], [])), None, jnp.float32)
    result: Array = lax.optimization_barrier(by_output).T
    return result


def _sum(spec: ModelSpec, x: Array) -> Array:
    total: Array = lax.psum(x, AXIS) if spec.devices > 1 else x
    return total


def _norm(spec: ModelSpec, x: Array, weight: Array) -> Array:
    wide = x.astype(jnp.float32)
    scale = lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + spec.config.norm_eps)
    return weight * (wide * scale).astype(x.dtype)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)
