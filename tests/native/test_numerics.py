"""With float32 weights, the top 64 logprobs at every position match those of transformers."""

import sys
from unittest import mock

import numpy as np
import pytest

from arriero.model.architectures.rope import RopeOverride
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import TOKENS, copy_with, make_tiny, rewrite_gguf, to_gguf
from tests.support.native_backend import INSTRUCTION_SETS, load_native
from tests.support.numerics import LLAMA3, errors, scores, worst
from tests.support.oracle import Oracle

SAME = 0.005  # A cached value may still round the other way.
WINDOW = {"sliding_window": 19}  # The prompts are ten times as long.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]} | WINDOW
VARIANTS = {
    "llama 2": {"num_key_value_heads": 4},
    "llama 3.1": {"rope_scaling": LLAMA3 | {"rope_theta": 500000.0}, "head_dim": 128},
    "tied, with biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "linear scaling": {"rope_scaling": LINEAR, "rms_norm_eps": 0.01},
    "yarn with its own factor": {"rope_scaling": YARN | {"attention_factor": 1.5}},
    "odd sizes": {"hidden_size": 70, "intermediate_size": 45, "vocab_size": 391, "head_dim": 10}
    | {"num_attention_heads": 7, "num_key_value_heads": 1},
    "llama, which ignores a window": {"use_sliding_window": True} | WINDOW,
    "mistral": {"family": "mistral", "num_key_value_heads": 1, "head_dim": 80} | WINDOW,
    "qwen2": {"family": "qwen2", "use_sliding_window": True} | ALTERNATING,
    "qwen3": {"family": "qwen3", "head_dim": 24, "rope_scaling": YARN}
    | {"use_sliding_window": True, "max_window_layers": 1, **WINDOW},
}


class HalfCacheOracle(Oracle):
    """Rounds keys and values to float16, as the KV cache does."""

    def logprobs(self, tokens):
        module = sys.modules[type(self.model).__module__]
        exact = module.eager_attention_forward

        def rounded(layer, queries, keys, values, *args, **options):
            keys, values = keys.half().float(), values.half().float()
            return exact(layer, queries, keys, values, *args, **options)

        with mock.patch.object(module, "eager_attention_forward", rounded):
            return super().logprobs(tokens)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family(variant, tmp_path):
    oracle = HalfCacheOracle(folder := make_tiny(tmp_path, **VARIANTS[variant]))
    for kernels in INSTRUCTION_SETS:
        by_case = errors(load_native(folder, "F32", threads=2, kernels=kernels), oracle, TOKENS)
        assert max(by_case.values()) < SAME, (kernels, by_case)


@pytest.mark.parametrize(
    ("keys", "rope"), [({}, RopeOverride("linear", 4)), ({"llama.rope.scale_linear": 4.0}, None)]
)
def test_a_split_gguf_scaled_by_an_option_or_by_the_oldest_key(keys, rope, tmp_path):
    folder = make_tiny(tmp_path / "model")
    rewrite_gguf(to_gguf(folder, tmp_path / "whole.gguf"), tmp_path / "split.gguf", keys, parts=2)
    backend = load_native(tmp_path / "split-00001-of-00002.gguf", rope=rope)
    oracle = HalfCacheOracle(copy_with(folder, tmp_path / "scaled", rope_scaling=LINEAR))
    assert worst(*scores(backend, TOKENS), oracle.logprobs(TOKENS)) < SAME


@pytest.mark.parametrize("window", [None, 300])
def test_a_long_context_gives_the_same_bits_in_any_batch_and_on_any_threads(window, tmp_path):
    """Single tokens on many threads split the context, and long chunks do not."""
    folder = make_tiny(tmp_path, "mistral", sliding_window=window, max_position_embeddings=1024)
    tokens = np.random.default_rng(1).integers(4, 384, 900).tolist()
    sizes = RequestedLimits(kv_cache_tokens=2048, slots=4)
    [exact] = scores(load_native(folder, "F32", sizes), tokens)
    assert worst(exact, HalfCacheOracle(folder).logprobs(tokens)) < SAME

    [whole] = scores(load_native(folder, "Q8_0", sizes), tokens)
    backend = load_native(folder, "Q8_0", sizes, threads=5)
    first, _ = scores(backend, tokens[:871], tokens[::-1], stride=29)
    [rest] = scores(backend, tokens, start=870, stride=1)
    assert first + rest == whole
