"""`arriero serve` on the JAX backend, as a process."""

import re
from concurrent.futures import ThreadPoolExecutor

from tests.jax_backend.test_on_accelerator import check
from tests.support.checkpoints import make_tiny, to_gguf
from tests.support.jax_backend import PROGRAMS
from tests.support.libtpu import NO_CLOUD, TRIPPED, trips, tripwire
from tests.support.process import BIN, Serving, arriero, refusal_in

COMPILING = re.compile("Compiling |Finished XLA compilation|Compiled ")
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "seed": 2**63},
    {"typical_p": 0.5, "logprobs": 20},
    {"repetition_penalty": 1.3, "frequency_penalty": 1, "logit_bias": {"5": 3}},
    {"response_format": {"type": "regex", "value": "[0-9]{9}"}},
    {"echo": True, "logprobs": 2},
]


def test_nothing_compiles_after_ready(on_jax):
    def ask(number):
        body = {"prompt": list(range(100 + number, 101 + number * 6)), "max_tokens": 3}
        on_jax.http.post("/v1/completions", json=body | OPTIONS[number % 6]).raise_for_status()

    for clients in range(1, 5):
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(ask, range(clients * 3, clients * 4 + 2)))
    before, _, after = on_jax.log.partition("Ready after")
    assert "Finished XLA compilation" in before
    assert not COMPILING.search(after)


def test_more_prompts_than_run_at_once_stay_in_the_prefix_cache(on_jax):
    def cached(number):
        body = {"prompt": list(range(9000 + number, 9065 + number)), "max_tokens": 1}
        usage = on_jax.http.post("/v1/completions", json=body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    numbers = range(on_jax.http.get("/info").json()["max_batch_size"] + 2)
    assert set(map(cached, numbers)) == {0}
    assert set(map(cached, numbers)) == {64}  # One page.


def test_the_check_that_tpu_owners_run(on_jax, oracle):
    check(on_jax, oracle, tolerance=1e-3, repeats=6)


def test_without_a_tpu_its_library_is_never_loaded(on_jax, tmp_path):
    """`on_jax` runs with a stand-in for libtpu, which plain JAX is first shown to load."""
    left_to_itself = "import jax; jax.devices()"
    assert trips(left_to_itself, tripwire(tmp_path) | {"JAX_PLATFORMS": ""})
    assert TRIPPED not in on_jax.log


def test_asking_for_a_missing_tpu_is_refused_without_loading_its_library(tmp_path):
    env = tripwire(tmp_path) | NO_CLOUD | {"JAX_PLATFORMS": ""}
    result = arriero("serve", "a/b", "--device=tpu", "--port=0", "--grpc-port=0", env=env)
    assert TRIPPED not in result.stderr
    assert "no TPU can be opened" in refusal_in(result)


def test_a_gguf_is_served_on_one_core_with_one_thread(tmp_path):
    model = to_gguf(make_tiny(tmp_path / "tiny"), tmp_path / "tiny.gguf", "Q8_0")
    flags = ["--backend=jax", "--quantize=int8", f"--cache-dir={PROGRAMS}"]
    flags += ["--max-batch-size=1", "--max-batch-prefill-tokens=1"]
    launcher = ["taskset", "--cpu-list", "0", BIN / "arriero"]
    with Serving(model, *flags, launcher=launcher) as server:
        assert "Threads: 1" in server.log
        info = server.http.get("/info").json()
        assert (info["backend"], info["model_dtype"]) == ("jax", "int8")
        body = {"prompt": "The", "max_tokens": 4, "ignore_eos": True}
        assert (
            server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 4
        )
