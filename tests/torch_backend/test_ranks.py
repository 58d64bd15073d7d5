"""Tensor parallelism, with a real second process over gloo."""

import psutil
import pytest

from arriero.errors import OptionError
from tests.support.checkpoints import TOKENS, make_tiny, to_gguf
from tests.support.numerics import LLAMA3, errors
from tests.support.oracle import Oracle
from tests.support.process import Serving, wait_until
from tests.support.torch_backend import load_torch


@pytest.mark.parametrize(
    ("config", "as_gguf"),
    [
        ({"rope_scaling": LLAMA3, "num_key_value_heads": 1, "attention_bias": True}, True),
        ({"family": "mixtral", "num_local_experts": 4, "sliding_window": 19}, False),
    ],
    ids=["a GGUF with one KV head", "experts"],
)
def test_two_ranks_give_transformers_numbers(config, as_gguf, tmp_path):
    folder = make_tiny(tmp_path / "model", **config)
    backend = load_torch(to_gguf(folder, tmp_path / "m.gguf") if as_gguf else folder, ranks=2)
    try:
        assert max((by_case := errors(backend, Oracle(folder), TOKENS)).values()) < 1e-3, by_case
    finally:
        backend.close()


def test_a_split_that_cannot_work_is_refused(tmp_path):
    with pytest.raises(OptionError, match="4 query and 2 KV heads cannot be split"):
        load_torch(make_tiny(tmp_path), ranks=3)


def test_a_server_on_two_ranks_answers_as_one_and_ends_if_it_loses_the_other(tmp_path):
    folder = make_tiny(tmp_path, "gemma3_text", head_dim=16)
    expected, lead = Oracle(folder).greedy(TOKENS[:30], 12)
    assert lead > 0.01
    with Serving(folder, "--num-shard=2", f"--cache-dir={tmp_path}") as server:
        assert "Using the torch backend on the CPU" in server.log
        body = {"prompt": TOKENS[:30], "max_tokens": 12, "temperature": 0, "ignore_eos": True}
        text = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        assert text == Oracle(folder).tokenizer.decode(expected, skip_special_tokens=True)

        [worker] = psutil.Process(server.popen.pid).children()
        ports = worker.net_connections()
        assert {port.laddr.ip for port in ports} <= {"127.0.0.1", "::1"}
        worker.kill()
        wait_until(lambda: server.popen.poll() is not None)
        assert server.wait() == 1
        assert "error: The process of device 1 ended" in server.log
