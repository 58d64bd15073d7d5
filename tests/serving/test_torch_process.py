"""`arriero serve` on the torch backend, as a process."""

from pathlib import Path

import pytest

from tests.jax_backend.test_on_accelerator import check
from tests.support.checkpoints import make_tiny
from tests.support.process import BIN, Serving, refusal


def test_the_check_that_gpu_owners_run(on_torch, oracle):
    check(on_torch, oracle, tolerance=1e-3, repeats=6)


def test_an_architecture_that_the_converter_lacks_gets_torch_and_one_thread_for_one_core(tmp_path):
    launcher = ["taskset", "--cpu-list", "0", BIN / "arriero"]
    with Serving(
        make_tiny(tmp_path, "gemma"), f"--cache-dir={tmp_path}", launcher=launcher
    ) as server:
        assert "Threads: 1" in server.log
        info = server.http.get("/info").json()
        assert (info["backend"], info["model_dtype"]) == ("torch", "float32")
        body = {"prompt": "The", "max_tokens": 4, "ignore_eos": True}
        usage = server.http.post("/v1/completions", json=body).json()["usage"]
        assert usage["completion_tokens"] == 4
        assert "libllama" not in Path(f"/proc/{server.popen.pid}/maps").read_text()

        # A loaded model no longer needs its files. Checked here, as starting a server is slow.
        body |= {"temperature": 0, "logprobs": 0}

        def logprobs():
            choice = server.http.post("/v1/completions", json=body).json()["choices"][0]
            return choice["logprobs"]["token_logprobs"]

        before, weights = logprobs(), tmp_path / "model.safetensors"
        for size in (weights.stat().st_size, 0):
            weights.write_bytes(bytes(size))
            assert logprobs() == pytest.approx(before, abs=1e-3)


def test_options_of_other_backends_are_refused_by_name(tmp_path):
    serve = ["serve", make_tiny(tmp_path, "gemma"), "--port=0", "--grpc-port=0"]
    assert "--type-k is for llamacpp" in refusal(*serve, "--type-k=q8_0")
    assert "--quantize Q4_0 is not supported" in refusal(*serve, "--quantize=Q4_0")
    line = refusal(*serve, "--backend=llamacpp")
    assert "llamacpp backend lacks the architecture 'gemma' in safetensors; use torch" in line
