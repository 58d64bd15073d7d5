"""The whole path on the real model: the same tokens and logprobs as transformers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.process import Serving
from tests.support.router import Job, Router, Shard

COUNT = 12
PROMPTS = [
    "1, 2, 3, 4, 5, 6, 7,",
    "Monday, Tuesday, Wednesday,",
    "a b c d e f g h i j",
    "10, 20, 30, 40, 50, 60,",
    "def fibonacci(n):\n    if n <= 1:\n        return n\n",
    "red green blue red green blue red green",
    "<|im_start|>user\nWhat is a llama?<|im_end|>\n<|im_start|>assistant\nA llama is a large, four",
    "The first ten primes are 2, 3, 5,",
]


@pytest.fixture(scope="module")
def expected(oracle):
    results = [oracle.greedy(oracle.tokenizer.encode(prompt), COUNT) for prompt in PROMPTS]
    assert min(lead for _, lead in results) > 0.05, [lead for _, lead in results]  # No near tie.
    return [tokens for tokens, _ in results]


def over_tgi(server, prompt, count=COUNT, **parameters):
    body = {"inputs": prompt, "parameters": {"max_new_tokens": count, "details": True} | parameters}
    return [t["id"] for t in server.http.post("/generate", json=body).json()["details"]["tokens"]]


def over_openai(server, prompt):
    body = {"prompt": prompt, "max_tokens": COUNT, "temperature": 0, "logprobs": 0}
    return server.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["tokens"]


@pytest.mark.parametrize("clients", [1, 8])
@pytest.mark.parametrize(("package", "target"), [("v2", "grpc"), ("v3", "socket")])
def test_greedy_tokens_over_grpc(real, expected, package, target, clients):
    with Shard(getattr(real, target), package) as shard:
        router = Router(shard, max_batch_size=clients)
        jobs = router.run([Job(prompt, COUNT) for prompt in PROMPTS], joining=4)
    assert [job.ids for job in jobs] == expected


@pytest.mark.parametrize("clients", [1, 8])
def test_greedy_tokens_over_http(real, oracle, expected, clients):
    with ThreadPoolExecutor(clients) as pool:
        assert list(pool.map(lambda prompt: over_tgi(real, prompt), PROMPTS)) == expected
        texts = [[oracle.tokenizer.decode(token) for token in tokens] for tokens in expected]
        assert list(pool.map(lambda prompt: over_openai(real, prompt), PROMPTS)) == texts


def test_a_chat_is_templated_and_answered_as_transformers_would(real, oracle):
    messages = [{"role": "user", "content": "Count from 1 to 10."}]
    prompt = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens, lead = oracle.greedy(prompt, COUNT)
    assert lead > 0.05
    body = {"messages": messages, "max_tokens": COUNT, "temperature": 0}
    reply = real.http.post("/v1/chat/completions", json=body).json()
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["choices"][0]["message"]["content"] == oracle.tokenizer.decode(tokens)


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echoed_logprobs(real, oracle, max_tokens, as_ids):
    text = "The arriero leads his llamas over the pass, and down to the salt market. " * 10
    ids = oracle.tokenizer.encode(text)  # More than one step can score.
    body = {
        "prompt": ids if as_ids else text,
        "max_tokens": max_tokens,
        "echo": True,
        "logprobs": 1,
    }
    [choice] = real.http.post("/v1/completions", json=body | {"temperature": 0}).json()["choices"]
    logprobs = choice["logprobs"]
    assert {len(column) for column in logprobs.values()} == {len(ids) + max_tokens}
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert choice["text"].startswith(text)
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)
    ours, theirs = logprobs["token_logprobs"][1 : len(ids)], oracle.token_logprobs(ids)
    assert ours == pytest.approx(theirs, abs=0.05)
    assert sum(ours) == pytest.approx(theirs.sum(), abs=0.2)


def test_earlier_requests_and_drafts_do_not_change_an_answer(smollm, cache_dir):
    stem = "The llama carried salt. The mule carried wool. The llama carried salt. The mule"
    options = (smollm, "--dtype=float32", f"--cache-dir={cache_dir}", "--max-total-tokens=512")
    with Serving(*options, "--speculate=0") as server:
        cold = over_tgi(server, f"{stem} carried", 24)
    with Serving(*options, "--speculate=4") as server:
        over_tgi(server, f"{stem} ran", 24, stop=["."])
        with server.http.stream("POST", "/generate_stream", json={"inputs": stem}) as abandoned:
            next(abandoned.iter_lines())
        assert [over_tgi(server, f"{stem} carried", 24) for _ in range(2)] == [cold, cold]
        assert "arriero_prompt_tokens_cached_total 0.0" not in server.http.get("/metrics").text


@pytest.mark.parametrize("backend", ["on_jax", "on_torch"])
def test_a_loaded_model_needs_its_files_no_more(backend, request, smollm):
    maps = Path(f"/proc/{request.getfixturevalue(backend).popen.pid}/maps").read_text()
    assert str((smollm / "model.safetensors").resolve()) not in maps
