"""Tiny GGUFs with a state or a window, written from seeded transformers models: their oracles."""

import json
import math
from dataclasses import dataclass, replace
from functools import cache

import gguf
import numpy as np

from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from tests.support.checkpoints import BOS, END_OF_TEXT, ONE_THREAD, TEMPLATE, _tiny_tokenizer
from tests.support.plans import load_llamacpp

VOCABULARY, HIDDEN, LAYERS, CONTEXT, WINDOW = 384, 64, 4, 2048, 8
KEY_HEADS, VALUE_HEADS, HEAD = 2, 4, 16  # Of linear attention.
_ATTENTION = {
    "intermediate_size": 128,
    "max_position_embeddings": CONTEXT,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
_ATTENTION_KEYS = {
    "feed_forward_length": 128,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 32,
    "attention.value_length": 32,
    "rope.freq_base": 10000.0,
}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}


@dataclass(frozen=True)
class Family:
    model_type: str
    config: dict
    keys: dict
    """The same in GGUF's terms."""


FAMILIES = {
    "qwen35": Family(
        "qwen3_5_text",
        _ATTENTION
        | {"linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": VALUE_HEADS}
        | {"linear_key_head_dim": HEAD, "linear_value_head_dim": HEAD}
        | {"layer_types": ["linear_attention", "full_attention"] * 2}
        | {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}},
        _ATTENTION_KEYS
        | {"ssm.conv_kernel": 4, "ssm.state_size": HEAD, "ssm.group_count": KEY_HEADS}
        | {"ssm.time_step_rank": VALUE_HEADS, "ssm.inner_size": VALUE_HEADS * HEAD}
        | {"full_attention_interval": 2, "rope.dimension_count": 8}
        | {"rope.dimension_sections": [2, 1, 1, 0]},
    ),
    "mamba2": Family(
        "mamba2",
        {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 16}
        | {"layer_norm_epsilon": 1e-6},
        {"feed_forward_length": 0, "attention.head_count": 0, "ssm.conv_kernel": 4}
        | {"ssm.inner_size": 128, "ssm.state_size": 16, "ssm.time_step_rank": 8}
        | {"ssm.group_count": 1},
    ),
    "gemma3": Family(
        "gemma3_text",
        _ATTENTION
        | {"sliding_window": WINDOW, "query_pre_attn_scalar": 32}
        | {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
        | {"rope_parameters": {"sliding_attention": _ROPE, "full_attention": _ROPE}},
        _ATTENTION_KEYS
        | {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 4},
    ),
}
"""By GGUF architecture: a hybrid, a model with no attention, and one with sliding windows."""


@cache
def oracle(architecture):
    import torch
    import transformers

    family = FAMILIES[architecture]
    sizes = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": LAYERS}
    config = transformers.AutoConfig.for_model(
        family.model_type, tie_word_embeddings=False, **sizes | family.config
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):  # So that the state outlasts a short text.
                weight.uniform_(-3.0, -1.0, generator=generator)
            elif weight.dim() == 1:
                weight.add_(0.2 * torch.randn(weight.shape, generator=generator))
            else:
                weight.normal_(0.0, 1 / math.sqrt(weight[0].numel()), generator=generator)
    return model.eval()


def oracle_logprobs(architecture, tokens):
    """[position, vocabulary]: the distribution of the token after each position."""
    import torch

    with torch.no_grad():
        logits = oracle(architecture)(torch.tensor([tokens]), use_cache=False).logits[0]
    return logits.log_softmax(-1).numpy()


def write_header(path, architecture, keys, tensors, **others):
    """`keys` go under the architecture's name, and `others` as they are."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({f"{architecture}.{k}": v for k, v in keys.items()} | others).items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind.UINT32 if kind == kind.INT32 and value >= 0 else kind)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_gguf(architecture, folder, **keys):
    sizes = {"context_length": CONTEXT, "embedding_length": HIDDEN, "block_count": LAYERS}
    keys = sizes | {"attention.layer_norm_rms_epsilon": 1e-6} | FAMILIES[architecture].keys | keys
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names, tensors = gguf.get_tensor_name_map(numbers[architecture], LAYERS), {}
    for name, weight in oracle(architecture).state_dict().items():
        stored = names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        tensors[stored] = _as_stored(architecture, name, weight.numpy())
    path = folder / f"{architecture}.gguf"
    return write_header(path, architecture, keys, tensors, **_tokenizer_keys())


def _as_stored(architecture, name, weight):
    if name.endswith("A_log"):
        weight = -np.exp(weight)
    elif name.endswith("conv1d.weight"):
        weight = weight[:, 0]
    if architecture == "mamba2":
        if name.endswith((".A_log", ".D")):
            return weight[:, None]
        return weight[None] if name.endswith("mixer.norm.weight") else weight
    if "linear_attn" not in name:
        return weight + 1 if name.endswith("norm.weight") else weight
    if name.endswith("out_proj.weight"):
        return _tiled(weight.T).T
    if "qkv" in name or "conv1d" in name:
        queries_and_keys, values = np.split(weight, [2 * KEY_HEADS * HEAD])
        return np.concatenate([queries_and_keys, _tiled(values)])
    return weight if name.endswith("norm.weight") else _tiled(weight)


def _tiled(rows):
    """transformers has the value heads of one key head side by side, and ggml has them in turns."""
    heads = rows.reshape(KEY_HEADS, VALUE_HEADS // KEY_HEADS, -1)
    return heads.swapaxes(0, 1).reshape(rows.shape)


def _tokenizer_keys():
    model = json.loads(_tiny_tokenizer())["model"]
    keys = {
        "model": "gpt2",
        "pre": "llama-bpe",
        "bos_token_id": BOS,
        "eos_token_id": END_OF_TEXT,
        "tokens": sorted(model["vocab"], key=model["vocab"].get),
        "token_type": [3] * 4 + [1] * (VOCABULARY - 4),
        "merges": [" ".join(pair) for pair in model["merges"]],
    }
    return {f"tokenizer.ggml.{k}": v for k, v in keys.items()} | {
        "tokenizer.chat_template": TEMPLATE
    }


def load(architecture, folder, sizes, settings=ONE_THREAD):
    cache = Cache(folder / "cache")
    checkpoint = open_checkpoint(str(write_gguf(architecture, folder)), cache)
    return load_llamacpp(checkpoint, cache, settings, sizes)


def load_for_conformance(architecture, folder, sizes):
    """Windows get a pool of their own only if the KV cache is larger than that."""
    if architecture != "gemma3":
        return load(architecture, folder, sizes).backend
    backend = load(architecture, folder, replace(sizes, kv_cache_tokens=CONTEXT)).backend
    backend.capacity = replace(backend.capacity, total_tokens=sizes.kv_cache_tokens)
    return backend
