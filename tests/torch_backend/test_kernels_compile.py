"""What Triton's compiler makes of the kernels for an A100, an L4 and an H100. It needs no GPU."""

import json
import sys
from collections import Counter

import pytest

from tests.support.jax_backend import PROGRAMS
from tests.support.process import arriero

SHARED_KIB = {80: 163, 89: 99, 90: 227}  # The most that one program may have.
COMMON = {"store": 1, "attend": 2, "merge": 1, "add_and_normalize": 2, "activate": 1}
KERNELS = {"llama-8b": COMMON, "gemma2-9b": COMMON, "qwen3-moe": COMMON | {"multiply": 4}}
KERNELS["unfused"] = KERNELS["mimo-v2"] = {"store": 1, "attend": 2, "merge": 1}


@pytest.fixture(scope="module")
def reports():
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": PROGRAMS / "triton"}
    program = "-m", "tests.torch_backend.compile_kernels", *KERNELS, "spilling"
    done = arriero(*program, program=sys.executable, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("sm", SHARED_KIB)
@pytest.mark.parametrize("model", KERNELS)
def test_all_buckets_share_a_few_kernels(reports, model, sm):
    """Each further variant would add seconds to a first start."""
    own = [each["kernel"] for each in reports if (each["model"], each["sm"]) == (model, sm)]
    assert Counter(own) == KERNELS[model]


def test_only_the_kernel_that_is_made_to_spill_does(reports):
    assert [each["kernel"] for each in reports if each["spilled_bytes"]] == ["hoard"]


def test_each_kernel_fits_its_cards_shared_memory(reports):
    assert not [each for each in reports if each["shared_bytes"] > SHARED_KIB[each["sm"]] << 10]
