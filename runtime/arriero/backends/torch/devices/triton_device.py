"""The part of the CUDA path that needs only Triton, and so also runs in its interpreter."""

from typing import Any

from arriero.backends.contract import Capacity
from arriero.backends.paged.layout import Shapes
from arriero.backends.torch.attention.interface import Attend, Step
from arriero.backends.torch.attention.kernels import TritonAttention
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.model.experts import experts_implementation, route_llama4
from arriero.backends.torch.model.fused_layers import fuse_layers
from arriero.backends.torch.quantization.kernel_check import use_quantized_kernels

_BUCKETS_PER_DOUBLING = 4  # Padding is then under a fifth of a large step, with 24 graphs in all.


class TritonDevice(Device):
    fixed_shapes = True
    capability = 8, 0
    """The compute capability."""

    def shapes(self, capacity: Capacity) -> Shapes:
        return Shapes(
            capacity, self.least_bucket, subdivisions=_BUCKETS_PER_DOUBLING, packed_tables=True
        )

    def use_kernels(self, model: Any) -> None:
        model.config._experts_implementation = experts_implementation(self.capability, model)
        route_llama4(model)
        use_quantized_kernels(model, check=self.target.type == "cuda")
        fuse_layers(model)

    def attention(self, step: Step, shapes: Shapes) -> Attend:
        return TritonAttention(step, self.capability)
