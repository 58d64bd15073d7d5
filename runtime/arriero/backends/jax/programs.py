"""The two programs of a step, forward and sample, lowered from shapes alone.

They are separate so that compilations number token buckets plus output buckets, not their product.
A third writes an adapter's weights between steps.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh
from jax.stages import Lowered

from arriero.backends.contract import MAX_LOGIT_BIASES
from arriero.backends.jax import model, sampling
from arriero.backends.jax.model_spec import AXIS, ModelSpec, Tree, specs
from arriero.backends.paged.layout import step_packing
from arriero.backends.paged.sampling_metadata import mask_bytes, sampling_packing


def drawn_tokens(spec: ModelSpec) -> jax.ShapeDtypeStruct:
    return spec.array((spec.shapes.output_buckets[-1],), jnp.int32)


def extras(spec: ModelSpec, rows: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """The shapes of `SamplingMetadata.biases` and `.masks`."""
    masks = rows, 2, mask_bytes(spec.config.vocab_size)
    return spec.array((rows, 2, MAX_LOGIT_BIASES), jnp.int32), spec.array(masks, jnp.uint8)


def _hidden(spec: ModelSpec) -> jax.ShapeDtypeStruct:
    return spec.array((spec.shapes.output_buckets[-1], spec.config.hidden_size), spec.dtype)


def lower_forward(spec: ModelSpec, tokens: int) -> Lowered:
    """(weights, cache, step, drawn tokens) -> (hidden states, cache). The cache is donated."""
    packing = step_packing(spec.shapes, tokens)

    def forward(weights: Tree, cache: Tree, step: Array, drawn: Array) -> tuple[Array, Tree]:
        hidden, cache = model.forward(spec, weights, cache, packing.parts(step), drawn)
        return jnp.pad(hidden, ((0, len(drawn) - len(hidden)), (0, 0))), cache

    inputs = (
        spec.weights(),
        spec.cache(),
        spec.array((packing.size,), jnp.int32),
        drawn_tokens(spec),
    )
    return _lower(spec, forward, inputs, specs((_hidden(spec), spec.cache())), donated=(1,))


def lower_sample(spec: ModelSpec, rows: int) -> Lowered:
    """(head, hidden states, history, options, biases, masks) -> (drawn tokens, brief, full)."""
    packing = sampling_packing(spec.shapes, rows)

    def sample(
        head: Array, hidden: Array, history: Array, options: Array, biases: Array, masks: Array
    ) -> tuple[Array, Array, Array]:
        logits = model.logits(spec, head, hidden[:rows])
        full = sampling.sample(logits, packing.parts(options), biases, masks, history)
        if spec.spans_hosts:  # Different processors may sample different tokens; device 0 decides.
            full = lax.psum(jnp.where(lax.axis_index(AXIS) == 0, full, 0), AXIS)
        return jnp.pad(full[:, 0].clip(0), (0, len(hidden) - rows)), full[:, :2], full

    options = spec.array((packing.size,), jnp.int32)
    inputs = spec.weights()["embedding"], _hidden(spec), spec.cache()["tokens"], options
    return _lower(spec, sample, (*inputs, *extras(spec, rows)), specs((options,) * 3))


def lower_lora_write(spec: ModelSpec, block: jax.ShapeDtypeStruct) -> Lowered:
    """(pool, block, rows, layer) -> pool, which is donated. `block` is from `ModelSpec.lora`."""

    def write(pool: Array, values: Array, rows: Array, layer: Array) -> Array:
        return pool.at[(layer, rows) if spec.stacked else rows].set(values)

    shape = spec.shapes.capacity.lora_ranks, block.shape[1]
    pool = spec.array(shape, block.dtype, *block.sharding.spec)
    pool = spec.of_all_layers(pool) if spec.stacked else pool
    inputs = pool, block, spec.array(block.shape[:1], jnp.int32), spec.array((), jnp.int32)
    return _lower(spec, write, inputs, specs(pool), donated=(0,))


def _lower(
    spec: ModelSpec,
    function: Callable[..., Any],
    inputs: tuple[Any, ...],
    outputs: Any,
    donated: tuple[int, ...] = (),
) -> Lowered:
    on_each_device = jax.shard_map(
        function, mesh=spec.mesh, in_specs=specs(inputs), out_specs=outputs, check_vma=False
    )
    platforms = (spec.kind,) if isinstance(spec.mesh, AbstractMesh) else None
    # Pallas asks the mesh what kind of device it compiles for.
    with jax.sharding.use_abstract_mesh(spec.mesh.abstract_mesh):
        traced = jax.jit(on_each_device, donate_argnums=donated).trace(*inputs)
        lowered: Lowered = traced.lower(lowering_platforms=platforms)
    return lowered
