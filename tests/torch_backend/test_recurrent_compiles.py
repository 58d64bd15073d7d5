"""What Triton's compiler makes of the recurrent kernels for an H100. It needs no GPU."""

import json
import sys

from tests.support.jax_backend import PROGRAMS
from tests.support.process import arriero

KERNELS = ["convolve_tokens", "keep_inputs", "scan_blocks", "scan_tokens"]
LEAST_SHARED_BYTES = 99 << 10  # An L4's.


def test_all_buckets_share_four_kernels_that_do_not_spill():
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": PROGRAMS / "triton"}
    models = "qwen3.5-27b", "nemotron-nano"
    program = "-m", "tests.torch_backend.compile_recurrent", *models, "--sm", "90"
    done = arriero(*program, program=sys.executable, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert sorted(each["kernel"] for each in reports) == sorted(KERNELS * len(models))
    assert not [each for each in reports if each["spilled_bytes"]]
    assert max(each["shared_bytes"] for each in reports) <= LEAST_SHARED_BYTES
