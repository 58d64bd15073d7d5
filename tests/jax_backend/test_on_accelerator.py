"""`arriero serve` against transformers on a real TPU. tests/serving runs `check` on a CPU."""

import re

import numpy as np
import pytest

from arriero.backends.hardware import find_tpus
from tests.support.process import Serving

TEXT = "The arriero leads his llamas over the pass, and down to the salt market. "


def check(server, oracle, tolerance, repeats):
    def generate(prompt, **parameters):
        parameters |= {"max_new_tokens": 8, "details": True}
        reply = server.http.post("/generate", json={"inputs": prompt, "parameters": parameters})
        return reply.raise_for_status().json()

    def check_decoded(prompt, tokens):
        ids = oracle.tokenizer.encode(prompt) + [token["id"] for token in tokens]
        expected = oracle.token_logprobs(ids)[-len(tokens) :]
        assert np.abs([token["logprob"] for token in tokens] - expected).mean() < tolerance

    prompts = [oracle.tokenizer.encode(f"{n}. " + TEXT * n) for n in range(1, repeats, 4)]
    body = {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 0}
    choices = server.http.post("/v1/completions", json=body).json()["choices"]
    for prompt, choice in zip(prompts, choices, strict=True):
        scores = choice["logprobs"]["token_logprobs"][1:]
        assert np.abs(scores - oracle.token_logprobs(prompt)).mean() < tolerance

    for ending in ("The", "A mule"):  # The second reuses the first's cached prefix.
        prompt = TEXT * repeats + ending
        check_decoded(prompt, generate(prompt)["details"]["tokens"])
    assert "arriero_prompt_tokens_cached_total 0.0" not in server.http.get("/metrics").text

    options = {"seed": 7, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2}
    options["grammar"] = {"type": "regex", "value": "[0-9]{20}"}
    first, second = (generate("Count:", **options)["generated_text"] for _ in range(2))
    assert re.fullmatch("[0-9]+", first)
    assert first == second


@pytest.mark.libtpu
@pytest.mark.skipif(find_tpus() is None, reason="needs a TPU")
@pytest.mark.timeout(3600)
def test_on_a_tpu(smollm, oracle, cache_dir):
    with Serving(smollm, "--device=tpu", f"--cache-dir={cache_dir}", ready_seconds=3000) as server:
        check(server, oracle, tolerance=0.05, repeats=40)  # In bfloat16.
