"""Loads the native backend in the test's own process."""

from pathlib import Path
from tempfile import TemporaryDirectory

from arriero.backends.native import library, loader, pooling_loader
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.pooling.reading import pooling_config
from arriero.planning.options import RequestedLimits
from tests.support.plans import cpu_plan

INSTRUCTION_SETS = list(library.usable_kernels())
SIZES = RequestedLimits(kv_cache_tokens=1024, slots=4)


def load_native(
    model, weight_type=None, sizes=SIZES, threads=1, kernels=None, rope=None, **options
):
    """Any conversion is deleted at once, as the backend must not need the file again."""
    with TemporaryDirectory() as folder:
        cache = Cache(Path(folder))
        checkpoint = open_checkpoint(str(model), cache, rope=rope)
        plan = cpu_plan(checkpoint, "native", weight_type, sizes, **options)
        return loader.load(checkpoint, cache, plan, threads, kernels)


def load_native_pooling(model, weight_type=None, sizes=None, threads=1, kernels=None, **options):
    with TemporaryDirectory() as folder:
        cache = Cache(Path(folder))
        checkpoint = open_checkpoint(str(model), cache)
        plan = cpu_plan(checkpoint, "native", weight_type, sizes or RequestedLimits(), **options)
        config = pooling_config(checkpoint, plan.task)
        return pooling_loader.load(checkpoint, cache, plan, config, threads, kernels)
