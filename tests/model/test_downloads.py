"""Interrupted and concurrent downloads, and an unreachable Hub."""

import ctypes
import os
import shutil

import pytest
from huggingface_hub import constants

from arriero.errors import ModelError
from arriero.model.checkpoint import open_checkpoint
from tests.support.checkpoints import distance, token_logprobs
from tests.support.hub_stub import COMMIT
from tests.support.process import BIN, Process, Serving, arriero, refusal, wait_until

WEIGHTS = "model.safetensors"
HALF = 200_000  # Bytes; about half of the tiny model in either format.


def fetch(model, models):
    return open_checkpoint(model, models).fetch()[-1].read_bytes()


@pytest.fixture
def url(hub, tiny_gguf, tmp_path):
    folder = hub.repos["org/gguf"] = tmp_path / "repo"
    folder.mkdir()
    shutil.copy(tiny_gguf, folder / "m.gguf")
    return f"{hub.url}/org/gguf/resolve/main/m.gguf"


def test_a_cut_off_download_resumes_in_a_new_process(hub, tiny, tmp_path, models):
    hub.cut_after[WEIGHTS] = HALF
    folder = models.hub / "org--tiny" / COMMIT
    partial = folder / f"{WEIGHTS}.partial"
    with Process(BIN / "arriero", "convert", "org/tiny", "-o", tmp_path / "m.gguf"):
        wait_until(lambda: partial.exists() and partial.stat().st_size == HALF)
    assert not (folder / WEIGHTS).exists()
    with pytest.raises(ModelError, match="try again, which resumes"):
        token_logprobs("org/tiny", models)

    hub.cut_after.clear()
    hub.transfers.clear()
    assert distance(token_logprobs("org/tiny", models), token_logprobs(tiny, models)) == 0
    assert hub.transfers[-1].start == HALF
    assert hub.bytes_sent(WEIGHTS) < (tiny / WEIGHTS).stat().st_size - HALF + 10_000
    assert not partial.exists()


@pytest.mark.parametrize("then", ["unchanged", "replaced", "no ranges"])
def test_a_url_resumes_only_where_that_is_safe(then, url, hub, models):
    source = hub.repos["org/gguf"] / "m.gguf"
    hub.cut_after["m.gguf"] = HALF
    with pytest.raises(ModelError, match="Cannot download"):
        fetch(url, models)
    hub.cut_after.clear()
    if then == "replaced":
        source.write_bytes(source.read_bytes()[::-1])
    hub.ranges = then != "no ranges"
    assert fetch(url, models) == source.read_bytes()
    assert hub.transfers[-1].start == (HALF if then == "unchanged" else 0)


def test_a_download_that_was_complete_but_not_yet_renamed_is_kept(hub, tiny, models):
    partial = models.hub / "org--tiny" / COMMIT / f"{WEIGHTS}.partial"
    partial.parent.mkdir(parents=True)
    shutil.copy(tiny / WEIGHTS, partial)
    assert fetch("org/tiny", models) == (tiny / WEIGHTS).read_bytes()
    assert hub.bytes_sent(WEIGHTS) == 0


def test_headers_are_read_from_a_server_that_ignores_ranges(hub, tiny, models):
    hub.ranges = False
    remote, local = (open_checkpoint(model, models) for model in ("org/tiny", str(tiny)))
    assert remote.tensors == local.tensors


def test_a_wrong_checksum_is_discarded(hub, tiny, models):
    hub.corrupt.add(WEIGHTS)
    with pytest.raises(ModelError, match="wrong size or checksum"):
        fetch("org/tiny", models)
    hub.corrupt.clear()
    assert fetch("org/tiny", models) == (tiny / WEIGHTS).read_bytes()


@pytest.mark.parametrize("outage", ["HF_HUB_OFFLINE", "503"])
def test_a_filled_cache_serves_without_the_hub(outage, url, hub, models, monkeypatch):
    expected = {model: token_logprobs(model, models) for model in ("org/tiny", "org/gguf", url)}
    if outage == "503":
        hub.status = 503
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.transfers.clear()
    for model, scores in expected.items():
        assert distance(token_logprobs(model, models), scores) == 0
    assert not hub.transfers
    with pytest.raises(ModelError, match=f"{outage}.*org/other is not in the cache"):
        open_checkpoint("org/other", models)


def test_offline_a_file_that_was_only_inspected_is_named(hub, models, monkeypatch):
    assert open_checkpoint("org/tiny", models).facts.layers == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=f"{WEIGHTS} is not in the cache; unset HF_HUB_OFFLINE"):
        token_logprobs("org/tiny", models)


@pytest.mark.parametrize("online", [True, False])
def test_files_in_huggingface_hubs_cache_are_used(online, hub, tiny, tmp_path, models):
    repo = tmp_path / "huggingface/hub/models--org--tiny"
    shutil.copytree(tiny, repo / "snapshots" / COMMIT)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(COMMIT)
    hub.status = None if online else 503
    assert distance(token_logprobs("org/tiny", models), token_logprobs(tiny, models)) == 0
    assert not hub.transfers


def obey_permissions():
    """Root writes anywhere, unless the child gives up CAP_DAC_OVERRIDE."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(24, 1, 0, 0, 0) == 0  # PR_CAPBSET_DROP


def test_a_filled_cache_may_be_read_only(hub, tmp_path, models):
    token_logprobs("org/tiny", models)
    for path in (tmp_path / "cache").rglob("*"):
        path.chmod(0o555)
    restricted = {"preexec_fn": obey_permissions}
    assert arriero("inspect", "org/tiny", **restricted).returncode == 0
    with Serving("org/tiny", "--n-threads=1", env={"HF_HUB_OFFLINE": 1}, **restricted) as server:
        assert server.http.get("/health").status_code == 200
    unconverted = ("serve", "org/tiny", "--port=0", "--grpc-port=0", "--quantize=Q4_0")
    assert "choose a folder that can be written" in refusal(*unconverted, **restricted)
