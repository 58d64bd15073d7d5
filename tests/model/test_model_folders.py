"""Every source lists and fetches an embedder's subfolders, and an adapter's files."""

import json
import shutil

import pytest
from huggingface_hub import constants

from arriero.model.adapters.opening import open_adapter, open_model
from arriero.model.checkpoint import open_checkpoint
from arriero.model.pooling.reading import pooling_config, pooling_head
from arriero.model.sources.snapshots import key_of
from tests.model.stores import env, metadata, store
from tests.support.adapters import as_gguf, make_adapter
from tests.support.artifacts import oras_layers
from tests.support.hub_stub import COMMIT
from tests.support.pooling import make_embedder
from tests.support.registry_stub import RegistryStub

__all__ = ["env", "metadata", "store"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    options = {"modes": ["cls"], "dense": [(32, "Tanh")], "max_seq_length": 50}
    return make_embedder(tmp_path_factory.mktemp("embedder"), prompts={"query": "q"}, **options)


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), tiny)


def contents(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(params=["folder", "hub", "hub's cache", "s3", "gs", "az", "oci"])
def publish(request, store, hub, tmp_path, monkeypatch):
    """Puts a folder in the source, and gives its address."""

    def put(folder):
        if request.param == "folder":
            return str(folder)
        if request.param == "hub":
            hub.repos["org/model"] = folder
            return "org/model"
        if request.param == "hub's cache":
            cached = tmp_path / "huggingface/hub/models--org--model"
            shutil.copytree(folder, cached / "snapshots" / COMMIT)
            (cached / "refs").mkdir()
            (cached / "refs/main").write_text(COMMIT)
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
            return "org/model"
        if request.param == "oci":
            registry.push(oras_layers(contents(folder)))
            return registry.address
        store.put_folder("model", folder)
        return f"{request.param}://models/model"

    with RegistryStub() as registry:
        yield put


def test_an_embedder_comes_with_its_modules(publish, embedder, models):
    checkpoint = open_checkpoint(publish(embedder), models)
    config = pooling_config(checkpoint, "embed")
    assert (config.modes, config.normalize, config.prompts["query"]) == (("cls",), True, "q")
    assert checkpoint.facts.context_length == 50
    fetched = sorted(path.read_bytes() for path in checkpoint.fetch())
    assert fetched == sorted(contents(embedder).values())
    assert pooling_head(checkpoint, "embed")[0].weight.shape == (32, 64)


def test_an_adapter_opens(publish, adapter, tiny, models):
    opened = open_adapter(publish(adapter), models)
    assert opened.load(open_checkpoint(str(tiny), models)).rank == 4


def test_an_adapter_beside_its_base_is_found(publish, adapter, tiny, models, tmp_path):
    both = shutil.copytree(tiny, tmp_path / "both")
    shutil.copytree(adapter, both, dirs_exist_ok=True)
    assert open_model(publish(both), models)[1].rank == 4


def test_an_artifact_of_one_adapter_layer_opens(adapter, tiny, models, tmp_path):
    content = as_gguf(tmp_path / "adapter.gguf", adapter, tiny).read_bytes()
    with RegistryStub() as registry:
        registry.push([("application/vnd.docker.ai.gguf.v3.lora", {}, content)])
        assert open_adapter(registry.address, models).rank == 4


def test_a_revision_from_before_these_files_counted_still_resolves(store, tiny, models):
    listing = [
        (name, len(data), store.etag(f"tiny/{name}")) for name, data in contents(tiny).items()
    ]
    recorded = key_of(json.dumps(sorted(listing)))
    for name in ("adapter_config.json", "1_Pooling/config.json", "2_Dense/model.safetensors"):
        store.objects[f"tiny/{name}"] = b"{}"
    pinned = open_checkpoint("s3://models/tiny", models, recorded).files
    assert (pinned.revision, set(pinned.names)) == (recorded, set(contents(tiny)))
    assert open_checkpoint("s3://models/tiny", models).files.revision != recorded
