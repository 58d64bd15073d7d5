"""The real step at Llama 3.1's true sizes, through the real TPU compiler. Nothing is run.

That compiler is in libtpu, so these run under `make test-tpu`, and not in CI.
"""

import dataclasses
import json
import sys

import pytest

from tests.jax_backend.tpu_cases import CASES, ODD_HEADS
from tests.support.libtpu import NO_CLOUD, without_network
from tests.support.process import arriero

pytestmark = pytest.mark.libtpu


def compiled(case, bucket=-1, program="forward"):
    """Returns the compiler's report."""
    first, *more = [*without_network(), sys.executable, "-m", "tests.jax_backend.compile_for_tpu"]
    order = json.dumps([dataclasses.asdict(case), program, bucket])
    done = arriero(*more, order, program=first, env=NO_CLOUD | {"JAX_PLATFORMS": "cpu"})
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def sampling_bytes():
    """The sampler's memory. Logits are replicated, so it is the same for every Llama 3."""
    return compiled(CASES["8B on v5e-4"], program="sample")["temporary"]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_step_has_the_kernel_keeps_its_cache_in_place_and_fits(case, sampling_bytes):
    report, placement, needs = compiled(case), case.placement, case.needs
    cache = needs.per_token * report["kv_tokens"]
    assert report["has_kernel"]
    assert report["aliased"] >= cache
    assert report["temporary"] < cache / 4  # So the step never copies the cache.

    peak = report["arguments"] + max(report["temporary"], sampling_bytes)
    assert peak < placement.pool.device_memory_bytes
    assert peak == pytest.approx(needs.total(placement.kv_cache_tokens), rel=0.15)
    # The cache fills what is left, so also compare the memory without it: the real estimate.
    assert peak - cache == pytest.approx(needs.total(0), rel=0.15)


def test_sampling_compiles_for_a_slice_of_several_hosts():
    assert compiled(CASES["70B on v5e-16"], program="sample")["temporary"] < 1 << 30


def test_heads_that_the_kernel_cannot_take_are_padded_in_the_smallest_bucket():
    assert compiled(ODD_HEADS, bucket=0)["has_kernel"]
