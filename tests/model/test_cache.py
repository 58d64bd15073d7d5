"""A conversion is made once, published atomically, and found again by later releases."""

import pytest

from arriero.backends import conversion
from arriero.backends.hardware import Accelerator
from arriero.cli.options import ServeOptions
from arriero.cli.planning import plan_checkpoint
from arriero.errors import ModelError
from arriero.model.architectures.rope import RopeOverride
from arriero.model.cache import Cache, exclusive
from arriero.model.checkpoint import open_checkpoint
from arriero.model.sources.url import UrlFiles
from tests.support.checkpoints import (
    copy_with,
    distance,
    edit_json,
    edit_tensors,
    to_gguf,
    token_logprobs,
)
from tests.support.hub_stub import COMMIT
from tests.support.plans import installed
from tests.support.process import Serving, arriero, wait_until


def cached(model, models, weight_type="Q8_0", rope=None):
    return conversion.cached_path(
        open_checkpoint(str(model), models, rope=rope), weight_type, models
    )


def test_the_v1_layout_and_keys_are_fixed(hub, tmp_path, models):
    """If this fails, users' caches are orphaned: keep opening the old names, as well as any new."""
    token_logprobs("org/tiny", models)
    root = tmp_path / "cache"
    files = (p for p in root.rglob("*") if p.is_file() and p.suffix != ".lock")
    assert {path.relative_to(root).as_posix() for path in files} == {
        "v1/converted/4a66d8d5e51d4e2b223c14ff/Q8_0-c1.gguf",
        "v1/hub/org--tiny/listings/main.json",
        f"v1/hub/org--tiny/listings/{COMMIT}.json",
        f"v1/hub/org--tiny/{COMMIT}/config.json",
        f"v1/hub/org--tiny/{COMMIT}/generation_config.json",
        f"v1/hub/org--tiny/{COMMIT}/model.safetensors",
        f"v1/hub/org--tiny/{COMMIT}/tokenizer.json",
        f"v1/hub/org--tiny/{COMMIT}/tokenizer_config.json",
    }

    # A listing as the first release wrote it.
    listing = '{"sha": "%s", "siblings": [{"rfilename": "a.gguf", "size": 7, "lfs": null}]}'
    (root / "v1/hub/org--tiny/listings/main.json").write_text(listing % COMMIT)
    hub.status = 503
    assert open_checkpoint("org/tiny", models).files.size("a.gguf") == 7

    planted = root / "v1/urls/ef4fa248e133c9986e6f9ee42b3c6bdf/m.gguf"
    files = UrlFiles("http://127.0.0.1:9/models/m.gguf?v=1", "m.gguf", models)
    assert files.identity("m.gguf") == f"{planted.parent.name}/m.gguf"
    planted.parent.mkdir(parents=True)
    planted.touch()
    assert files.fetch("m.gguf") == planted


def test_the_default_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert Cache().hub == tmp_path / ".cache/arriero/v1/hub"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "x"))
    assert Cache().hub == tmp_path / "x/arriero/v1/hub"


def test_a_second_start_converts_nothing_and_needs_no_weights(hub, models):
    first = token_logprobs("org/tiny", models)
    (models.hub / "org--tiny" / COMMIT / "model.safetensors").unlink()
    hub.transfers.clear()
    assert distance(token_logprobs("org/tiny", models), first) == 0
    assert not hub.transfers


def test_a_server_starts_offline_from_a_conversion_whose_safetensors_were_deleted(hub, models):
    token_logprobs("org/tiny", models)
    (models.hub / "org--tiny" / COMMIT / "model.safetensors").unlink()
    with Serving("org/tiny", "--n-threads=1", env={"HF_HUB_OFFLINE": "1"}) as server:
        assert server.http.get("/health").status_code == 200


def plan_beside_a_gpu(models, unusable, **options):
    checkpoint, gpu = open_checkpoint("org/tiny", models), Accelerator("gpu", "NVIDIA L4", 1)
    asked = ServeOptions("org/tiny", **options)
    return plan_checkpoint(checkpoint, models, asked, gpu, installed(*unusable))


