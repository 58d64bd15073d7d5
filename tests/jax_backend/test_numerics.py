"""In float32, the top 64 logprobs at every position match those of transformers."""

import numpy as np
import pytest

from arriero.backends.contract import Chunk
from arriero.model.cache import Cache
from arriero.planning.errors import PlanError
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import (
    TOKENS,
    copy_with,
    distance,
    make_tiny,
    rewrite_gguf,
    to_gguf,
    token_logprobs,
)
from tests.support.jax_backend import load_jax
from tests.support.numerics import LLAMA3, TOP, errors, scores, worst
from tests.support.oracle import Oracle

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
TINY = {
    "llama 3.1": {"rope_scaling": LLAMA3 | {"rope_theta": 500000.0}, "head_dim": 128},
    "llama 2": {
        "num_key_value_heads": 4,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "mistral": {"family": "mistral", "num_key_value_heads": 1, "sliding_window": None},
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True, "rope_scaling": YARN},
    # The heads, vocabulary and MLP do not divide over four devices, so they are padded.
    "qwen3": {
        "family": "qwen3",
        "head_dim": 16,
        "num_attention_heads": 6,
        "vocab_size": 401,
        "intermediate_size": 99,
    },
}


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("variant", TINY)
def test_each_family(variant, devices, tmp_path):
    folder = make_tiny(tmp_path, **TINY[variant])
    backend = load_jax(folder, devices, stacked=devices > 1)
    assert max((by_case := errors(backend, Oracle(folder), TOKENS)).values()) < 1e-3, by_case


@pytest.mark.parametrize(
    ("devices", "scaling"), [(1, LLAMA3), (4, None)], ids=["llama3", "sharded"]
)
def test_smollm2(devices, scaling, smollm, oracle, tmp_path):
    folder = smollm
    if scaling:
        oracle = Oracle(folder := copy_with(smollm, tmp_path / "scaled", rope_scaling=scaling))
    tokens = oracle.tokenizer.encode("The mule driver counted one, two, three, four, five. " * 5)
    assert len(tokens) > 2 * LLAMA3["original_max_position_embeddings"]
    assert max((by_case := errors(load_jax(folder, devices), oracle, tokens)).values()) < 1e-3, (
        by_case
    )


def test_running_ahead_feeds_each_sequence_its_own_token(tmp_path):
    folder, histories = make_tiny(tmp_path), [TOKENS[:5], TOKENS[5:20]]
    backend, held = load_jax(folder, run_ahead=True), [0, 0]
    for step in range(12):
        slots = [step % 2, 1 - step % 2]
        chunks = [Chunk(n, histories[n], held[n], len(histories[n]), 5, TOP, True) for n in slots]
        for slot, result in zip(slots, backend.step(chunks), strict=True):
            held[slot] = len(histories[slot])
            histories[slot].append(result.drawn[0].token)
    for history in histories:
        assert history[-12:] == Oracle(folder).logprobs(history)[-13:-1].argmax(axis=1).tolist()


def test_600_tokens_past_the_original_context_need_the_scaling(tmp_path):
    scaling = LLAMA3 | {"original_max_position_embeddings": 256}
    folder = make_tiny(tmp_path / "scaled", rope_scaling=scaling, max_position_embeddings=2048)
    plain = copy_with(folder, tmp_path / "plain", drop=["rope_parameters"])
    expected, sizes = Oracle(folder).logprobs(TOKENS * 3), RequestedLimits(640, 0, 640, 4, 64)
    right, wrong = (scores(load_jax(each, sizes=sizes), TOKENS * 3)[0] for each in (folder, plain))
    assert worst(right, expected) < 1e-3
    assert worst(wrong, expected) > 0.1


@pytest.mark.parametrize("variant", ["llama 3.1", "llama 2", "qwen2", "qwen3"])
def test_an_unquantized_gguf_is_the_same_model(variant, tmp_path):
    folder = make_tiny(tmp_path / "model", **TINY[variant])
    backend = load_jax(to_gguf(folder, tmp_path / "model.gguf"), stacked=False)
    assert worst(*scores(backend, TOKENS), Oracle(folder).logprobs(TOKENS)) < 1e-3


@pytest.mark.parametrize("weight_type", ["Q8_0", "Q4_K_M"])
def test_a_quantized_split_gguf_scores_as_on_llamacpp(weight_type, tmp_path):
    folder = make_tiny(tmp_path / "m", hidden_size=256, intermediate_size=256, rope_scaling=LLAMA3)
    whole = to_gguf(folder, tmp_path / "whole.gguf", weight_type)
    rewrite_gguf(whole, tmp_path / "split.gguf", parts=2)
    [choices] = scores(load_jax(tmp_path / "split-00001-of-00002.gguf"), TOKENS)
    ours = np.array([choice.logprob for choice in choices])
    theirs = token_logprobs(whole, Cache(tmp_path))
    # llama.cpp also rounds activations to 8 bits, which costs about as much as Q8_0 weights do.
    q8 = token_logprobs(to_gguf(folder, tmp_path / "q8.gguf", "Q8_0"), Cache(tmp_path))
    assert distance(ours, theirs) < 2 * distance(q8, Oracle(folder).token_logprobs(TOKENS))


@pytest.mark.parametrize(("weight_type", "devices"), [("INT8", 1), ("INT8", 4), ("BF16", 4)])
def test_narrow_weights_stay_close(weight_type, devices, tmp_path):
    folder = make_tiny(tmp_path, **TINY["llama 2"])
    [choices] = scores(load_jax(folder, devices, weight_type), TOKENS)
    off = np.abs([choice.logprob for choice in choices] - Oracle(folder).token_logprobs(TOKENS))
    assert 1e-4 < off.mean() < 0.05


def test_what_only_llamacpp_can_run_is_refused_by_name(tmp_path):
    path = to_gguf(make_tiny(tmp_path / "model"), tmp_path / "model.gguf")
    partial = rewrite_gguf(path, tmp_path / "partial.gguf", {"llama.rope.dimension_count": 8})
    with pytest.raises(PlanError, match="partial RoPE, which only llama"):
        load_jax(partial)
