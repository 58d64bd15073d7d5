"""As compile_kernels.py, for one layer of each kind of latent attention at its real size.

python -m tests.torch_backend.compile_latent_kernels [MODEL ...] [--sm 80 89 90]
"""

import torch
import transformers

from arriero.backends.contract import Capacity
from arriero.backends.torch.attention.interface import PAGED
from arriero.backends.torch.devices.triton_device import TritonDevice
from arriero.backends.torch.layers.registry import cached_layers
from arriero.backends.torch.model.rank_model import RankModel
from tests.torch_backend.compile_kernels import main

# The family, whose defaults are the real sizes, the type, and one rank's heads.
MODELS = {
    "deepseek-v3": ("deepseek_v3", "bfloat16", 16),
    "deepseek-v3.2": ("deepseek_v32", "bfloat16", 128),
    "deepseek-v3 whole": ("deepseek_v3", "float16", 128),
    "deepseek-v2-lite": ("deepseek_v2", "bfloat16", 16),
    "glm-5": ("glm_moe_dsa", "bfloat16", 8),
    "glm-4.7-flash": ("glm4_moe_lite", "bfloat16", 20),
    "minicpm3": ("minicpm3", "bfloat16", 40),
    "float32": ("deepseek_v3", "float32", 16),
    "float32 sparse": ("deepseek_v32", "float32", 16),
}


def steps_of(name, sm):
    family, dtype, heads = MODELS[name]
    sizes = {"num_hidden_layers": 1, "num_attention_heads": heads, "num_key_value_heads": heads}
    config = transformers.AutoConfig.for_model(family, first_k_dense_replace=1, **sizes)
    device = TritonDevice()
    device.target, device.capability = torch.device("meta"), divmod(sm, 10)
    device.send = lambda array: torch.from_numpy(array).to("meta")
    with device.target:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.set_attn_implementation(PAGED)
    shapes = device.shapes(Capacity(256, 202752, 0, 512, 256, 256))
    return RankModel(model, [], shapes, device, cached=cached_layers(model)).compile


if __name__ == "__main__":
    main(MODELS, steps_of)
