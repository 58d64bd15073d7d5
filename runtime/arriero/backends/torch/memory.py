"""Measures what the weights and the largest step leave of a GPU for the KV cache."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from arriero.backends.contract import Backend, Capacity
from arriero.backends.paged.trial_steps import largest_step
from arriero.backends.torch.attention.probe import AttentionProbe
from arriero.backends.torch.devices.base import MAX_GRAPH_TOKENS, Device
from arriero.backends.torch.model.lora import TorchPools
from arriero.backends.torch.model.rank_model import RankModel
from arriero.backends.torch.runner import TorchBackend, TorchRunner


@dataclass(frozen=True)
class Peak:
    """A GPU's memory at the highest point of some work, in bytes."""

    added: int
    """What torch held beyond what it holds after the work."""
    reserved: int
    """All that torch held."""
    free: int
    """What the driver had left."""


def peak_of(work: Callable[[], object], device: Device) -> Peak:
    """Counts what torch's allocator reserves, and not only its tensors: holes are lost too."""
    cuda, target = torch.cuda, device.target
    cuda.empty_cache()
    cuda.reset_peak_memory_stats(target)
    work()
    cuda.synchronize(target)
    reserved = cuda.max_memory_reserved(target)
    cuda.empty_cache()
    # Read afterwards, as a first step also leaves kernels, workspaces and NCCL's buffers behind.
    added = reserved - cuda.memory_reserved(target)
    return Peak(added, reserved, cuda.mem_get_info(target)[0] - added)


def run_largest_step(backend: Backend) -> Peak | None:
    """Runs the largest step with the costliest sampling, on a backend from `serving.serve`.

    Call it only while no sequence runs. The peak is that of rank 0, and None except on a GPU.
    """
    assert isinstance(backend, TorchBackend)
    if backend.runner.device.kind == "gpu":
        return peak_of(backend.runner.run_largest_step, backend.runner.device)
    backend.runner.run_largest_step()
    return None


@torch.no_grad()
def measure_room(
    model: Any,
    probe: AttentionProbe,
    pools: TorchPools | None,
    capacity: Capacity,
    device: Device,
    samples: bool,
) -> int:
    """The bytes that this rank has for a KV cache, beside steps of that size and their graphs.

    All ranks must call it together. The steps run eagerly, on a cache of only the scratch page.
    The recurrent states are allocated, as their size does not depend on the KV cache's.
    """
    shapes, vocab_size = device.shapes(replace(capacity, total_tokens=0)), model.config.vocab_size
    gc.collect()  # Collection is off while the server starts, and a cycle may hold old weights.
    rank_model = RankModel(model, probe.layers, shapes, device, pools, probe.cached)

    def run(most_tokens: int | None, samples: bool) -> None:
        if samples:
            TorchRunner(rank_model).run_largest_step()
        else:
            bucket, step, metadata = largest_step(shapes, vocab_size, most_tokens)
            rank_model(bucket, step, metadata.rows)

    # Graphs keep a pool that steps outside them cannot use, and one buffer for their logits.
    graphs = peak_of(lambda: run(MAX_GRAPH_TOKENS, samples=False), device).added
    logits: int = min(MAX_GRAPH_TOKENS, capacity.step_outputs) * vocab_size * model.dtype.itemsize
    return peak_of(lambda: run(None, samples), device).free - graphs - logits
