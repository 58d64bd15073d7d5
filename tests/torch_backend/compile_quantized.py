"""As compile_kernels.py, for the kernels of quantized weights at real sizes.

python -m tests.torch_backend.compile_quantized [FORMAT:SM ...]
"""

import json
import sys
from dataclasses import replace

import torch

from arriero.backends.torch.kernels import quantized_matmul
from arriero.backends.torch.kernels.grouped_matmul import sort_by_expert
from tests.support.quantized_matrices import FORMATS, random_matrix
from tests.torch_backend.compile_kernels import compiled_by, resources


def launches(name):
    """A linear layer at each size of step, and a decode step of 32 experts."""
    inputs = 2880 if name == "mxfp4" else 8192
    small, _ = random_matrix(name, 128, inputs, "cpu")

    def enlarged(experts):
        tensors = {}
        for key, each in vars(small).items():
            if isinstance(each, torch.Tensor):
                rows = each.shape[1] * (1 if key in ("groups", "order") else 32)
                tensors[key] = each.new_empty((experts, rows, *each.shape[2:]), device="meta")
        return replace(small, **tensors)

    def run():
        for tokens in quantized_matmul.TOKEN_COUNTS:
            x = torch.empty(tokens, inputs, dtype=torch.bfloat16, device="meta")
            quantized_matmul.linear(x, enlarged(1))
        chosen = torch.empty(8, 4, dtype=torch.long, device="meta")
        quantized_matmul.grouped(x[:8], enlarged(32), chosen.flatten(), sort_by_expert(chosen, 32))

    return run


if __name__ == "__main__":
    for case in sys.argv[1:] or [f"{name}:{sm}" for name in FORMATS for sm in (80, 89, 90)]:
        name, sm = case.split(":")
        quantized_matmul.has_float8 = lambda _, sm=sm: int(sm) >= 89
        for kernel in compiled_by(launches(name), int(sm)):
            print(json.dumps({"format": name, "sm": int(sm)} | resources(kernel)), flush=True)
