"""The two programs of a step, lowered from shapes alone.

They are apart so that buckets of tokens and buckets of outputs add up, and do not multiply.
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
from arriero.backends.jax.plan import AXIS, Plan, Tree, specs
from arriero.backends.paged.draws import draw_packing, mask_bytes
from arriero.backends.paged.layout import step_packing


def drawn_tokens(plan: Plan) -> jax.ShapeDtypeStruct:
    return plan.array((plan.shapes.output_buckets[-1],), jnp.int32)


def extras(plan: Plan, rows: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """The biases and the masks of `Draws`."""
    masks = rows, 2, mask_bytes(plan.config.vocab_size)
    return plan.array((rows, 2, MAX_LOGIT_BIASES), jnp.int32), plan.array(masks, jnp.uint8)


def _hidden(plan: Plan) -> jax.ShapeDtypeStruct:
    return plan.array((plan.shapes.output_buckets[-1], plan.config.hidden_size), plan.dtype)


def lower_forward(plan: Plan, tokens: int) -> Lowered:
    """(weights, cache, step, drawn tokens) -> (hidden states, cache). The cache is donated."""
    packing = step_packing(plan.shapes, tokens)

    def forward(weights: Tree, cache: Tree, step: Array, drawn: Array) -> tuple[Array, Tree]:
        hidden, cache = model.forward(plan, weights, cache, packing.parts(step), drawn)
        return jnp.pad(hidden, ((0, len(drawn) - len(hidden)), (0, 0))), cache

    inputs = (
        plan.weights(),
        plan.cache(),
        plan.array((packing.size,), jnp.int32),
        drawn_tokens(plan),
    )
    return _lower(plan, forward, inputs, specs((_hidden(plan), plan.cache())), donated=(1,))


def lower_sample(plan: Plan, rows: int) -> Lowered:
    """(head, hidden states, history, options, biases, masks) -> (drawn tokens, brief, full)."""
    packing = draw_packing(plan.shapes, rows)

    def sample(
        head: Array, hidden: Array, history: Array, options: Array, biases: Array, masks: Array
    ) -> tuple[Array, Array, Array]:
        logits = model.logits(plan, head, hidden[:rows])
        full = sampling.sample(logits, packing.parts(options), biases, masks, history)
        if plan.spans_hosts:  # Unlike processors may round a draw to different tokens.
            full = lax.psum(jnp.where(lax.axis_index(AXIS) == 0, full, 0), AXIS)
        return jnp.pad(full[:, 0].clip(0), (0, len(hidden) - rows)), full[:, :2], full

    options = plan.array((packing.size,), jnp.int32)
    inputs = plan.weights()["embedding"], _hidden(plan), plan.cache()["tokens"], options
    return _lower(plan, sample, (*inputs, *extras(plan, rows)), specs((options,) * 3))


def _lower(
    plan: Plan,
    function: Callable[..., Any],
    inputs: tuple[Any, ...],
    outputs: Any,
    donated: tuple[int, ...] = (),
) -> Lowered:
    on_each_device = jax.shard_map(
        function, mesh=plan.mesh, in_specs=specs(inputs), out_specs=outputs, check_vma=False
    )
    platforms = (plan.kind,) if isinstance(plan.mesh, AbstractMesh) else None
    # Pallas asks the mesh what kind of device it compiles for.
    with jax.sharding.use_abstract_mesh(plan.mesh.abstract_mesh):
        traced = jax.jit(on_each_device, donate_argnums=donated).trace(*inputs)
        lowered: Lowered = traced.lower(lowering_platforms=platforms)
    return lowered
