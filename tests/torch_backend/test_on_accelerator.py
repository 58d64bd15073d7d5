"""`arriero serve` against transformers on real GPUs, and the GPU benchmark's own code on any."""

import sys

import pytest

from arriero.backends.hardware import find_gpus
from tests.jax_backend.test_on_accelerator import check
from tests.support.process import Serving, arriero


@pytest.mark.skipif(find_gpus() is None, reason="needs a GPU")
def test_on_a_gpu(smollm, oracle, cache_dir):
    with Serving(smollm, "--device=gpu", "--num-shard=1", f"--cache-dir={cache_dir}") as server:
        assert "Using the torch backend" in server.log
        assert "no CUDA graphs" not in server.log
        check(server, oracle, tolerance=0.05, repeats=40)  # In bfloat16.


def test_the_gpu_benchmark_runs_on_a_toy_model():
    done = arriero("-m", "benchmarks.gpu", "--toy", program=sys.executable)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = [line.split("|")[1].strip() for line in done.stdout.splitlines() if " | " in line]
    assert rows[1:] == ["Arriero", "transformers"]
