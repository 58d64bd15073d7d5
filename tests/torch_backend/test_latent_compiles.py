"""What Triton's compiler makes of the latent kernels for an H100. It needs no GPU."""

import json
import sys

from tests.support.jax_backend import PROGRAMS
from tests.support.process import arriero
from tests.torch_backend.test_kernels_compile import SHARED_KIB

KERNELS = {
    "deepseek-v3": ["attend_latents", "merge", "attend_latents"],
    "deepseek-v3.2": ["score_keys", "choose_keys", "attend_latents", "merge"],
}


def test_all_buckets_share_a_few_kernels_that_fit_and_read_nothing_on_the_host():
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": PROGRAMS / "triton"}
    program = "-m", "tests.torch_backend.compile_latent_kernels", *KERNELS, "--sm", "90"
    done = arriero(*program, program=sys.executable, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert {
        m: [each["kernel"] for each in reports if each["model"] == m] for m in KERNELS
    } == KERNELS
    assert not [each for each in reports if each["spilled_bytes"]]
    assert not [each for each in reports if each["shared_bytes"] > SHARED_KIB[90] << 10]
