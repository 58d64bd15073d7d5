"""The torch backend in this process. `make test-xla` runs the same tests on torch-xla."""

import copy
import os
from functools import cache

from arriero.backends.torch.devices.start import start_torch
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from tests.support.jax_backend import PROGRAMS, SMALL
from tests.support.plans import cpu_plan

TORCH = os.environ.get("TEST_TORCH", "torch")
ON_XLA = TORCH == "torch-xla"


@cache
def device():
    before = dict(os.environ)
    started = start_torch(TORCH, "cpu", threads=1)
    for name in ("OMP_NUM_THREADS", "NPROC", "CUDA_VISIBLE_DEVICES"):  # Not for servers under test.
        os.environ.pop(name)
    os.environ.update(before)
    return started


def load_torch(
    model,
    weight_type="F32",
    sizes=SMALL,
    rope=None,
    settings=None,
    ranks=None,
    lora_ranks=0,
    **traits,
):
    """`traits` replace the device's own."""
    changed = copy.copy(device())
    from arriero.backends.torch import loader

    # One bucket or two, so that XLA compiles little.
    vars(changed).update({"page_tokens": 8, "least_bucket": 64 if ON_XLA else 1} | traits)
    checkpoint = open_checkpoint(str(model), Cache(PROGRAMS), rope=rope)
    options = {"num_shard": ranks, "max_total_lora_rank": lora_ranks}
    plan = cpu_plan(checkpoint, TORCH, weight_type, sizes, **options)
    settings = loader.TorchSettings(**settings or {})
    return loader.load(checkpoint, Cache(PROGRAMS), plan, changed, settings)
