"""One XLA device. Operations are traced lazily, and each distinct graph is compiled once."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch_xla
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from torch_xla import runtime
from torch_xla.core import xla_model
from transformers.integrations.moe import ExpertsInterface

from arriero.backends.paged.layout import Shapes
from arriero.backends.torch.attention.interface import Attend, Layer, Step, dense, visible
from arriero.backends.torch.devices.base import Device
from arriero.errors import ModelError
from arriero.planning.hardware import USABLE_DEVICE_SHARE, DeviceKind
from arriero.planning.heads import HeadLayout

_KERNEL_KV_TOKENS = 512  # Per block. Two blocks must fit the smallest TPU's vector memory.
_KERNEL_QUERIES = 32
_KERNEL_MEMORY = 16 << 20

# torch_xla refuses a second call, which a draft model would lead to.
_initialize_cache = cache(runtime.initialize_cache)


class Xla(Device):
    backend = "torch-xla"
    least_bucket = 16
    fixed_shapes = fixed_sampler = True
    experts = "arriero_dense"

    def __init__(self, kind: DeviceKind) -> None:
        self.kind, self.name = kind, kind.upper()
        if kind == "tpu":
            self.page_tokens, self.run_ahead = 128, True

    @property
    def target(self) -> torch.device:  # type: ignore[override]
        """The device. Its first use starts the runtime, so set the compilation cache before."""
        device: torch.device = torch_xla.device(0)
        return device

    def free_memory(self) -> int:
        if self.kind == "cpu":
            return super().free_memory()
        sizes = xla_model.get_memory_info(self.target)
        return int((sizes["bytes_limit"] - sizes["bytes_used"]) * USABLE_DEVICE_SHARE)

    def keep_programs_in(self, folder: Path) -> None:
        if self.kind == "tpu":  # The CPU's programs cannot be saved.
            _initialize_cache(str(folder))

    def send(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.target)

    def receive(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        self.flush()
        return lambda: tensor.cpu().numpy()

    def flush(self) -> None:
        torch_xla.sync()

    def cache_shape(self, layer: Layer) -> tuple[int, ...]:
        return kernel_cache_shape(layer) if self.kind == "tpu" else super().cache_shape(layer)

    def lacks(self, layer: Layer) -> str | None:
        """What the TPU's kernel lacks. The CPU stands in for a TPU, and refuses the same."""
        features = {
            "attention sinks": layer.has_sinks,
            "chunked attention": layer.chunked,
            "keys and values of different sizes": layer.value_dim,
        }
        return next((name for name, is_used in features.items() if is_used), None)

    def attention(self, step: Step, shapes: Shapes) -> Attend:
        return (
            partial(ragged_kernel, step)
            if self.kind == "tpu"
            else WholeCacheAttention(step, shapes)
        )


def _store(step: Step, cache: Tensor, new: Tensor) -> None:
    cache.index_put_((step["pages"].long(), (step["positions"] % cache.shape[1]).long()), new)


class WholeCacheAttention:
    """Every token attends to the whole cache, under a mask. Used on a CPU, where it is small."""

    def __init__(self, step: Step, shapes: Shapes) -> None:
        self._step = step
        page, table = shapes.page_tokens, step["page_table"].long()
        numbers = partial(torch.arange, device=table.device)
        beyond = shapes.pages_per_sequence
        # Where each page of the cache lies in each sequence. The scratch page is in none.
        order = table.new_full((len(table), shapes.pages), beyond)
        order.scatter_(1, table, torch.where(table > 0, numbers(beyond), beyond))
        own = order.index_select(0, step["sequences"].long())
        self._key_positions = (own[:, :, None] * page + numbers(page)).flatten(1)

    def __call__(
        self,
        layer: Layer,
        cache: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if layer.reads is None:
            # No mask hides a NaN, so a sequence's NaN must not enter the cache that all attend to.
            new = torch.cat([keys, values], dim=2)
            _store(self._step, cache, torch.where(new.abs() < torch.inf, new, 0))
        mask = visible(layer, self._step["positions"][:, None], self._key_positions)
        keys, values = cache.flatten(0, 1)[None].chunk(2, dim=3)
        return dense(layer, queries[None], keys, values, mask[None], sinks)[0]


def kernel_cache_shape(layer: Layer) -> tuple[int, int]:
    """One token's KV shape for the kernel: interleaved, with head count and head size padded."""
    heads = HeadLayout(layer.heads, layer.kv_heads, layer.head_dim, 1, for_tpu=True)
    return 2 * heads.groups_per_device, heads.cached_head_dim


def ragged_kernel(
    step: Step,
    layer: Layer,
    cache: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    use_kernel: bool = True,
    *,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention by the TPU's Pallas kernel, or without `use_kernel` by torch_xla's reference."""
    from torch_xla.experimental.custom_kernel import ragged_paged_attention

    assert sinks is None
    columns, groups = cache.shape[3] - layer.head_dim, cache.shape[2] // 2 - layer.kv_heads
    if layer.reads is None:
        new = torch.stack([keys, values], dim=2).flatten(1, 2)
        _store(step, cache, pad(new, (0, columns, 0, 2 * groups)))
    table = step["page_table"]
    output: Tensor = ragged_paged_attention(
        pad(queries, (0, columns, 0, groups * (layer.heads // layer.kv_heads))),
        *(cache, step["lengths"], table, step["starts"], step["sequence_count"]),
        sm_scale=layer.scale,
        sliding_window=layer.window,
        soft_cap=layer.softcap,
        use_kernel=use_kernel,
        num_kv_pages_per_block=min(max(1, _KERNEL_KV_TOKENS // cache.shape[1]), table.shape[1]),
        num_queries_per_block=min(_KERNEL_QUERIES, len(queries)),
        vmem_limit_bytes=_KERNEL_MEMORY,
    )
    # The kernel leaves padding rows unwritten.
    real = torch.arange(len(output), device=output.device)[:, None, None] < step["starts"][-1]
    return torch.where(real, output[:, : layer.heads, : layer.head_dim], 0)


def _dense_experts(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Runs every expert on every token, as no shape may depend on the routing."""
    if not experts.has_gate or experts.has_bias or experts.has_post_expert_norm:
        raise ModelError(f"{type(experts).__name__} is not supported on torch-xla; use torch.")
    up, down = experts.gate_up_proj, experts.down_proj  # [experts, outputs, inputs]
    if not experts.is_transposed:
        up, down = up.mT, down.mT
    each = experts._apply_gate(hidden @ up) @ down
    shares = weights.new_zeros(len(hidden), len(each)).scatter(1, chosen, weights).T[:, :, None]
    output: Tensor = torch.where(shares != 0, each * shares, 0).sum(0).to(hidden.dtype)
    return output


ExpertsInterface.register("arriero_dense", _dense_experts)
