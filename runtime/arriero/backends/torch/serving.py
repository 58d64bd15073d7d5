"""From a loaded model to a running backend: probe attention, fuse, size, compile, check.

It imports no checkpoint code, so benchmarks/gpu runs it on a host without gguf or pydantic.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from arriero.backends.contract import Backend, Capacity, Description
from arriero.backends.out_of_memory import is_out_of_memory
from arriero.backends.paged.broadcast import BroadcastPools, steps_among
from arriero.backends.paged.sizing import paged_capacity
from arriero.backends.torch.agreement import agreed_plan, check_device
from arriero.backends.torch.attention.probe import AttentionProbe, probe_attention
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.distributed import ranks
from arriero.backends.torch.errors import blaming_the_model
from arriero.backends.torch.memory import measure_room
from arriero.backends.torch.model.fusion import fuse
from arriero.backends.torch.model.lora import TorchPools
from arriero.backends.torch.model.lora_targets import finding_targets
from arriero.backends.torch.model.rank_caches import bytes_per_token
from arriero.backends.torch.model.rank_model import RankModel
from arriero.backends.torch.model.unmapping import unmap
from arriero.backends.torch.runner import TorchBackend, TorchRunner
from arriero.backends.torch.self_check import self_check
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import USABLE_DEVICE_SHARE
from arriero.planning.kv_layout import MAX_PAGES_PER_SEQUENCE
from arriero.planning.measured import fit_measured
from arriero.planning.plan import Plan
from arriero.units import format_bytes

log = logging.getLogger(__name__)

_MAX_TPU_PAGES_PER_SEQUENCE = 256  # Each step carries the table.
_ID_BYTES = torch.long.itemsize


def prepare(
    model: Any, device: Device, context: int, lora_ranks: int
) -> tuple[AttentionProbe, TorchPools | None]:
    """What every rank does after loading its weights and before the KV cache is sized."""
    eager = device.backend == "torch"
    with blaming_the_model(model.config.model_type), ExitStack() as watching:
        targets = watching.enter_context(finding_targets(model)) if lora_ranks else {}
        probe = probe_attention(
            model, context, device.loads_on, device.checked_tokens, latent=eager
        )
    check_device(probe, device, model.config.model_type)
    # XLA fuses norms itself. Most CPUs have no oneDNN kernels for the narrower types.
    on_x86 = device.kind == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    fuse(model, norms=eager, packed=eager and on_x86 and model.dtype == torch.float32)
    pools = TorchPools(model, targets, lora_ranks, device) if lora_ranks else None
    device.use_kernels(model)
    if device.target != device.loads_on:
        model.to(device.target)
    unmap(model)  # Last, as fusing and moving have copied most of it.
    return probe, pools


def serve(
    model: Any,
    plan: Plan,
    device: Device,
    available: int,
    workers: ranks.Workers | None = None,
) -> Backend:
    """Serves a loaded transformers model. `available` is a device's memory before loading."""
    facts = plan.served
    probe, pools = prepare(model, device, facts.context_length, plan.lora_ranks)
    plan = agreed_plan(plan, probe)
    capacity = _capacity_of(_fit(model, probe, pools, plan, device, available, workers), device)
    if workers:
        workers.send_sizes(capacity)
    shapes = device.shapes(capacity)
    rank_model = RankModel(model, probe.layers, shapes, device, pools, probe.cached)
    rank_model.compile(lambda *numbers: log.info("Compiled %d of %d, for %d tokens", *numbers))
    runner = TorchRunner(rank_model, workers)
    if device.fixed_sampler:
        runner.compile_sampler(lambda *n: log.info("Compiled %d of %d, for %d outputs", *n))
    description = Description(device.backend, device.kind, str(model.dtype).removeprefix("torch."))
    shared = BroadcastPools(pools, workers.send_block) if pools and workers else pools
    backend = TorchBackend(runner, shapes, description, facts.vocab_size, device.run_ahead, shared)
    self_check(backend, probe, model.dtype, facts.architecture)
    if device.kind != "cpu":  # There it takes seconds, and the KV cache does not fill the memory.
        runner.run_largest_step()
    return backend


def _capacity_of(plan: Plan, device: Device) -> Capacity:
    most = _MAX_TPU_PAGES_PER_SEQUENCE if device.kind == "tpu" else MAX_PAGES_PER_SEQUENCE
    return paged_capacity(plan, device.page_tokens, most)


def _fit(
    model: Any,
    probe: AttentionProbe,
    pools: TorchPools | None,
    plan: Plan,
    device: Device,
    available: int,
    workers: ranks.Workers | None,
) -> Plan:
    """Sizes the plan to the memory that the loaded model leaves."""
    # A model with no attention still keeps each token's id.
    per_token = bytes_per_token(device, probe.layers, probe.cached, model.dtype) or _ID_BYTES
    # The plan's overhead has the pools, at their size in a Llama. Another layer may need more.
    pooled = pools.nbytes if pools else 0
    planned = min(pooled, plan.lora_bytes())
    if device.kind == "cpu":
        return plan.fit(available - (pooled - planned), per_token)

    def on_a_tpu(sized: Plan) -> int:
        """The step is only estimated, as a trial would be more compilations."""
        device.flush()
        needs = sized.needs_with(sized.step_outputs, sized.step_tokens)
        before, now = (int(n / USABLE_DEVICE_SHARE) for n in (available, device.free_memory()))
        return min(now, before - needs.weights - pooled) - (needs.overhead - planned)

    def on_gpus(sized: Plan) -> int:
        capacity = _capacity_of(sized, device)
        if workers:
            workers.send_sizes(capacity, is_trial=True)
        try:
            room = measure_room(model, probe, pools, capacity, device, samples=True)
        except RuntimeError as error:
            if workers or not is_out_of_memory(error):  # The others may be inside a collective.
                raise
            room = 0
        room = ranks.least(room, device) if workers else room
        left = sized.step_tokens, sized.step_outputs, format_bytes(max(0, room))
        log.info("The weights and a step of %d tokens and %d outputs leave %s", *left)
        return room

    return fit_measured(plan, available, per_token, on_a_tpu if device.kind == "tpu" else on_gpus)


@torch.no_grad()
def follow(
    model: Any, facts: ModelFacts, device: Device, messages: Iterator[bytes], lora_ranks: int = 0
) -> None:
    """What every other rank does while rank 0 serves."""
    probe, pools = prepare(model, device, facts.context_length, lora_ranks)
    capacity, is_trial = ranks.read_sizes(next(messages))
    while is_trial:
        room = measure_room(model, probe, pools, capacity, device, samples=False)
        ranks.least(room, device)
        capacity, is_trial = ranks.read_sizes(next(messages))
    rank_model = RankModel(
        model, probe.layers, device.shapes(capacity), device, pools, probe.cached
    )
    rank_model.compile()
    for bucket, rows, step in map(ranks.read_step, steps_among(messages, pools)):
        rank_model(bucket, step, rows)
        if rows:
            ranks.share_drawn(rank_model.drawn)
