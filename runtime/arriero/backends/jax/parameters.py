"""Loads weights a tensor at a time, each straight to its shards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from arriero.backends.jax.plan import Plan, Tree
from arriero.backends.jax.runner import zeros
from arriero.model.config import EMBEDDING, HEAD
from arriero.model.weights import Weights


def load_parameters(plan: Plan, source: Weights, report: Callable[[int], None]) -> Tree:
    """`report` gets the count of weights so far."""
    wanted, shapes, done = plan.weights(), plan.config.tensor_shapes(), 0

    def read(name: str, dtype: Any) -> NDArray[Any]:
        nonlocal done
        whole, row = np.empty(shapes[name], dtype), 0
        for block in source.blocks(name):
            whole[row : row + len(block)] = block.reshape(-1, *whole.shape[1:])
            row += len(block)
        report(done := done + whole.size)
        return whole

    def load_layer(number: int) -> Tree:
        layer: Tree = {}
        for name in shapes:
            if name.startswith(f"model.layers.{number}."):
                *_, module, part = name.split(".")
                slots = plan.layer()[module]
                quantized = part == "weight" and "scale" in slots
                tensor = _arrange_heads(
                    plan, name, read(name, np.float32 if quantized else slots[part].dtype)
                )
                parts = _to_int8(tensor) if quantized else {part: tensor}
                layer.setdefault(module, {}).update(
                    {k: _put(v, slots[k]) for k, v in parts.items()}
                )
        return layer

    names = {"embedding": EMBEDDING, "norm": "model.norm.weight", "head": HEAD}
    loaded: Tree = {
        key: _put(read(name, wanted[key].dtype), wanted[key])
        for key, name in names.items()
        if key in wanted
    }
    if not plan.stacked:
        return loaded | {"layers": [load_layer(number) for number in range(plan.config.layers)]}
    stack = zeros(wanted["layers"])
    shardings = jax.tree.map(lambda array: array.sharding, wanted["layers"])
    insert = jax.jit(_insert, donate_argnums=0, out_shardings=shardings)
    for number in range(plan.config.layers):
        # Waiting keeps at most one layer in flight.
        stack = jax.block_until_ready(insert(stack, load_layer(number), number))
    return loaded | {"layers": stack}


def _insert(stack: Tree, layer: Tree, number: Array) -> Tree:
    update = partial(jax.lax.dynamic_update_index_in_dim, index=number, axis=0)
    result: Tree = jax.tree.map(update, stack, layer)
    return result


def _arrange_heads(plan: Plan, name: str, tensor: NDArray[Any]) -> NDArray[Any]:
    module, heads, size = name.split(".")[-2], plan.heads, plan.config.head_dim
    if module not in ("q_proj", "k_proj", "v_proj", "o_proj") or name.endswith("o_proj.bias"):
        return tensor
    sources = heads.kv_sources() if module in ("k_proj", "v_proj") else heads.query_sources()
    axis = int(module == "o_proj")
    if sources == list(range(tensor.shape[axis] // size)):
        return tensor
    by_head = np.moveaxis(tensor, axis, 0).reshape(-1, size, *np.delete(tensor.shape, axis))
    with_zeros = np.concatenate([by_head, np.zeros_like(by_head[:1])])  # At index -1.
    return np.moveaxis(with_zeros[sources].reshape(-1, *by_head.shape[2:]), 0, axis)


def _to_int8(matrix: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
    """With a scale for each output."""
    scale = np.maximum(np.abs(matrix).max(axis=1), np.float32(1e-30)) / 127
    return {"weight": np.rint(matrix / scale[:, None]).astype(np.int8), "scale": scale}


def _put(tensor: NDArray[Any], wanted: jax.ShapeDtypeStruct) -> Array:
    if tensor.shape != wanted.shape:  # Zeros, up to a multiple of the devices.
        tensor = np.pad(
            tensor, [(0, a - b) for a, b in zip(wanted.shape, tensor.shape, strict=True)]
        )
    placed: Array = jax.device_put(tensor, wanted.sharding)
    return placed.block_until_ready()
