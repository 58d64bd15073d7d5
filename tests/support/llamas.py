"""Llama 3.1's true dimensions: as facts, and as files whose weights are a hole."""

import json
import math
import os

import gguf
import numpy as np

from arriero.model.architectures.llama_config import parse_config
from arriero.model.architectures.rope import RopeOverride
from arriero.model.conversion.tensors import gguf_namer
from arriero.planning.facts import ModelFacts

LLAMA31_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
LLAMA32_1B = LLAMA31_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
LLAMA31_70B = LLAMA31_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
LLAMA31_405B = LLAMA31_8B | {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
}


def facts_of(raw, **changes):
    config = parse_config(raw, RopeOverride())
    parameters = sum(map(math.prod, config.tensor_shapes().values()))
    same = ("layers", "hidden_size", "intermediate_size", "heads", "kv_heads", "head_dim")
    fields = {name: getattr(config, name) for name in (*same, "vocab_size", "context_length")}
    fields |= {"format": "safetensors", "architecture": "llama", "revision": "c0ffee"}
    fields |= {"parameters": parameters, "weight_type": "BF16", "weight_bytes": 2 * parameters}
    return ModelFacts(**fields | {"rope_scaling": "llama3"} | changes)


FACTS_8B, FACTS_70B, FACTS_405B = map(facts_of, (LLAMA31_8B, LLAMA31_70B, LLAMA31_405B))
FACTS_1B = facts_of(LLAMA32_1B, revision="decade")
FACTS_Q4 = facts_of(LLAMA31_8B, format="gguf", weight_type="Q4_K_M", weight_bytes=4_912_898_048)


def _as_fp8(name, rows, columns):
    """As Meta publishes 405B: only the feed-forward networks, with a scale for each row."""
    if ".mlp." in name:
        return {"weight": ("F8_E4M3", rows, columns), "weight_scale": ("F32", rows, 1)}
    return {"weight": ("BF16", rows, columns)}


def _as_awq(name, rows, columns):
    groups = columns // 128
    packed = {"qweight": ("I32", columns, rows // 8), "qzeros": ("I32", groups, rows // 8)}
    return packed | {"scales": ("F16", groups, rows)}


FP8 = {"quant_method": "fbgemm_fp8"}, _as_fp8
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}, _as_awq
_BYTES = {"F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4}


def sparse_safetensors(folder, config, quantization=None):
    """The tensors' names and shapes are transformers', but for those of FP8 or AWQ."""
    import torch
    import transformers

    from tests.support.checkpoints import add_tokenizer, edit_json

    config = transformers.AutoConfig.for_model(**config)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = transformers.LlamaForCausalLM(config).state_dict()
    header, end = {}, 0
    for name, weight in weights.items():
        parts = {"weight": ("BF16", *weight.shape)}
        if quantization and name.endswith("_proj.weight"):
            parts = quantization[1](name, *weight.shape)
        for part, (dtype, *shape) in parts.items():
            start, end = end, end + _BYTES[dtype] * math.prod(shape)
            entry = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            header[name.removesuffix("weight") + part] = entry
    if quantization:
        edit_json(folder / "config.json", quantization_config=quantization[0])
    add_tokenizer(folder)
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    return folder


def sparse_q4_k_m(path, raw):
    config, types = parse_config(raw, RopeOverride()), gguf.GGMLQuantizationType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    gguf_name, total = gguf_namer("llama", config.layers), 0
    for number, (name, shape) in enumerate(config.tensor_shapes().items()):
        wide = "lm_head" in name or (number % 2 and ("v_proj" in name or "down_proj" in name))
        kind = types.F32 if len(shape) == 1 else types.Q6_K if wide else types.Q4_K
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        nbytes = math.prod(shape) // weights * size
        writer.add_tensor_info(gguf_name(name), shape, np.dtype(np.float32), nbytes, kind)
        total += nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + 32 + total)
    return path
