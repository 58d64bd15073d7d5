"""What all recurrent layers share: their pools of states, and the device's operations on them."""

import math
from abc import abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from arriero.backends.paged.layout import Shapes
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.layers.base import CachedLayer, StepContext
from arriero.backends.torch.layers.recurrent.cpu import CpuRecurrentOps
from arriero.backends.torch.layers.recurrent.interface import RecurrentOps


def ops_of(step: StepContext) -> RecurrentOps:
    if RecurrentOps not in step.shared:
        if step.shapes.packed_tables:  # Only Triton's devices pack them. A CPU may lack Triton.
            from arriero.backends.torch.layers.recurrent.kernels.ops import TritonRecurrentOps

            step.shared[RecurrentOps] = TritonRecurrentOps(step.parts)
        else:
            step.shared[RecurrentOps] = CpuRecurrentOps(step.parts)
    ops: RecurrentOps = step.shared[RecurrentOps]
    return ops


class RecurrentLayer(CachedLayer):
    """Its cache has the pool of its convolution, and then that of its scan, if it has one.

    model/architectures/recurrent_state.py computes the same sizes from config.json.
    """

    attends = False

    def __init__(self, module: Any, conv: nn.Conv1d, *scan_shape: int) -> None:
        """`scan_shape` is heads, key size and value size."""
        super().__init__(module)
        self._conv = conv
        conv_shape = conv.kernel_size[0] - 1, conv.in_channels
        self._shapes = [conv_shape, scan_shape] if scan_shape else [conv_shape]

    @property
    def state_bytes(self) -> int:
        return sum(map(math.prod, self._shapes)) * torch.float32.itemsize

    def new_cache(self, shapes: Shapes, device: Device, dtype: Any) -> tuple[Tensor, ...]:
        rows = shapes.capacity.all_slots + 1
        return tuple(
            torch.zeros(rows, *shape, dtype=torch.float32, device=device.target)
            for shape in self._shapes
        )

    def forward(
        self,
        step: StepContext,
        pools: tuple[Tensor, ...],
        /,  # transformers passes a `cache` of its own.
        hidden_states: Tensor,
        **_unused: Any,
    ) -> Tensor:
        return self.mix(ops_of(step), pools, hidden_states)

    @abstractmethod
    def mix(self, ops: RecurrentOps, pools: tuple[Tensor, ...], hidden: Tensor) -> Tensor:
        """`hidden` and the result are [1, tokens, size].

        It calls the module's projections, which may be quantized, adapted or split over ranks.
        """

    def _convolve(
        self, ops: RecurrentOps, pool: Tensor, inputs: Tensor, activation: str | None = None
    ) -> Tensor:
        silu = activation in ("silu", "swish")
        output = ops.convolve(pool, inputs, self._conv.weight[:, 0], self._conv.bias, silu)
        return ACT2FN[activation](output) if activation and not silu else output

    def _time_steps(self, projected: Tensor) -> Tensor:
        return softplus(projected.float() + self.module.dt_bias)

    @cached_property
    def _log_decay_per_step(self) -> Tensor:
        """Mamba's A, for each head."""
        logs: Tensor = self.module.A_log
        return -logs.float().exp()
