"""A copy installed as users install it, outside the checkout, serves or says what it lacks."""

import importlib.metadata
import json
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.support.checkpoints import make_tiny
from tests.support.process import BIN, Serving, arriero, refusal
from tests.support.router import Shard

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


def from_wheel(folder):
    run(BIN / "uv", "build", "--python", BIN / "python", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl")).as_uri()


def from_git(folder):
    """Returns a git URL for a copy of the working tree, so that uncommitted changes count."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *step)
    return f"git+{folder.as_uri()}"


def install(folder, *packages):
    venv = folder / "venv"
    run(BIN / "uv", "venv", "--python", BIN / "python", venv, cwd=folder)
    run(BIN / "uv", "pip", "install", "--python", venv, *packages, cwd=folder)
    return venv


def check_serves(commands, model, folder, backend):
    launcher = [commands / "arriero"]
    with Serving(model, f"--cache-dir={folder}", launcher=launcher, cwd=folder) as server:
        assert f"Using the {backend} backend" in server.log
        body = {"prompt": "1, 2, 3, 4,", "max_tokens": 3, "temperature": 0}
        assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == " 5,"
        with Shard(server.grpc) as shard:
            assert shard.generate("1, 2, 3, 4,", 3)[-1].generated_text.text == " 5,"


def test_with_no_extras_it_serves_safetensors_and_a_gguf(bare, smollm, q8_gguf, tmp_path):
    for model in (smollm, q8_gguf):
        check_serves(bare, model, tmp_path, "native")


def test_installed_from_git_with_no_compiler_it_serves_on_llamacpp(smollm, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    # The wheel that `make setup` compiled spares a second compilation.
    origin = importlib.metadata.distribution("llama-cpp-python").read_text("direct_url.json")
    packages = [f"arriero[llamacpp] @ {from_git(tmp_path / 'source')}", json.loads(origin)["url"]]
    venv = install(tmp_path, *packages)
    assert not list(venv.glob("lib/*/site-packages/torch"))
    check_serves(venv / "bin", smollm, tmp_path, "llamacpp")
    run(venv / "bin/text-generation-server", "--help", capture_output=True)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The folder of the commands, installed with no extras."""
    folder = tmp_path_factory.mktemp("bare")
    return install(folder, from_wheel(folder / "source"), "--compile-bytecode") / "bin"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("tiny"))


def test_with_no_extras_every_command_helps_or_says_what_to_install(bare):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for name, target in project["scripts"].items():
        if target.startswith("arriero."):
            assert "Usage" in arriero("--help", program=bare / name).stdout
        else:
            assert "pip install '.[operator]'" in refusal("--help", program=bare / name)


def test_the_gateway_names_its_extra_when_only_the_kubernetes_client_is_missing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['kubernetes'] = None")
    line = refusal("--port=0", program=BIN / "arriero-gateway", env={"PYTHONPATH": tmp_path})
    assert "pip install '.[operator]'" in line


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("arriero serve --backend=llamacpp", "llamacpp"),
        ("arriero serve --quantize=Q4_K_M", "llamacpp"),
        ("arriero serve --backend=jax", "jax"),
        ("arriero serve --backend=torch", "torch"),
        ("arriero serve --backend=torch-xla", "xla"),
        ("arriero convert --output=tiny.gguf --quantize=Q4_K_M", "llamacpp"),
        ("text-generation-server serve --uds-path=shard --quantize=Q2_K", "llamacpp"),
    ],
)
def test_a_missing_backend_is_named_with_its_install_command(command, extra, bare, tiny, tmp_path):
    name, *arguments = command.split()
    env = {"ARRIERO_PORT": 0, "ARRIERO_GRPC_PORT": 0, "ARRIERO_DEVICE": "cpu"}
    env["ARRIERO_CACHE_DIR"] = tmp_path
    line = refusal(*arguments, tiny, program=bare / name, env=env, cwd=tmp_path)
    assert f"pip install '.[{extra}]'" in line


def test_inspecting_needs_no_extra(bare, tiny):
    report = arriero("inspect", "--json", tiny, program=bare / "arriero").stdout
    assert json.loads(report)["architecture"] == "llama"
