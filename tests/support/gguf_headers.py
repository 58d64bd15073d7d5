"""Headers of many GGUF architectures, for which llama.cpp itself makes up the tensors."""

import ctypes

import numpy as np

from arriero.backends.llamacpp.library import first_error, initialize, llama
from arriero.backends.llamacpp.model import model_params
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from tests.support.checkpoints import ONE_THREAD
from tests.support.hybrid_gguf import write_header

POINTER, INT, TEXT = ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p
NORM = {"blk.0.attn_norm.weight": np.zeros(8, np.float32)}
PLAIN = {
    "context_length": 65536,
    "embedding_length": 256,
    "block_count": 9,
    "vocab_size": 64,
    "feed_forward_length": 64,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.layer_norm_epsilon": 1e-6,
}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
WINDOW = {"attention.sliding_window": 512}
SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 512, "ssm.state_size": 64, "ssm.time_step_rank": 8}
MAMBA2 = SSM | {"ssm.group_count": 2}
SOME_HEADS = {"attention.head_count_kv": [0, 0, 2] * 3}
NO_HEADS = {"attention.head_count": 0, "attention.head_count_kv": 0}
LATENT = EXPERTS | {
    "attention.head_count_kv": 1,
    "attention.key_length": 192,
    "attention.value_length": 128,
    "attention.key_length_mla": 128,
    "attention.value_length_mla": 64,
    "attention.kv_lora_rank": 128,
    "attention.q_lora_rank": 64,
    "rope.dimension_count": 64,
    "expert_shared_count": 1,
    "expert_gating_func": 2,
}
INDEXER = {"attention.indexer.head_count": 2, "attention.indexer.key_length": 128}
INDEXER |= {"attention.indexer.top_k": 64}
MTP = {"nextn_predict_layers": 1}
HEADERS = {
    "gemma2": {},
    "gemma3": WINDOW,
    "gemma4": WINDOW
    | {"attention.sliding_window_pattern": [True, True, False] * 3, "attention.shared_kv_layers": 3}
    | {"attention.key_length": 128, "attention.value_length": 128, "attention.key_length_swa": 64}
    | {"attention.value_length_swa": 64, "embedding_length_per_layer_input": 0},
    "gpt-oss": WINDOW | EXPERTS,
    "llama4": EXPERTS | {"interleave_moe_layer_step": 1},
    "phi3": WINDOW,  # llama.cpp ignores this one's window.
    "smallthinker": WINDOW | EXPERTS | {"expert_gating_func": 1},
    "deepseek2": LATENT,
    "deepseek32": LATENT | INDEXER | MTP,
    "glm-dsa": LATENT | INDEXER | {"context_length": 1 << 20},
    "qwen35": MAMBA2 | MTP | {"rope.dimension_sections": [8, 8, 16, 0]},
    "qwen3next": MAMBA2 | EXPERTS,
    "nemotron_h": MAMBA2 | SOME_HEADS | {"feed_forward_length": [0, 64, 0] * 3},
    "granitehybrid": MAMBA2 | SOME_HEADS,
    "falcon-h1": MAMBA2,
    "jamba": SSM | SOME_HEADS,
    "lfm2": SOME_HEADS | {"shortconv.l_cache": 33},
    "kimi-linear": LATENT
    | {"attention.head_count_kv": [0, 0, 1] * 3, "ssm.conv_kernel": 4, "kda.head_dim": 64},
    "mamba": SSM | NO_HEADS,
    "rwkv6": NO_HEADS | {"wkv.head_size": 64, "time_mix_extra_dim": 8, "time_decay_extra_dim": 8},
}


def function(name, result, *arguments):
    initialize()
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama._lib))


def header(folder, architecture, keys=(), tensors=NORM, name="model.gguf"):
    others = {"tokenizer.ggml.model": "no_vocab"}
    path = write_header(folder / name, architecture, PLAIN | dict(keys), tensors, **others)
    return open_checkpoint(str(path), Cache(folder))


class _GgufParams(ctypes.Structure):
    _fields_ = [("no_alloc", ctypes.c_bool), ("context", POINTER)]


def made_up_model(path, allocates=True):
    """llama.cpp's handle of a model with the file's keys and seeded weights."""
    rng, params = np.random.default_rng(0), model_params(ONE_THREAD)
    params.no_alloc, params.load_mode = not allocates, llama.LLAMA_LOAD_MODE_NONE
    params.load_mtp = True  # It cannot skip a tensor that it has made up.

    @ctypes.CFUNCTYPE(None, POINTER, POINTER)
    def fill(tensor, _):
        name = function("ggml_get_name", TEXT, POINTER)(tensor)
        values = rng.normal(0, 0.06, function("ggml_nelements", ctypes.c_int64, POINTER)(tensor))
        values += b"norm" in name or name.endswith(b"scale")
        values = (-abs(values) if name.endswith(b"ssm_a") else values).astype(np.float32)
        if data := function("ggml_get_data", POINTER, POINTER)(tensor):
            ctypes.memmove(data, values.ctypes.data, values.nbytes)

    read = function("gguf_init_from_file", POINTER, TEXT, _GgufParams)
    init = function("llama_model_init_from_user", POINTER, POINTER, POINTER, POINTER, type(params))
    model = init(read(bytes(path), _GgufParams(True)), fill, None, params)
    assert model, first_error()
    return model