@pytest.mark.parametrize(
    ("unusable", "options", "backend", "kind"),
    [((), {"quantize": "Q8_0"}, "llamacpp", "gpu"), (("torch", "llamacpp"), {}, "native", "cpu")],
)
def test_a_gpu_host_needs_no_safetensors_to_serve_a_conversion(
    hub, models, unusable, options, backend, kind
):
    token_logprobs("org/tiny", models)
    (models.hub / "org--tiny" / COMMIT / "model.safetensors").unlink()
    hub.transfers.clear()
    plan = plan_beside_a_gpu(models, unusable, **options)
    assert (plan.backend.name, plan.hardware.kind, plan.weight_type) == (backend, kind, "Q8_0")
    assert not hub.transfers


@pytest.mark.parametrize(
    ("unusable", "served"), [((), ("torch", "BF16")), (("torch",), ("llamacpp", "F16"))]
)
def test_a_conversion_does_not_hide_the_stored_type_from_a_plan_that_needs_it(
    hub, models, unusable, served
):
    token_logprobs("org/tiny", models)
    plan = plan_beside_a_gpu(models, unusable)
    assert plan.source.weight_type == "F32"
    assert (plan.backend.name, plan.weight_type) == served


def test_edited_weights_are_converted_again(tiny, tmp_path, models):
    folder = copy_with(tiny, tmp_path / "model")
    before = token_logprobs(folder, models)
    edit_tensors(folder, lambda stored: stored["lm_head.weight"].neg_())
    assert distance(token_logprobs(folder, models), before) > 1


def test_every_input_of_a_conversion_is_in_its_cache_key(tiny, tmp_path, models):
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    folder = copy_with(tiny, tmp_path / "model", rope_scaling=scaling)
    paths = [cached(folder, models), cached(folder, models, "F16")]
    # The second changes nothing but the context length.
    for rope in (RopeOverride(factor=2), RopeOverride("llama3")):
        paths.append(cached(folder, models, rope=rope))
    for name in ("config.json", "tokenizer_config.json", "generation_config.json"):
        edit_json(folder / name, edited=True)
        paths.append(cached(folder, models))
    assert len(set(paths)) == len(paths)


def test_two_servers_on_one_cache_download_and_convert_once(hub, tiny, models):
    with exclusive(cached("org/tiny", models)):  # Makes both servers wait for the lock.
        servers = [Serving("org/tiny", "--n-threads=1") for _ in range(2)]
        try:
            for server in servers:
                server.wait_for(r"Waiting for another process to finish Q8_0")
        except BaseException:
            for server in servers:
                server.__exit__()
            raise
    with servers[0], servers[1]:
        assert sum("Converting" in server.log for server in servers) == 1
    assert hub.bytes_sent("model.safetensors") < 1.1 * (tiny / "model.safetensors").stat().st_size


def test_a_killed_conversion_leaves_nothing_that_is_used(smollm, models):
    path = cached(smollm, models)
    server = Serving(smollm, "--n-threads=1")
    try:
        wait_until(lambda: any(file.stat().st_size for file in path.parent.glob(".*/*.gguf")))
    finally:
        server.__exit__()
    assert not path.exists()
    assert list(path.parent.glob(".*.partial"))

    conversion.convert_once(open_checkpoint(str(smollm), models), path, "Q8_0", threads=1)
    assert open_checkpoint(str(path), models).facts.parameters == 134_515_008
    assert [file for file in path.parent.iterdir() if file.suffix != ".lock"] == [path]


def test_a_conversion_spares_the_scratch_folder_of_a_running_one(tiny, tmp_path, monkeypatch):
    output, write_gguf = tmp_path / "out" / "m.gguf", conversion.write_gguf

    def write_then_convert_again(*args):
        write_gguf(*args)
        assert arriero("convert", tiny, "-o", output, "--quantize=F16").returncode == 0

    monkeypatch.setattr(conversion, "write_gguf", write_then_convert_again)
    to_gguf(tiny, output, "F32")
    assert open_checkpoint(str(output), Cache(tmp_path)).facts.weight_type == "F32"
    assert list(output.parent.iterdir()) == [output]


def test_a_failed_conversion_keeps_the_file_that_was_there(tiny, tmp_path):
    output = tmp_path / "out" / "m[1].gguf"
    before = to_gguf(tiny, output).read_bytes()
    folder = copy_with(tiny, tmp_path / "model")
    edit_tensors(folder, lambda stored: stored["lm_head.weight"].fill_(float("inf")))
    with pytest.raises(ModelError, match="not finite"):
        to_gguf(folder, output)
    assert list(output.parent.iterdir()) == [output]
    assert output.read_bytes() == before
