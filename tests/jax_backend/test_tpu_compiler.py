"""The real step at Llama 3.1's true sizes, through the real TPU compiler. Nothing is run."""

import json
import subprocess
import sys

import numpy as np
import pytest

from arriero.backends.contract import Capacity
from arriero.backends.paged.layout import Shapes, Span, lay_out, step_packing
from arriero.backends.paged.pages import Pages
from arriero.model import memory
from tests.operator.world import World
from tests.support.jax_backend import devices
from tests.support.llamas import LLAMA31_8B, LLAMA31_70B, LLAMA31_405B, facts_of
from tests.support.nodes import tpu, tpu_slice
from tests.support.process import arriero

# With these, libtpu asks no metadata server about the machine.
NO_CLOUD = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
# Heads of size 64, and three KV heads: the kernel can take neither as they are.
ODD = LLAMA31_8B | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}


def compiled(config, generation, chips, weight_type="BF16", bucket=-1, program="forward"):
    """Returns the compiler's report, and what the operator makes of the same model."""
    spec = {"model": {"source": "hf://a/b", "quantization": weight_type}}
    topology = {8: "2x4", 16: "4x4", 32: "4x8"}.get(chips, "2x2")
    nodes = tpu_slice(generation, topology, "slice") if chips > 8 else [tpu(generation, chips)]
    placement = World(*nodes).place(facts=facts_of(config), **spec).placement
    case = {"config": config, "chips": chips, "weight_type": weight_type}
    case |= {"topology": f"{generation}:{topology}", "bucket": bucket}
    case |= {"device_bytes": placement.pool.device_memory_bytes, "program": program}
    offline = ["unshare", "--net"]
    offline *= subprocess.run([*offline, "true"], capture_output=True).returncode == 0
    first, *more = [*offline, sys.executable, "-m", "tests.jax_backend.compile_for_tpu"]
    done = arriero(*more, json.dumps(case), program=first, env=NO_CLOUD)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1]), placement


@pytest.fixture(scope="module")
def sampling_bytes():
    """Every device holds all the logits, so it is the same for every Llama 3."""
    return compiled(LLAMA31_8B, "v5e", 4, program="sample")[0]["temporary"]


@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("config", "generation", "chips", "weight_type"),
    [
        (LLAMA31_8B, "v5e", 4, "BF16"),
        (LLAMA31_8B, "v6e", 1, "BF16"),
        (LLAMA31_70B, "v6e", 8, "BF16"),
        (LLAMA31_8B, "v5e", 1, "INT8"),
        (LLAMA31_70B, "v5e", 16, "BF16"),
        (LLAMA31_405B, "v6e", 32, "INT8"),
    ],
    ids=[
        "8B on v5e-4",
        "8B on v6e-1",
        "70B on v6e-8",
        "8B in int8 on v5e-1",
        "70B on v5e-16",
        "405B in int8 on v6e-32",
    ],
)
def test_the_step_has_the_kernel_keeps_its_cache_in_place_and_fits(
    config, generation, chips, weight_type, sampling_bytes
):
    report, placement = compiled(config, generation, chips, weight_type)
    facts = memory.stored_as(facts_of(config), weight_type)
    needs = memory.needs_on(facts, "jax", "tpu", chips, memory.DEFAULT_SLOTS)
    cache = needs.per_token * report["kv_tokens"]
    assert report["has_kernel"]
    assert report["aliased"] >= cache
    assert report["temporary"] < cache / 4  # So no copy of it is made on the way.

    peak = report["arguments"] + max(report["temporary"], sampling_bytes)
    assert peak < placement.pool.device_memory_bytes
    assert peak == pytest.approx(needs.total(placement.kv_cache_tokens), rel=0.15)
    # The cache fills what is left, so compare the rest too, which is the estimate proper.
    assert peak - cache == pytest.approx(needs.total(0), rel=0.15)


@pytest.mark.libtpu
def test_sampling_compiles_for_a_slice_of_several_hosts():
    assert compiled(LLAMA31_70B, "v5e", 16, program="sample")[0]["temporary"] < 1 << 30


@pytest.mark.libtpu
def test_heads_that_the_kernel_cannot_take_are_padded_in_the_smallest_bucket():
    assert compiled(ODD, "v5e", 1, bucket=0)[0]["has_kernel"]


@pytest.mark.parametrize("lengths", [[(17, 1), (0, 40), (8, 3), (30, 1)], [(5, 1), (16, 2)]])
def test_the_kernels_inputs_give_jaxs_reference_what_plain_attention_gives(lengths):
    devices()
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel

    from arriero.backends.jax import attention

    shapes, pages = Shapes(Capacity(4, 64, 256, 64, 4, 8), least_bucket=16), Pages(4, 32, 8)
    spans = [Span(3 - n, start, [1] * count, []) for n, (start, count) in enumerate(lengths)]
    for length in range(1, 65):  # A token at a time, so that no sequence's pages are in a row.
        for span in spans:
            pages.extend(span.slot, min(length, span.start + len(span.tokens)))
    bucket, words = lay_out(spans, pages, shapes)
    step = step_packing(shapes, bucket).parts(kernel.jnp.asarray(words))
    chance = np.random.default_rng(0)
    queries = kernel.jnp.asarray(chance.normal(size=(bucket, 4, 128)), "float32")
    two_layers = kernel.jnp.asarray(chance.normal(size=(2 * 33, 8, 4, 128)), "float32")

    inputs = attention.kernel_inputs(queries, two_layers, step, 33)
    kernel.dynamic_validate_inputs(*inputs)
    expected = kernel.ref_ragged_paged_attention(*inputs, sm_scale=0.1)
    assert len(expected) == sum(count for _, count in lengths)
    ours = attention.plain(queries, two_layers, step, 33, 0.1)[: len(expected)]
    np.testing.assert_allclose(ours, expected, atol=1e-4)
