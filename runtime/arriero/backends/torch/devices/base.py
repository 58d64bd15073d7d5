"""All that differs between devices. This class is the CPU; cuda.py and xla.py build on it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from arriero.backends import host
from arriero.backends.contract import Capacity
from arriero.backends.paged.layout import Shapes
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.torch.attention.cpu import CpuPagedAttention
from arriero.backends.torch.attention.interface import Attend, Layer, Step
from arriero.planning.hardware import DeviceKind

MAX_GRAPH_TOKENS = 1024  # Beyond this a GPU's work hides the launches, and a graph holds memory.

Program = Callable[[Int32Buffer], Tensor]
"""A compiled forward pass: takes a step's packed input, and returns its logits."""


class Device:
    backend = "torch"
    kind: DeviceKind = "cpu"
    name = "CPU"
    target = loads_on = torch.device("cpu")
    page_tokens = 16
    least_bucket = 1
    fixed_shapes = False
    """Whether a step is padded to its bucket, and each bucket is warmed up."""
    fixed_sampler = False
    """Whether the sampler's shapes are padded too, to limit how many programs are compiled."""
    run_ahead = False
    checked_tokens = 24
    """The length of the text that the self-check runs, with and without the paged KV cache."""
    experts: str | None = None
    """An implementation of mixtures of experts, in place of transformers' choice."""

    def free_memory(self) -> int:
        return host.available_memory()

    def keep_programs_in(self, folder: Path) -> None:
        """Sets the folder for compiled programs. Called before anything is compiled."""

    def shapes(self, capacity: Capacity) -> Shapes:
        return Shapes(capacity, self.least_bucket)

    def use_kernels(self, model: Any) -> None:
        """Puts this device's own kernels into a model whose projections are already fused."""
        if self.experts:
            model.config._experts_implementation = self.experts

    def send(self, array: NDArray[Any]) -> Tensor:
        """Copies an array to the device, without waiting for it."""
        return torch.from_numpy(array)

    def receive(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Starts a copy to the host. The returned function waits for it."""
        return tensor.numpy

    def cache_shape(self, layer: Layer) -> tuple[int, ...]:
        """The shape of one token's keys and values in a layer."""
        return layer.kv_heads, layer.head_dim + layer.value_size

    def lacks(self, layer: Layer) -> str | None:
        """A feature of the layer that this device's attention does not have."""
        return None

    def attention(self, step: Step, shapes: Shapes) -> Attend:
        return CpuPagedAttention(
            {name: part.numpy() for name, part in step.items()}, shapes.page_tokens
        )

    def compile(
        self, forward: Callable[[Tensor], Tensor], empty: Int32Buffer, tokens: int
    ) -> Program:
        """`forward` takes a buffer for a bucket of `tokens`, such as `empty`, on the device.

        `empty` has the bucket's full size. With packed page tables, other steps may be shorter.
        """

        def program(packed: Int32Buffer) -> Tensor:
            logits = forward(self.send(packed))
            self.flush()
            return logits

        program(empty)
        return program

    def flush(self) -> None:
        """Ends a program, on a device that only records operations until then."""
