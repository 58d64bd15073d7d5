"""The JAX backend in this process, on four virtual CPU devices."""

import dataclasses
import os
from functools import cache
from pathlib import Path

from arriero.backends.jax.devices import start_jax
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.planning.options import RequestedLimits
from tests.support.plans import cpu_plan

# Compiled programs are kept between runs. Their keys cover the code and the processor.
PROGRAMS = Path(os.environ.get("ARRIERO_DEV_CACHE") or Path.home() / ".cache/arriero-dev", "tests")
SMALL = RequestedLimits(context_tokens=256, kv_cache_tokens=512, slots=4, step_tokens=64)


@cache
def devices():
    os.environ["JAX_NUM_CPU_DEVICES"] = "4"
    try:
        return start_jax("cpu")
    finally:
        del os.environ["JAX_NUM_CPU_DEVICES"]  # Servers that tests start get one.


def load_jax(model, count=1, weight_type="F32", sizes=SMALL, rope=None, lora_ranks=0, **tuning):
    """With few buckets, and by default the loop over layers, so that it compiles quickly."""
    chosen = devices()[:count]
    from arriero.backends.jax import loader

    quick = {"page_tokens": 8, "least_bucket": 8, "bucket_growth": 8, "stacked": True}
    settings = dataclasses.replace(loader.TUNING["cpu"], **quick | tuning)
    checkpoint = open_checkpoint(str(model), Cache(PROGRAMS), rope=rope)
    plan = cpu_plan(checkpoint, "jax", weight_type, sizes, max_total_lora_rank=lora_ranks)
    return loader.load(checkpoint, Cache(PROGRAMS), plan, chosen, settings)
