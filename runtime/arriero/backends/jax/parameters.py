"""Loads weights a tensor at a time, each straight to its shards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from arriero.backends.jax.model_spec import FUSED, ModelSpec, Tree
from arriero.backends.jax.runner import zeros
from arriero.model.architectures.llama_config import EMBEDDING, HEAD
from arriero.model.weights import Weights


def load_parameters(spec: ModelSpec, source: Weights, report: Callable[[int], None]) -> Tree:
    """Returns the weights on the devices. `report` gets the number of parameters read so far."""
    wanted, shapes, done = spec.weights(), spec.config.tensor_shapes(), 0

    def read(name: str, dtype: Any) -> NDArray[Any]:
        nonlocal done
        whole, row = np.empty(shapes[name], dtype), 0
        for block in source.blocks(name):
            whole[row : row + len(block)] = block.reshape(-1, *whole.shape[1:])
            row += len(block)
        report(done := done + whole.size)
        return whole

    def load_module(prefix: str, slots: Tree) -> dict[str, NDArray[Any]]:
        name, quantized = f"{prefix}.weight", "scale" in slots
        stored = read(name, np.float32 if quantized else slots["weight"].dtype)
        weight = arrange_heads(spec, name, stored)
        parts = _to_int8(weight) if quantized else {"weight": weight}
        if (name := f"{prefix}.bias") in shapes:
            parts["bias"] = arrange_heads(spec, name, read(name, slots["bias"].dtype))
        elif "bias" in slots:  # Another member of the fused matrix has a bias.
            parts["bias"] = np.zeros(len(weight), slots["bias"].dtype)
        return parts

    def load_layer(number: int) -> Tree:
        """Puts a layer's matrices on the devices, and leaves its vectors on the host."""
        modules = (n.rpartition(".")[0] for n in shapes if n.startswith(f"model.layers.{number}."))
        prefixes = {module.rpartition(".")[2]: module for module in modules}
        layer: Tree = {}
        for name, slots in spec.layer().items():
            members = [load_module(prefixes[member], slots) for member in FUSED.get(name, [name])]
            layer[name] = {}
            for part, slot in slots.items():
                whole = _pad(_fuse(spec, [member[part] for member in members]), slot.shape)
                layer[name][part] = put(whole, slot) if whole.ndim > 1 else whole
        return layer

    names = {"embedding": EMBEDDING, "norm": "model.norm.weight", "head": HEAD}
    loaded: Tree = {
        key: put(read(name, wanted[key].dtype), wanted[key])
        for key, name in names.items()
        if key in wanted
    }
    if not spec.stacked:
        layers = map(load_layer, range(spec.config.layers))
        joined = jax.tree.map(lambda *each: each if each[0].ndim > 1 else np.stack(each), *layers)
        return loaded | {"layers": jax.tree.map(put, joined, wanted["layers"])}
    shardings = jax.tree.map(lambda array: array.sharding, wanted["layers"])
    stack = zeros(wanted["layers"])
    insert = jax.jit(_insert, donate_argnums=0, out_shardings=shardings)
    for number in range(spec.config.layers):
        layer = jax.tree.map(put, load_layer(number), spec.layer())
        # Waiting keeps at most one layer in flight.
        stack = jax.block_until_ready(insert(stack, layer, number))
    return loaded | {"layers": stack}


def _insert(stack: Tree, layer: Tree, number: Array) -> Tree:
    update = partial(jax.lax.dynamic_update_index_in_dim, index=number, axis=0)
    result: Tree = jax.tree.map(update, stack, layer)
    return result


def _fuse(spec: ModelSpec, members: list[NDArray[Any]]) -> NDArray[Any]:
    if len(members) == 1:
        return members[0]
    rest = members[0].shape[1:]
    padded = (_pad(member, (spec.padded(len(member)), *rest)) for member in members)
    by_device = [member.reshape(spec.devices, -1, *rest) for member in padded]
    return np.concatenate(by_device, axis=1).reshape(-1, *rest)


def arrange_heads(spec: ModelSpec, name: str, tensor: NDArray[Any]) -> NDArray[Any]:
    module, heads, size = name.split(".")[-2], spec.heads, spec.config.head_dim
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
    """Quantizes symmetrically, with a scale for each output channel."""
    scale = np.maximum(np.abs(matrix).max(axis=1), np.float32(1e-30)) / 127
    return {"weight": np.rint(matrix / scale[:, None]).astype(np.int8), "scale": scale}


def _pad(tensor: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Pads with zeros to `shape`, which divides evenly over the devices."""
    if tensor.shape == shape:
        return tensor
    return np.pad(tensor, [(0, a - b) for a, b in zip(shape, tensor.shape, strict=True)])


def put(tensor: NDArray[Any] | Array, wanted: jax.ShapeDtypeStruct) -> Array:
    if isinstance(tensor, Array):
        return tensor
    whole = _pad(tensor, wanted.shape)

    def shard(index: Any) -> NDArray[Any]:
        # On a CPU, JAX would alias the view, which keeps the other hosts' shards in memory too.
        part: NDArray[Any] = whole[index]
        return part if wanted.sharding.is_fully_addressable else part.copy()

    placed: Array = jax.make_array_from_callback(wanted.shape, wanted.sharding, shard)
    return placed.block_until_ready()
