"""What a layer of our own is given, and what it must provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from arriero.backends.paged.layout import Shapes
from arriero.backends.torch.attention.interface import Step
from arriero.backends.torch.devices.base import Device


@dataclass(frozen=True)
class StepContext:
    parts: Step
    """As tensors on the device."""
    shapes: Shapes
    device: Device
    shared: dict[object, Any] = field(default_factory=dict)
    """For what a step's layers compute once, such as indices."""


class CachedLayer(ABC):
    """Takes over the `forward` of a transformers module, and uses that module's weights."""

    attends: ClassVar[bool]
    """Whether the module's own code calls transformers' attention interface."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def values_per_token(self) -> int:
        """What it caches for each token, in the model's dtype."""
        return 0

    @property
    def state_bytes(self) -> int:
        """What it keeps for each slot."""
        return 0

    @abstractmethod
    def new_cache(self, shapes: Shapes, device: Device, dtype: Any) -> tuple[Tensor, ...]:
        """Its state pool if it has `state_bytes`, and otherwise its KV cache."""

    @abstractmethod
    def forward(
        self, step: StepContext, cache: tuple[Tensor, ...], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Takes and returns what the module's own does, for one flat [1, tokens, size] step."""
