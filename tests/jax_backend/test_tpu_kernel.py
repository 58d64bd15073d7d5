"""What we hand to the TPU's attention kernel, checked on a CPU with JAX's reference for it."""

import numpy as np
import pytest

from arriero.backends.contract import Capacity
from arriero.backends.paged.layout import Shapes, Span, lay_out, step_packing
from arriero.backends.paged.pages import Pages
from tests.support.jax_backend import devices


@pytest.mark.parametrize("lengths", [[(17, 1), (0, 40), (8, 3), (30, 1)], [(5, 1), (16, 2)]])
def test_the_kernels_inputs_give_jaxs_reference_what_plain_attention_gives(lengths):
    devices()
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel

    from arriero.backends.jax import attention

    shapes, pages = Shapes(Capacity(4, 64, 256, 64, 4, 8), least_bucket=16), Pages(4, 32, 8)
    spans = [Span(3 - n, start, [1] * count, []) for n, (start, count) in enumerate(lengths)]
    for length in range(1, 65):  # A token at a time, so that the sequences' pages interleave.
        for span in spans:
            pages.extend(span.slot, min(length, span.start + len(span.tokens)))
    bucket, buffer = lay_out(spans, pages, shapes)
    step = step_packing(shapes, bucket).parts(kernel.jnp.asarray(buffer))
    chance = np.random.default_rng(0)
    queries = kernel.jnp.asarray(chance.normal(size=(bucket, 4, 128)), "float32")
    two_layers = kernel.jnp.asarray(chance.normal(size=(2 * 33, 8, 4, 128)), "float32")

    inputs = attention.kernel_inputs(queries, two_layers, step, 33)
    kernel.dynamic_validate_inputs(*inputs)
    expected = kernel.ref_ragged_paged_attention(*inputs, sm_scale=0.1)
    assert len(expected) == sum(count for _, count in lengths)
    ours = attention.plain(queries, two_layers, step, 33, 0.1)[: len(expected)]
    np.testing.assert_allclose(ours, expected, atol=1e-4)
