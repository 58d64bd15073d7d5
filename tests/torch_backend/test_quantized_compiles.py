"""The kernels for quantized weights compile for a card without float8, and for one with it."""

import json
import sys
from collections import Counter

from tests.support.jax_backend import PROGRAMS
from tests.support.process import arriero
from tests.torch_backend.test_kernels_compile import SHARED_KIB


def test_each_fits_the_registers_and_the_smallest_cards_shared_memory():
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": PROGRAMS / "triton"}
    program = "-m", "tests.torch_backend.compile_quantized", "mxfp4:80", "fp8-block:90"
    done = arriero(*program, program=sys.executable, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    counts = Counter(each["kernel"] for each in reports)
    assert counts == {"multiply_quantized": 8, "sum_splits": 2, "write_weights": 2}
    assert not [each for each in reports if each["spilled_bytes"]]
    assert max(each["shared_bytes"] for each in reports) <= min(SHARED_KIB.values()) << 10
