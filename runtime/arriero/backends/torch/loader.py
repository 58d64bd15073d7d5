"""From a checkpoint to a running torch backend: size, load, survey, compile, check."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from arriero.backends.contract import Backend, Capacity, Description
from arriero.backends.group.group import Group
from arriero.backends.loading import RequestedLimits, log_capacity, log_share
from arriero.backends.paged.backend import PagedBackend
from arriero.backends.paged.layout import Shapes
from arriero.backends.paged.sizing import paged_capacity
from arriero.backends.torch.attention.probe import AttentionProbe, probe_attention
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.distributed import ranks
from arriero.backends.torch.model.fusion import fuse, local
from arriero.backends.torch.model.pretrained import Pretrained, blaming_the_model
from arriero.backends.torch.model.rank_model import RankModel, bytes_per_token
from arriero.backends.torch.model.unmapping import unmap
from arriero.backends.torch.runner import TorchRunner
from arriero.backends.torch.self_check import self_check
from arriero.errors import OptionError
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, fingerprint
from arriero.model.sources.weight_files import unchanged
from arriero.planning import memory
from arriero.planning.facts import ModelFacts
from arriero.units import format_bytes

log = logging.getLogger(__name__)

_MAX_PAGES_PER_SEQUENCE = {"tpu": 256, "gpu": 1024, "cpu": 1024}  # Each step carries the table.


@dataclass(frozen=True)
class TorchSettings:
    weight_type: str
    """F32, F16 or BF16."""
    ranks: int | None = None
    """On each host. None is as many of the devices as the model can be split over."""
    threads: int = 1
    """Of a host's ranks together."""
    trust_remote_code: bool = False
    on_lost: Callable[[str], None] = log.error
    """Gets the reason when another rank's process ends."""
    group: Group | None = None


