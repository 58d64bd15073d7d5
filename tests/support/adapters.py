"""Seeded LoRA adapters written by PEFT, the same as GGUF, and PEFT in float32 as the reference."""

import json
import math
import re

import gguf
import numpy as np
from safetensors.numpy import load_file

from arriero.model.adapters.opening import open_adapter
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
THREE = {
    "narrow": {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]},
    "wide": {"r": 16, "lora_alpha": 4, "use_rslora": True, "target_modules": ATTENTION + MLP},
    "mixed": {
        "r": 8,
        "lora_alpha": 8,
        "target_modules": ["k_proj", *MLP],
        "rank_pattern": {"down_proj": 5},
        "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 20},
    },
}
"""LoraConfig's arguments for adapters of different ranks and targets. The ranks sum to 27."""


def _model(base):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager"
    )


def make_adapter(folder, base, seed=0, strength=0.3, **config):
    """`strength` is about the size of each module's change, for an input of unit size."""
    import peft
    import torch

    config = {"r": 4, "target_modules": ATTENTION + MLP, "task_type": "CAUSAL_LM"} | config
    model = peft.get_peft_model(_model(base), peft.LoraConfig(**config))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name and weight.dim() == 2:
                spread = (strength if "lora_B" in name else 1) / math.sqrt(weight.shape[1])
                weight.normal_(0, spread, generator=generator)
    model.save_pretrained(folder)
    return folder


def make_three(folder, base, strength=0.3):
    """The folders of `THREE`, by name."""
    return {
        name: make_adapter(folder / name, base, seed, strength, **config)
        for seed, (name, config) in enumerate(THREE.items(), 1)
    }


def load_adapter(source, base, cache_dir):
    """An `Adapter` for a backend. `base` is a checkpoint's folder or its GGUF."""
    cache = Cache(cache_dir)
    return open_adapter(str(source), cache).load(open_checkpoint(str(base), cache))


def as_gguf(path, adapter, base, dtype=np.float32, **metadata):
    """As llama.cpp's converter writes it. That has one alpha, so use a plain adapter."""
    config = json.loads((base / "config.json").read_text())
    architecture = {"mistral": "llama"}.get(config["model_type"], config["model_type"])
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    alpha = json.loads((adapter / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32("adapter.lora.alpha", alpha)
    for key, value in metadata.items():
        writer.add_string(key, value)
    for key, matrix in load_file(adapter / "adapter_model.safetensors").items():
        module, side = re.fullmatch(r"base_model\.model\.(.+)\.lora_(.)\.weight", key).groups()
        if architecture == "llama" and side == "B" and module.endswith(("q_proj", "k_proj")):
            halves = matrix.reshape(-1, 2, head_dim // 2, matrix.shape[1])
            matrix = halves.swapaxes(1, 2).reshape(matrix.shape)
        writer.add_tensor(f"{names[module]}.weight.lora_{side.lower()}", matrix.astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class PeftOracle:
    def __init__(self, base, adapters):
        """`adapters` has each one's folder by name."""
        import peft

        (name, folder), *others = adapters.items()
        self.model = peft.PeftModel.from_pretrained(_model(base), folder, adapter_name=name)
        for name, folder in others:
            self.model.load_adapter(folder, adapter_name=name)
        self.model.eval()

    def logprobs(self, tokens, adapter=None):
        """[position, vocabulary]: the distribution of the next token. None is the base model."""
        import torch

        with torch.no_grad():
            output = self.model(torch.tensor([tokens]), adapter_names=[adapter or "__base__"])
        return output.logits[0].log_softmax(-1).numpy()

    def token_logprobs(self, tokens, adapter=None):
        """Of each token but the first, given those before it."""
        return self.logprobs(tokens, adapter)[range(len(tokens) - 1), tokens[1:]]
