"""Installed as users install it, away from the checkout, it serves."""

import importlib.metadata
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.process import BIN, Serving
from tests.support.router import Shard

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


def from_wheel(folder):
    run(BIN / "uv", "build", "--python", BIN / "python", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl")).as_uri()


def from_git(folder):
    """Of the working tree, so that the test sees changes that are not committed yet."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *step)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_an_installed_copy_converts_and_serves(source, smollm, tmp_path):
    # The wheel that `make setup` compiled spares a second compilation.
    origin = importlib.metadata.distribution("llama-cpp-python").read_text("direct_url.json")
    packages = [f"arriero[llamacpp] @ {source(tmp_path / 'source')}", json.loads(origin)["url"]]
    venv = tmp_path / "venv"
    run(BIN / "uv", "venv", "--python", BIN / "python", venv, cwd=tmp_path)
    run(BIN / "uv", "pip", "install", "--python", venv, *packages, cwd=tmp_path)
    assert not list(venv.glob("lib/*/site-packages/torch"))

    launcher = [venv / "bin/arriero"]
    with Serving(smollm, f"--cache-dir={tmp_path}", launcher=launcher, cwd=tmp_path) as server:
        body = {"prompt": "1, 2, 3, 4,", "max_tokens": 3, "temperature": 0}
        assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == " 5,"
        with Shard(server.grpc) as shard:
            assert shard.generate("1, 2, 3, 4,", 3)[-1].generated_text.text == " 5,"
    run(venv / "bin/text-generation-server", "--help", capture_output=True)
