"""`RecurrentOps` on the Triton kernels."""

from functools import partial

from arriero.backends.torch.attention.interface import Step
from arriero.backends.torch.layers.recurrent.kernels.convolution import convolve
from arriero.backends.torch.layers.recurrent.kernels.scan import longest_chunks, scan


class TritonRecurrentOps:
    def __init__(self, step: Step) -> None:
        self.convolve = partial(convolve, step)
        self.scan = partial(scan, step, longest_chunks(step))