def load(
    checkpoint: Checkpoint,
    cache: Cache,
    device: Device,
    sizes: RequestedLimits,
    settings: TorchSettings,
) -> Backend:
    """On a follower it never returns."""
    group = settings.group
    hosts = group.hosts if group else 1
    pretrained = Pretrained(checkpoint, settings.trust_remote_code)
    facts = memory.stored_as(checkpoint.facts, settings.weight_type)
    count = ranks.count_for(facts, pretrained.config, settings.ranks, device.count, hosts)
    if group:
        shares = {"devices": count // hosts, "weights in": settings.weight_type}
        group.agree(shares | {name: version(name) for name in ("torch", "transformers")})
    threads = max(1, settings.threads // (count // hosts))
    if count > 1:
        torch.set_num_threads(threads)
    programs = cache.compiled / device.backend
    with contextlib.suppress(OSError):
        programs.mkdir(parents=True, exist_ok=True)
    if keeps_programs := os.access(programs, os.W_OK):
        device.keep_programs_in(programs)
    sharers = count // hosts if device.kind == "cpu" else 1
    available = device.free_memory()
    plan_capacity(facts, device, count, sizes, available // sharers)  # Before any long download.
    paths = checkpoint.fetch()
    if group:
        group.agree({"files with the fingerprint": fingerprint(checkpoint)})

    log.info("Loading %s", checkpoint.name)
    with _explaining_memory(), contextlib.ExitStack() as on_failure:
        loading = on_failure.enter_context(contextlib.ExitStack())
        loading.enter_context(unchanged(paths, cache))
        followers = None
        placement: dict[str, Any] = {"device_map": device.loads_on}
        if count > 1:
            job = ranks.Job(
                (checkpoint.rope_override.type, checkpoint.rope_override.factor),
                settings.trust_remote_code,
                device.kind,
                settings.weight_type,
                threads,
                count,
                str(programs) if keeps_programs else None,
            )
            followers = ranks.Followers(
                job.on(group) if group else job, pretrained, settings.on_lost, group
            )
            on_failure.callback(followers.close)
            placement = {"distributed_config": ranks.join(followers.job, device, pretrained.config)}
            available = ranks.least(available, device)
        model = pretrained.load(settings.weight_type, **placement)
        if group and followers:
            _log_share(model, count // hosts)
            group.loaded()
            if not group.leads:
                messages = _once_loaded(followers.relayed(group.messages()), loading)
                follow(model, facts, device, messages)
        backend = serve(model, facts, device, sizes, available // sharers, followers)
        loading.close()
        on_failure.pop_all()
    log.info(
        "Loaded %s: %s, %s of %s weights, on %d x %s",
        checkpoint.name,
        facts.architecture,
        format_bytes(facts.weight_bytes),
        backend.description.dtype,
        count,
        device.name,
    )
    log_capacity(backend.capacity, facts.context_length)
    return backend


def _once_loaded(messages: Iterator[bytes], loading: contextlib.ExitStack) -> Iterator[bytes]:
    """A follower asks for its first message when it has done with the files."""
    loading.close()
    yield from messages


def _log_share(model: Any, local_ranks: int) -> None:
    layers = [weight for name, weight in model.named_parameters() if ".layers." in name]
    held = sum(local(weight).nbytes for weight in layers)
    log_share(local_ranks * held, sum(weight.numel() * weight.itemsize for weight in layers))


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OptionError(
            "The device ran out of memory while the model started; lower "
            "--max-batch-total-tokens or --max-batch-size, or end whatever else uses it."
        ) from error


def prepare(model: Any, device: Device, context: int) -> AttentionProbe:
    """What every rank does between loading its weights and hearing the size of the cache."""
    with blaming_the_model(model.config.model_type):
        found = probe_attention(model, context, device.loads_on, device.checked_tokens)
    # XLA fuses norms itself. Most CPUs have no oneDNN kernels for the narrower types.
    eager = device.backend == "torch"
    on_x86 = device.kind == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    fuse(model, norms=eager, packed=eager and on_x86 and model.dtype == torch.float32)
    if device.experts:
        model.config._experts_implementation = device.experts
    if device.target != device.loads_on:
        model.to(device.target)
    unmap(model)  # Last, as fusing and moving have copied most of it.
    return found


def serve(
    model: Any,
    facts: ModelFacts,
    device: Device,
    sizes: RequestedLimits,
    available: int,
    followers: ranks.Followers | None = None,
) -> Backend:
    """Takes over a transformers model. `available` is a device's memory without its weights."""
    found = prepare(model, device, facts.context_length)
    count = followers.job.ranks if followers else 1
    per_token = bytes_per_token(device, found.layers, model.dtype)
    capacity = plan_capacity(facts, device, count, sizes, available, per_token)
    if followers:
        followers.send_sizes(capacity)
    shapes = Shapes(capacity, device.least_bucket)
    rank_model = RankModel(model, found.layers, shapes, device)
    rank_model.compile(lambda *numbers: log.info("Compiled %d of %d, for %d tokens", *numbers))
    runner = TorchRunner(rank_model, followers)
    if device.fixed_sampler:
        runner.compile_sampler(lambda *n: log.info("Compiled %d of %d, for %d outputs", *n))
    description = Description(device.backend, device.kind, str(model.dtype).removeprefix("torch."))
    backend = PagedBackend(runner, shapes, description, facts.vocab_size, device.run_ahead)
    self_check(backend, found, model.dtype, facts.architecture)
    return backend


@torch.no_grad()
def follow(model: Any, facts: ModelFacts, device: Device, messages: Iterator[bytes]) -> None:
    """What every other rank does while rank 0 serves."""
    found = prepare(model, device, facts.context_length)
    shapes = Shapes(Capacity(**json.loads(next(messages))), device.least_bucket)
    rank_model = RankModel(model, found.layers, shapes, device)
    rank_model.compile()
    for message in messages:
        bucket, rows = ranks.STEP_HEADER.unpack_from(message)
        rank_model(
            bucket, np.frombuffer(bytearray(message[ranks.STEP_HEADER.size :]), np.int32), rows
        )
        if rows:
            ranks.share_drawn(rank_model.drawn)


def plan_capacity(
    facts: ModelFacts,
    device: Device,
    count: int,
    sizes: RequestedLimits,
    available: int,
    per_token: int = 0,
) -> Capacity:
    """Without `per_token`, which only the loaded model can tell, it goes by the headers."""
    needs = memory.torch_needs(facts, device.kind, count, sizes.outputs, sizes.step_tokens)
    return paged_capacity(
        dataclasses.replace(needs, per_token=per_token or needs.per_token),
        available,
        facts.context_length,
        sizes,
        device.kind,
        device.page_tokens,
        _MAX_PAGES_PER_SEQUENCE[device.kind],
    )
