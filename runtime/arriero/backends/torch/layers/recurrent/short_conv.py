"""LFM2's gated short convolution."""

from typing import Any

from torch import Tensor

from arriero.backends.torch.layers.recurrent.interface import RecurrentOps
from arriero.backends.torch.layers.recurrent.layer import RecurrentLayer


class ShortConv(RecurrentLayer):
    def __init__(self, module: Any) -> None:
        super().__init__(module, module.conv)

    def mix(self, ops: RecurrentOps, pools: tuple[Tensor, ...], hidden: Tensor) -> Tensor:
        input_gates, output_gates, inputs = self.module.in_proj(hidden)[0].chunk(3, dim=-1)
        gated = output_gates * self._convolve(ops, pools[0], input_gates * inputs)
        output: Tensor = self.module.out_proj(gated[None])
        return output
