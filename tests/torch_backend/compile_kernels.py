"""Compiles each launch that attention makes, with no GPU, and prints a line of JSON for each.

It is a separate program, since Triton chooses its interpreter or its compiler when it is imported.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from arriero.backends.contract import Capacity
from arriero.backends.paged.layout import Shapes, step_packing
from arriero.backends.torch.attention import kernels
from arriero.backends.torch.attention.interface import Layer

TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}
TYPES |= {torch.int32: "*i32", int: "i32", float: "fp32"}
LLAMA, GEMMA = Layer(32, 8, 128, 0.1), Layer(16, 8, 256, 0.1, window=4096, softcap=50.0)


class Compiling:
    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        return self._compile

    def _compile(self, *values, num_stages=3, **constants):
        names = self._kernel.arg_names
        signature = dict.fromkeys(names, "constexpr")
        for name, value in zip(names, values, strict=False):
            signature[name] = TYPES[getattr(value, "dtype", type(value))]
        # A real launch gives this alignment hint, which allows wide and asynchronous loads.
        aligned = {(n,): [["tt.divisibility", 16]] for n, v in enumerate(values) if _aligned(v)}
        for sm in (80, 90):
            source = ASTSource(self._kernel, signature, constants, aligned)
            done = triton.compile(source, GPUTarget("cuda", sm, 32), {"num_stages": num_stages})
            sizes = {"cubin_bytes": len(done.asm["cubin"]), "shared_bytes": done.metadata.shared}
            print(json.dumps({"kernel": self._kernel.__name__, "sm": sm} | sizes))


def _aligned(value):
    number = value.data_ptr() if isinstance(value, torch.Tensor) else value
    return isinstance(number, int) and number % 16 == 0


if __name__ == "__main__":
    for name in ("store", "attend", "merge"):
        setattr(kernels, name, Compiling(getattr(kernels, name)))
    shapes = Shapes(Capacity(128, 8192, 8192, 512, 128, 16))
    cases = (LLAMA, torch.bfloat16, 1), (LLAMA, torch.bfloat16, 512), (GEMMA, torch.float16, 32)
    for layer, dtype, tokens in cases:
        packing = step_packing(shapes, tokens)
        step = packing.parts(torch.zeros(packing.size, dtype=torch.int32))
        queries = torch.zeros(tokens, layer.heads, layer.head_dim, dtype=dtype)
        keys = queries[:, : layer.kv_heads]
        cache = torch.zeros(1, 16, layer.kv_heads, 2, layer.head_dim, dtype=dtype)
        kernels.paged_attention(step, layer, cache, queries, keys, keys)
