"""From a checkpoint to a running JAX backend: size, load, compile, warm up."""

import dataclasses
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from arriero.backends import host
from arriero.backends.contract import Backend, Description
from arriero.backends.group.group import Group
from arriero.backends.jax.lora import JaxPools
from arriero.backends.jax.model_spec import AXIS, ModelSpec
from arriero.backends.jax.parameters import load_parameters
from arriero.backends.jax.runner import JaxRunner
from arriero.backends.loading import log_capacity, log_share, warm_up
from arriero.backends.out_of_memory import explaining_memory
from arriero.backends.paged.adapters import LoraPools
from arriero.backends.paged.backend import PagedBackend, Runner
from arriero.backends.paged.broadcast import BroadcastPools, BroadcastRunner, follow, steps_among
from arriero.backends.paged.layout import Shapes
from arriero.backends.paged.sizing import paged_capacity
from arriero.backends.paged.trial_steps import largest_step
from arriero.model.architectures.llama_config import ModelConfig
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, fingerprint
from arriero.model.sources.weight_files import unchanged
from arriero.model.weights import weights_of
from arriero.planning.hardware import USABLE_DEVICE_SHARE, DeviceKind
from arriero.planning.plan import Plan
from arriero.planning.weight_types import DTYPES
from arriero.progress import byte_progress
from arriero.units import format_bytes

log = logging.getLogger(__name__)

_DTYPES = {weight_type: dtype for dtype, weight_type in DTYPES.items()}
_MAX_PAGES_PER_SEQUENCE = 256  # The page table must fit a TPU's scalar memory.


@dataclass(frozen=True)
class Tuning:
    page_tokens: int
    least_bucket: int
    bucket_growth: int
    stacked: bool
    run_ahead: bool
    """Launches the next decode step before fetching this one's tokens.

    Only a TPU gains: a CPU has no idle time, and a GPU waits for the host inside attention.
    """
    tries_largest: bool = True
    """Runs the largest step at start. A CPU skips it: it takes seconds, and memory is not full."""


TUNING: dict[DeviceKind, Tuning] = {
    "tpu": Tuning(page_tokens=128, least_bucket=16, bucket_growth=2, stacked=True, run_ahead=True),
    "gpu": Tuning(page_tokens=128, least_bucket=8, bucket_growth=2, stacked=False, run_ahead=False),
    "cpu": Tuning(
        page_tokens=64,
        least_bucket=1,
        bucket_growth=2,
        stacked=False,
        run_ahead=False,
        tries_largest=False,
    ),
}


@explaining_memory()
def load(
    checkpoint: Checkpoint,
    cache: Cache,
    plan: Plan,
    devices: Sequence[jax.Device],
    tuning: Tuning | None = None,
    group: Group | None = None,
) -> Backend:
    """`devices` are those of all hosts. On a follower this never returns."""
    source, kind, facts = weights_of(checkpoint), plan.hardware.kind, plan.served
    config, tuning = source.config, tuning or TUNING[kind]
    own = [device for device in devices if device.process_index == jax.process_index()]
    available = min(map(_free_memory, own))
    if group:
        group.agree({"devices": len(own), "weights in": plan.weight_type, "JAX": jax.__version__})
        available = group.least(available)
    mesh = Mesh(np.array(devices), (AXIS,))
    # JAX's count is the one to size for, as some TPU chips are two devices.
    plan = dataclasses.replace(plan, devices=len(devices)).fit(available)  # Before any download.
    spec = make_spec(config, plan, mesh, tuning)
    paths = checkpoint.fetch()
    if group:
        group.agree({"files with the fingerprint": fingerprint(checkpoint)})
    spec = dataclasses.replace(spec, frequencies=tuple(source.rope_frequencies()))

    _keep_programs_in(cache)
    count = sum(map(math.prod, config.tensor_shapes().values()))
    with (
        unchanged(paths, cache),
        byte_progress(f"Loading {checkpoint.name}", facts.weight_bytes) as report,
    ):
        weights = load_parameters(spec, source, lambda n: report(facts.weight_bytes * n // count))
    description = Description("jax", kind, "int8" if spec.int8 else spec.dtype)
    pools: LoraPools | None = None
    if plan.lora_ranks:
        pools = JaxPools(spec)
        weights["lora"] = pools.arrays
    runner: Runner[Any] = JaxRunner(spec, weights)
    if group:
        layers = jax.tree.leaves(weights["layers"])
        held = sum(shard.data.nbytes for array in layers for shard in array.addressable_shards)
        log_share(held, sum(array.nbytes for array in layers))
        group.loaded()
        if not group.leads:
            follow(runner, steps_among(group.messages(), pools))
        runner = BroadcastRunner(runner, group)
        pools = pools and BroadcastPools(pools, group.send)
    backend = PagedBackend(
        runner, spec.shapes, description, config.vocab_size, tuning.run_ahead, pools
    )
    warm_up(backend)
    if tuning.tries_largest:  # So that too little memory fails the start, and not a request.
        runner.fetch(runner.launch(*largest_step(spec.shapes, config.vocab_size)))
    log.info(
        "Loaded %s: %s, %s of %s weights, on %d x %s",
        checkpoint.name,
        config.family,
        format_bytes(facts.weight_bytes),
        description.dtype,
        len(devices),
        devices[0].device_kind,
    )
    log_capacity(backend.capacity, config.context_length)
    return backend


def make_spec(
    config: ModelConfig, plan: Plan, mesh: Mesh | AbstractMesh, tuning: Tuning
) -> ModelSpec:
    kind, capacity = (
        plan.hardware.kind,
        paged_capacity(plan, tuning.page_tokens, _MAX_PAGES_PER_SEQUENCE),
    )
    return ModelSpec(
        config,
        Shapes(capacity, tuning.least_bucket, tuning.bucket_growth),
        kind,
        mesh,
        dtype=_DTYPES[plan.compute_type],
        frequencies=tuple(config.rope.frequencies(config.head_dim)),
        int8=plan.weight_type == "INT8",
        spans_hosts=plan.hardware.hosts > 1,
        stacked=tuning.stacked,
    )


def _free_memory(device: jax.Device) -> int:
    if device.platform == "cpu":
        return host.available_memory() // jax.local_device_count()
    stats = device.memory_stats()
    return int((stats["bytes_limit"] - stats["bytes_in_use"]) * USABLE_DEVICE_SHARE)


def _keep_programs_in(cache: Cache) -> None:
    folder = cache.compiled / "jax"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning("Compiled programs cannot be kept in %s (%s)", folder, error.strerror)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # A cache that cannot be written is still read.
    least_seconds = 0 if os.access(folder, os.W_OK) else math.inf
    jax.config.update("jax_persistent_cache_min_compile_time_secs", least_seconds)
