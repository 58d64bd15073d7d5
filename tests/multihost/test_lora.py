"""Adapters on a group: only the leader reads them, and each host keeps its shard."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import PeftOracle, make_three
from tests.support.checkpoints import TOKENS, make_tiny


@pytest.mark.timeout(900)
def test_two_hosts_give_pefts_logprobs_for_three_adapters_and_the_base(hosts, tmp_path):
    """On JAX. torch sends its hosts what it sends its ranks, which have their own test."""
    base = make_tiny(tmp_path / "base")
    folders = make_three(tmp_path, base)
    flags = [f"--lora={name}={folder}" for name, folder in folders.items()]
    http = hosts(base, 2, "--backend=jax", "--served-model-name=base", *flags).serve()

    def ask(name):
        body = {"model": name or "base", "prompt": TOKENS[:12], "max_tokens": 1, "echo": True}
        reply = http.post("/v1/completions", json=body | {"logprobs": 0}).raise_for_status()
        return reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:12]

    names, oracle = [None, *folders], PeftOracle(base, folders)
    with ThreadPoolExecutor(4) as pool:
        for name, logprobs in zip(names, pool.map(ask, names), strict=True):
            assert logprobs == pytest.approx(oracle.token_logprobs(TOKENS[:12], name), abs=1e-3)
