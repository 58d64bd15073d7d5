"""From a checkpoint to a running torch backend: starts the ranks, and loads their weights."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch

from arriero.backends.contract import Backend
from arriero.backends.group.group import Group
from arriero.backends.loading import log_capacity, log_share
from arriero.backends.out_of_memory import explaining_memory
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.distributed import ranks
from arriero.backends.torch.model.fusion import local
from arriero.backends.torch.model.pretrained import Pretrained
from arriero.backends.torch.quantization.weight import as_declared, quantized_weights
from arriero.backends.torch.serving import follow, serve
from arriero.errors import OptionError
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, fingerprint
from arriero.model.sources.weight_files import unchanged
from arriero.planning.facts import QUANTIZED_TYPES
from arriero.planning.plan import Plan, make_plan
from arriero.units import format_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TorchSettings:
    threads: int = 1
    """For all of a host's ranks together."""
    trust_remote_code: bool = False
    on_lost: Callable[[str], None] = log.error
    """Gets the reason when another rank's process ends."""
    group: Group | None = None


def load(
    checkpoint: Checkpoint, cache: Cache, plan: Plan, device: Device, settings: TorchSettings
) -> Backend:
    """On a follower host this never returns."""
    group, hosts = settings.group, plan.hardware.hosts
    pretrained = Pretrained(checkpoint, settings.trust_remote_code)
    if plan.devices > 1 and not pretrained.config.base_model_tp_plan:
        plan = _on_one_device(plan)
    facts, count = plan.served, plan.devices
    keep_quantized = plan.weight_type in QUANTIZED_TYPES
    if group:
        shares = {"devices": count // hosts, "weights in": plan.weight_type}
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
    plan.fit(available // sharers)  # Before any long download.
    paths = checkpoint.fetch()
    if group:
        group.agree({"files with the fingerprint": fingerprint(checkpoint)})

    log.info("Loading %s", checkpoint.name)
    with explaining_memory(), contextlib.ExitStack() as starting:
        loading = starting.enter_context(contextlib.ExitStack())
        loading.enter_context(unchanged(paths, cache))
        workers = None
        placement: dict[str, Any] = {"device_map": device.loads_on}
        if count > 1:
            job = ranks.Job(
                (checkpoint.rope_override.type, checkpoint.rope_override.factor),
                settings.trust_remote_code,
                device.kind,
                plan.compute_type,
                threads,
                count,
                str(programs) if keeps_programs else None,
                plan.lora_ranks,
                keep_quantized,
            )
            workers = ranks.Workers(
                job.on(group) if group else job, pretrained.link_into, settings.on_lost, group
            )
            starting.enter_context(workers.starting())
            placement = {"distributed_config": ranks.join(workers.job, device, pretrained.config)}
            available = ranks.least(available, device)
        model = pretrained.load(plan.compute_type, keep_quantized, **placement)
        if group and workers:
            _log_share(model, count // hosts)
            group.loaded()
            if not group.leads:
                messages = _once_loaded(workers.relayed(group.messages()), loading)
                follow(model, facts, device, messages, plan.lora_ranks)
        backend = serve(model, plan, device, available // sharers, workers)
        loading.close()
    log.info(
        "Loaded %s: %s, %s of %s weights, on %d x %s",
        checkpoint.name,
        facts.architecture,
        format_bytes(facts.weight_bytes),
        plan.weight_type if keep_quantized else backend.description.dtype,
        count,
        device.name,
    )
    log_capacity(backend.capacity, facts.context_length)
    return backend


def _on_one_device(plan: Plan) -> Plan:
    """For a model with its own code, where only loading its config shows that it cannot split."""
    why = f"the code of {plan.source.architecture!r} has no tensor-parallel plan"
    if plan.options.num_shard or plan.hardware.hosts > 1:
        raise OptionError(f"The model cannot be split, as {why}; give it one device.")
    log.warning("The model uses only 1 of %d devices, as %s", plan.devices, why)
    return make_plan(plan.source, dataclasses.replace(plan.hardware, devices=1), plan.options)


def _once_loaded(messages: Iterator[bytes], loading: contextlib.ExitStack) -> Iterator[bytes]:
    """Yields the leader's messages. The first is asked for once the files are no longer needed."""
    loading.close()
    yield from messages


def _log_share(model: Any, local_ranks: int) -> None:
    layers = [weight for name, weight in model.named_parameters() if ".layers." in name]
    held = sum(local(weight).nbytes for weight in layers)
    whole = sum(weight.numel() * weight.itemsize for weight in layers)
    for _, weight in quantized_weights(model):
        held += weight.held_bytes
        whole += weight.held_bytes * as_declared(weight).numel() // weight.numel()
    log_share(local_ranks * held, whole)
