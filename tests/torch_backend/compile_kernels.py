"""Compiles each kernel that a model's steps launch, with no GPU. Prints a line of JSON for each.

    python -m tests.torch_backend.compile_kernels [MODEL ...] [--sm 80 89 90]

The models run on torch's meta device, which has no data. So a step fails here if it reads a value
on the host or has a shape that depends on one, as it would in a CUDA graph's capture.
This is a separate program, since Triton chooses its interpreter or its compiler when imported.
"""

import argparse
import json
import re
import subprocess
import tempfile
from functools import partial

import torch
import transformers
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from arriero.backends.contract import Capacity
from arriero.backends.torch.attention.interface import PAGED, Layer
from arriero.backends.torch.devices.triton_device import TritonDevice
from arriero.backends.torch.model.experts import TRITON_EXPERTS
from arriero.backends.torch.model.fusion import fuse
from arriero.backends.torch.model.rank_model import RankModel

QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# The family, the type, the hidden and MLP sizes, one layer's attention, and further config.
MODELS = {
    "llama-8b": ("llama", "bfloat16", 4096, 14336, Layer(32, 8, 128, 0.1), {}),
    "gemma2-9b": ("gemma2", "float16", 3584, 14336, Layer(16, 8, 256, 0.1, 4096, 50.0), {}),
    # Qwen3-30B-A3B, but with Llama's KV heads, so that attention is not compiled again.
    "qwen3-moe": ("qwen3_moe", "bfloat16", 2048, 6144, Layer(32, 8, 128, 0.1), QWEN_EXPERTS),
    "unfused": ("granite", "bfloat16", 4096, 12800, Layer(32, 8, 128, 0.1), {}),
    "gemma2-27b": ("gemma2", "bfloat16", 4608, 36864, Layer(32, 16, 128, 0.1, 4096, 50.0), {}),
    "gemma3-1b": ("gemma3_text", "bfloat16", 1152, 6912, Layer(4, 1, 256, 0.1, 512), {}),
    "mixtral": ("mixtral", "float16", 4096, 14336, Layer(32, 8, 128, 0.1, 4096), {}),
    "phi3-mini": ("phi3", "bfloat16", 3072, 8192, Layer(32, 32, 96, 0.1, 2047), {}),
    "qwen2-7b": ("qwen2", "bfloat16", 3584, 18944, Layer(28, 4, 128, 0.1), {}),
    "smollm2": ("llama", "bfloat16", 576, 1536, Layer(9, 3, 64, 0.1), {}),
    "llama-1b": ("llama", "bfloat16", 2048, 8192, Layer(32, 8, 64, 0.1), {}),
    "gpt-oss": ("gpt_oss", "bfloat16", 2880, 2880, Layer(64, 8, 64, 0.1, 128), {}),
    "mimo-v2": (
        *("mimo_v2_flash", "bfloat16", 4096, 16384, Layer(64, 8, 192, 0.1, 128, value_dim=128)),
        {
            "layer_types": ["sliding_attention"],
            "num_key_value_heads": 4,
        },  # Such a layer doubles it.
    ),
    "mimo-v2-full": (
        *("mimo_v2_flash", "bfloat16", 4096, 16384, Layer(64, 4, 192, 0.1, value_dim=128), {}),
    ),
    "llama4": (
        *("llama4_text", "bfloat16", 5120, 8192),
        *(Layer(40, 8, 128, 0.1, 8192, chunked=True, temperature=(8192, 0.1)), {}),
    ),
    "gemma4-26b": ("gemma4_text", "bfloat16", 2816, 2112, Layer(16, 2, 512, 0.1), {}),
    "gemma4-26b-window": ("granite", "bfloat16", 2816, 2112, Layer(16, 8, 256, 0.1, 1024), {}),
    "float32": ("qwen3_moe", "float32", 2048, 6144, Layer(32, 4, 128, 0.1), QWEN_EXPERTS),
}


class AbsentGpu:
    """As much of a driver as Triton needs to specialize a launch and to compile it."""

    def __init__(self, sm):
        self.sm = sm

    def get_current_device(self):
        return self.sm  # Triton keeps a target and kernels for each device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.sm, 32)


def compiled_by(launches, sm):
    """Calls `launches`, and returns the distinct kernels that it would have run on such a card."""
    triton.runtime.driver.set_active(AbsentGpu(sm))
    run, found = triton.JITFunction.run, {}

    def only_compile(self, *values, warmup, **options):
        kernel = run(self, *values, warmup=True, **options)
        found[kernel.hash] = kernel

    triton.JITFunction.run = only_compile
    try:
        launches()
    finally:
        triton.JITFunction.run = run
    return list(found.values())


def resources(kernel):
    """A thread's registers and its bytes of local memory, where spills go, and shared bytes."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "kernel": kernel.name,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": kernel.metadata.shared + int(usage["SHARED"]),
    }


def steps_of(name, sm):
    """Returns a function that runs one layer of the model at each bucket, as a start does."""
    family, dtype, hidden, inner, layer, more = MODELS[name]
    heads = {"num_attention_heads": layer.heads, "num_key_value_heads": layer.kv_heads}
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "head_dim": layer.head_dim}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **heads | sizes | more)
    device = TritonDevice()
    device.target, device.capability = torch.device("meta"), divmod(sm, 10)
    device.send = lambda array: torch.from_numpy(array).to("meta")
    with device.target:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.set_attn_implementation(PAGED)
    fuse(model, norms=True, packed=False)
    device.use_kernels(model)
    model.config._experts_implementation = TRITON_EXPERTS  # Hopper takes it too, in float16.
    shapes = device.shapes(Capacity(1024, 131072, 0, 8192, 1024, 128))
    return RankModel(model, [layer], shapes, device).compile


@triton.jit
def hoard(values):
    """Holds 64 values in each thread of one warp, until it has their sum."""
    held = tl.load(values + tl.arange(0, 2048))
    tl.store(values + tl.arange(0, 2048), held + tl.sum(held, 0))


def main(models, steps_of):
    """`steps_of(name, sm)` gives a function that launches all of a model's kernels."""
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=list(models))
    parser.add_argument("--sm", nargs="+", type=int, default=[80, 89, 90])
    asked = parser.parse_args()
    for name in asked.models:
        if name == "spilling":  # Shows that a spill is seen.
            launch = partial(hoard[(1,)], torch.empty(2048), num_warps=1, maxnreg=32)
            [kernel] = compiled_by(launch, 80)
            print(json.dumps({"model": name, "sm": 80} | resources(kernel)))
            continue
        for sm in asked.sm:
            for kernel in compiled_by(steps_of(name, sm), sm):
                print(json.dumps({"model": name, "sm": sm} | resources(kernel)), flush=True)


if __name__ == "__main__":
    main(MODELS, steps_of)
