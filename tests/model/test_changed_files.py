"""Model files that change while a server uses them."""

import os
import shutil
import sys
from pathlib import Path

import httpx2
import pytest

from arriero.backends import conversion, mapped
from arriero.errors import ModelError
from arriero.model.checkpoint import open_checkpoint
from arriero.model.sources.weight_files import WeightFile
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import rewrite_gguf, token_logprobs
from tests.support.plans import cpu_plan
from tests.support.process import Serving


def answer(server):
    body = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0, "logprobs": 0}
    choice = server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]
    return choice["logprobs"]["token_logprobs"]


def overwrite(path):
    """Changes the weights in place, and keeps the file's size and timestamps."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(before.st_size - file.tell()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def serving(model, **options):
    """On llama.cpp, the one backend that maps the file."""
    return Serving(model, "--backend=llamacpp", "--n-threads=1", "--log-level=DEBUG", **options)


def fatal_error(server):
    assert server.wait() == 1
    return next(line for line in server.log.splitlines() if line.startswith("error: "))


def test_only_a_write_stops_a_server_and_no_answer_uses_the_changed_file(
    tiny_gguf, tmp_path, models
):
    rewrite_gguf(tiny_gguf, tmp_path / "m.gguf", parts=3)
    first, second, third = sorted(tmp_path.glob("m-*.gguf"))
    with serving(first) as server:
        server.wait_for("checksums of the mapped files")
        expected = answer(server)
        for harmless in (
            third.touch,
            lambda: third.chmod(0o600),
            lambda: os.link(third, tmp_path / "link"),
            lambda: Path(shutil.copy(tiny_gguf, tmp_path / "new")).replace(first),
            second.unlink,
        ):
            harmless()
            assert answer(server) == pytest.approx(expected, abs=0.02)
        overwrite(third)
        with pytest.raises(httpx2.HTTPError):
            answer(server)
        assert f"{third} was overwritten in place" in fatal_error(server)


def test_an_idle_server_stops_too_and_its_conversion_is_made_again(tiny, models):
    expected = token_logprobs(tiny, models)
    [path] = models.converted.rglob("*.gguf")
    with serving(tiny) as server:
        server.wait_for("checksums of the mapped files")
        overwrite(path)
        assert f"{path} was overwritten in place, and is now dropped" in fatal_error(server)
    assert (token_logprobs(tiny, models) == expected).all()


TRUNCATE_DURING_A_STEP = """
import os, sys
from arriero.backends.llamacpp.backend import LlamaCppBackend
from arriero.cli.main import main

def step(self, chunks, step=LlamaCppBackend.step):
    if chunks[0].history == [5, 6, 7]:
        os.truncate(sys.argv[4], 0)
    return step(self, chunks)

LlamaCppBackend.step = step
main()
"""


def test_a_file_that_is_truncated_during_a_step_is_named(tiny_gguf, tmp_path, models):
    path = shutil.copy(tiny_gguf, tmp_path)
    with serving(path, launcher=(sys.executable, "-c", TRUNCATE_DURING_A_STEP)) as server:
        with pytest.raises(httpx2.HTTPError):
            answer(server)
        assert f"{path} was truncated" in fatal_error(server)


def test_a_step_during_which_the_file_changed_gives_no_result(tiny_gguf, tmp_path, models):
    path = Path(shutil.copy(tiny_gguf, tmp_path))

    class Overwritten:
        def step(self, chunks):
            overwrite(path)
            return []

    file = WeightFile(path, models)
    file.take_checksum()
    with pytest.raises(ModelError, match="overwritten in place"):
        mapped.guard(Overwritten(), [file], lambda _: None).step([])


def replacing(path, function):
    """Wraps `function` so that the file is replaced by a rename just before each call."""

    def replace_and_call(*args, **options):
        Path(shutil.copy(path, f"{path}.new")).replace(path)
        return function(*args, **options)

    return replace_and_call


def test_a_conversion_whose_input_was_replaced_is_not_kept(tiny, tmp_path, models, monkeypatch):
    folder = shutil.copytree(tiny, tmp_path / "model")
    write = replacing(folder / "model.safetensors", conversion.write_gguf)
    monkeypatch.setattr(conversion, "write_gguf", write)
    with pytest.raises(ModelError, match="replaced while it was being loaded"):
        token_logprobs(folder, models)
    assert not list(models.converted.rglob("*.gguf"))


def test_jax_refuses_weights_that_were_replaced_during_the_load(
    tiny, tmp_path, models, monkeypatch
):
    from arriero.backends.jax import loader
    from arriero.backends.jax.devices import start_jax

    folder = shutil.copytree(tiny, tmp_path / "model")
    load = replacing(folder / "model.safetensors", loader.load_parameters)
    monkeypatch.setattr(loader, "load_parameters", load)
    monkeypatch.setattr(loader, "_keep_programs_in", lambda _: None)
    checkpoint, devices = open_checkpoint(str(folder), models), start_jax("cpu")[:1]
    plan = cpu_plan(checkpoint, "jax", "F32", RequestedLimits(slots=1, kv_cache_tokens=256))
    with pytest.raises(ModelError, match="replaced while it was being loaded"):
        loader.load(checkpoint, models, plan, devices)
