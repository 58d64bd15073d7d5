"""As compile_kernels.py, for hybrid models. The steps run on the meta device, with no data.

python -m tests.torch_backend.compile_recurrent [MODEL ...] [--sm 80 89 90]
"""

from functools import partial

import torch
import transformers

from arriero.backends.contract import Capacity
from arriero.backends.paged.layout import step_packing
from arriero.backends.torch.devices.triton_device import TritonDevice
from arriero.backends.torch.layers.base import StepContext
from arriero.backends.torch.layers.registry import cached_layers
from tests.torch_backend.compile_kernels import main

# Beside these, the defaults of each family's config are those of a real model.
MODELS = {
    "qwen3.5-27b": ("qwen3_5_text", "bfloat16", {"linear_num_value_heads": 48}),
    "nemotron-nano": ("nemotron_h", "bfloat16", {"mamba_num_heads": 64}),
    "nemotron-56b": ("nemotron_h", "bfloat16", {"mamba_num_heads": 256, "ssm_state_size": 256}),
    "qwen3-next": ("qwen3_next", "float16", {}),
    "olmo": ("olmo_hybrid", "bfloat16", {}),
    "granite": ("granitemoehybrid", "bfloat16", {"mamba_d_state": 128}),
    "falcon": ("falcon_h1", "bfloat16", {"mamba_d_ssm": 3072, "mamba_n_heads": 24}),
    "lfm2": ("lfm2", "bfloat16", {"full_attn_idxs": [2]}),
    "float32": ("qwen3_5_text", "float32", {}),
    "float32-56b": ("nemotron_h", "float32", {"ssm_state_size": 256}),
}


@torch.no_grad()
def run_each_bucket(name):
    family, dtype, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=4, **sizes)
    device = TritonDevice()
    device.target = torch.device("meta")
    shapes = device.shapes(Capacity(128, 131072, 0, 8192, 1024, 128, recurrent=True))
    with device.target:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        layer = cached_layers(model)[0]
        pools = layer.new_cache(shapes, device, model.dtype)
        for bucket in shapes.token_buckets:
            packing = step_packing(shapes, bucket)
            parts = packing.parts(torch.empty(packing.size, dtype=torch.int32))
            hidden = torch.empty(1, bucket, config.hidden_size, dtype=model.dtype)
            layer.forward(StepContext(parts, shapes, device), pools, hidden)


if __name__ == "__main__":
    main(MODELS, lambda name, _: partial(run_each_bucket, name))
