"""In float32, the top 64 logprobs at every position match those of plain transformers."""

import pytest

from arriero.backends.contract import Chunk
from tests.support.checkpoints import TOKENS, copy_with, make_tiny
from tests.support.numerics import LLAMA3, TOP, errors
from tests.support.oracle import Oracle
from tests.support.torch_backend import load_torch

WINDOW = {"sliding_window": 19}  # The prompts are ten times as long.
GEMMA = WINDOW | {"head_dim": 24, "query_pre_attn_scalar": 40}
TINY = {
    "llama 3.1": {"rope_scaling": LLAMA3 | {"rope_theta": 500000.0}, "head_dim": 128},
    "mistral": {"family": "mistral", "num_key_value_heads": 1} | WINDOW,
    "mixtral": {"family": "mixtral", "num_local_experts": 4} | WINDOW,
    "qwen3": {"family": "qwen3", "head_dim": 16, "num_attention_heads": 6}
    | {"use_sliding_window": True, "max_window_layers": 1, **WINDOW},
    "gemma 2": {"family": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0}
    | GEMMA,
    "gemma 3": {"family": "gemma3_text", "layer_types": ["sliding_attention", "full_attention"]}
    | GEMMA,
    "phi-3": {"family": "phi3"} | WINDOW,
}


@pytest.mark.parametrize("variant", TINY)
def test_each_family(variant, tmp_path):
    folder = make_tiny(tmp_path, **TINY[variant])
    assert max((by_case := errors(load_torch(folder), Oracle(folder), TOKENS)).values()) < 1e-3, (
        by_case
    )


def test_smollm2_with_llama3_scaling(smollm, tmp_path):
    oracle = Oracle(folder := copy_with(smollm, tmp_path / "scaled", rope_scaling=LLAMA3))
    tokens = oracle.tokenizer.encode("The mule driver counted one, two, three, four, five. " * 5)
    assert len(tokens) > 2 * LLAMA3["original_max_position_embeddings"]
    assert max((by_case := errors(load_torch(folder), oracle, tokens)).values()) < 1e-3, by_case


def test_decoding_ahead_past_a_window_feeds_each_sequence_its_own_token(tmp_path):
    folder, histories = make_tiny(tmp_path, **TINY["gemma 3"]), [TOKENS[:5], TOKENS[5:20]]
    backend, held, sampled = load_torch(folder, run_ahead=True), [0, 0], [[], []]
    for _ in range(24):
        chunks = [Chunk(n, h, held[n], len(h), 5, TOP, True) for n, h in enumerate(histories)]
        for slot, result in enumerate(backend.step(chunks)):
            held[slot] = len(histories[slot])
            histories[slot].append(result.drawn[0].token)
            sampled[slot].append(result.drawn[0].logprob)
    for history, logprobs in zip(histories, sampled, strict=True):
        expected = Oracle(folder).logprobs(history)[-25:-1]
        assert history[-24:] == expected.argmax(axis=1).tolist()
        assert logprobs == pytest.approx(expected.max(axis=1), abs=1e-3)
