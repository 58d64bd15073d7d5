"""All that differs between devices. This class is the CPU; cuda.py and xla.py build on it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from arriero.backends import host
from arriero.backends.paged.layout import Shapes
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.torch.attention.cpu import CpuPagedAttention
from arriero.backends.torch.attention.interface import Attend, Layer, Step
from arriero.planning.memory import DeviceKind

Program = Callable[[Int32Buffer], Tensor]
"""From a step's buffer to its logits."""


class Device:
    backend = "torch"
    kind: DeviceKind = "cpu"
    name = "CPU"
    count = 1
    """Of the devices that a model is split over by default."""
    target = loads_on = torch.device("cpu")
    weight_type = "F32"
    """The default. Most CPUs multiply nothing faster."""
    page_tokens = 16
    least_bucket = 1
    fixed_shapes = False
    """Whether a step is padded to its bucket, and each bucket is warmed up."""
    fixed_sampler = False
    """Whether the sampler, too, must keep to a few programs."""
    run_ahead = False
    checked_tokens = 24
    """Of the text that is run at start, both plainly and through the cache."""
    experts: str | None = None
    """An implementation of mixtures of experts, in place of transformers' choice."""

    def free_memory(self) -> int:
        return host.available_memory()

    def keep_programs_in(self, folder: Path) -> None:
        """Called before anything is compiled."""

    def send(self, array: NDArray[Any]) -> Tensor:
        """Does not wait for the device."""
        return torch.from_numpy(array)

    def receive(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Starts the transfer. The result waits for it."""
        return tensor.numpy

    def cache_shape(self, layer: Layer) -> tuple[int, ...]:
        """Of one token."""
        return layer.kv_heads, 2, layer.head_dim

    def attention(self, step: Step, shapes: Shapes) -> Attend:
        return CpuPagedAttention(
            {name: part.numpy() for name, part in step.items()}, shapes.page_tokens
        )

    def compile(
        self, forward: Callable[[Tensor], Tensor], empty: Int32Buffer, tokens: int
    ) -> Program:
        """`forward` takes a buffer for a bucket of `tokens`, such as `empty`, on the device."""

        def program(words: Int32Buffer) -> Tensor:
            logits = forward(self.send(words))
            self.flush()
            return logits

        program(empty)
        return program

    def flush(self) -> None:
        """Ends a program, on a device that only records operations until then."""
