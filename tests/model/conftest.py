import os

import pytest
from huggingface_hub import constants

from arriero.model.cache import Cache
from arriero.model.sources import retry
from tests.support.checkpoints import make_tiny, to_gguf
from tests.support.hub_stub import HubStub

# That test needs access to a gated model, and 16 GB of its weights.
collect_ignore = [] if os.environ.get("REAL_LLAMA31") else ["test_real_llama31.py"]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny checkpoint that all tests share. Copy it before changing it."""
    return make_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_gguf(tiny, tmp_path_factory):
    return to_gguf(tiny, tmp_path_factory.mktemp("tiny-gguf") / "tiny-F32.gguf")


@pytest.fixture
def models(tmp_path, monkeypatch):
    """An empty model cache, which the commands that a test starts use too."""
    monkeypatch.setenv("ARRIERO_CACHE_DIR", str(tmp_path / "cache"))
    return Cache(tmp_path / "cache")


@pytest.fixture
def delays(monkeypatch):
    """The seconds that this process would have waited between retries."""
    asked = []
    monkeypatch.setattr(retry, "sleep", asked.append)
    return asked


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch, delays):
    """The only Hub that this process and its children know, with `org/tiny` on it."""
    home = tmp_path / "huggingface"
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("HF_HUB_CACHE", str(home / "hub"))
    # huggingface_hub reads these once, on import.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with HubStub({"org/tiny": tiny}) as stub:
        monkeypatch.setenv("HF_ENDPOINT", stub.url)
        yield stub
