"""Every form of the MODEL argument, and the errors of the Hub and of a URL."""

import logging
import shutil
import threading

import pytest

from arriero.errors import ModelError, OptionError, Setting
from arriero.model.checkpoint import open_checkpoint
from arriero.model.formats.gguf_names import choose_gguf
from arriero.model.sources.download import read_together
from tests.support.checkpoints import distance, make_tiny, rewrite_gguf, to_gguf, token_logprobs
from tests.support.hub_stub import COMMIT, HubStub
from tests.support.process import Serving, refusal

TOKEN = "hf_notARealToken123"


@pytest.fixture
def gguf_repo(hub, tiny, tiny_gguf, tmp_path):
    folder = hub.repos["org/tiny-GGUF"] = tmp_path / "repo"
    (folder / "full size").mkdir(parents=True)
    shutil.copy(tiny_gguf, folder / "full size" / "tiny-F32.gguf")
    for weight_type in ("Q4_K_M", "Q8_0"):
        to_gguf(tiny, folder / f"tiny.{weight_type}.gguf", weight_type)
    return folder


@pytest.mark.parametrize(
    ("model", "file"),
    [
        ("org/tiny", "model.safetensors"),
        (" HF://org/tiny/\n", "model.safetensors"),
        ("org/tiny-GGUF", "tiny.Q4_K_M.gguf"),
        ("org/tiny-GGUF:Q4_K_M", "tiny.Q4_K_M.gguf"),
        ("hf://org/tiny-GGUF:q8_0", "tiny.Q8_0.gguf"),
        ("org/tiny-GGUF:F32", "full size/tiny-F32.gguf"),
        ("hf://org/tiny-GGUF/full size/tiny-F32.gguf", "full size/tiny-F32.gguf"),
        ("{url}/org/tiny-GGUF/resolve/main/tiny.Q8_0.gguf?download=true", "tiny.Q8_0.gguf"),
        ("{url}/org/tiny-GGUF/resolve/main/full%20size/tiny-F32.gguf", "full size/tiny-F32.gguf"),
    ],
)
def test_a_remote_model_runs_from_just_its_own_weights(model, file, hub, gguf_repo, tiny, models):
    local = gguf_repo / file if file.endswith(".gguf") else tiny
    ours = token_logprobs(model.format(url=hub.url), models)
    assert distance(ours, token_logprobs(local, models)) == 0
    assert {t.name for t in hub.transfers if not t.name.endswith(".json")} == {file}


def test_local_spellings(tiny, tiny_gguf, models, monkeypatch):
    monkeypatch.setenv("HOME", str(tiny.parent))
    monkeypatch.chdir(tiny_gguf.parent)
    spellings = {
        f"{tiny}/": "safetensors",
        f"~/{tiny.name}": "safetensors",
        tiny_gguf.name: "gguf",
        ".": "gguf",
    }
    assert {m: open_checkpoint(m, models).facts.format for m in spellings} == spellings


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/tiny-GGUF:Q2_K", "has no Q2_K file; choose from F32, Q4_K_M, Q8_0"),
        ("org/tiny:Q4_K_M", "use --quantize instead"),
        ("hf://org/tiny-GGUF/other.gguf", "has no file other.gguf"),
        ("org/tiny-GGUF/tiny.Q8_0.gguf", "put hf:// before a Hub file"),
        ("{url}/org/tiny", "must name a .gguf file"),
        ("{url}/org/tiny/resolve/main/other.gguf", "answered 404"),
        ("{url}/org/\x01/other.gguf", "is not valid"),
        ("{tiny}/model.safetensors", "name its folder"),
        ("ftp://host/model", "does not name a model"),
        ("", "does not name a model"),
    ],
)
def test_a_wrong_spelling_gets_its_remedy(model, message, hub, gguf_repo, tiny, models):
    with pytest.raises(ModelError, match=message):
        token_logprobs(model.format(url=hub.url, tiny=tiny), models)


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [
        ("Q4_K", "m-q4_k.gguf"),
        ("Q4_K_M", "m_Q4_K_M_imat.gguf"),
        ("IQ4_XS", "m-IQ4_XS.gguf"),
        ("F16", "m-fp16.gguf"),
        ("BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
    ],
)
def test_a_weight_type_picks_its_file_among_lookalikes(wanted, chosen):
    names = [
        *("m-q4_k.gguf", "m_Q4_K_M_imat.gguf", "m-IQ4_XS.gguf", "m-UD-Q4_K_XL.gguf"),
        *("m-fp16.gguf", "mmproj-F16.gguf", "README.md"),
        *("BF16/m-BF16-00002-of-00002.gguf", "BF16/m-BF16-00001-of-00002.gguf"),
    ]
    assert choose_gguf(names, wanted, "repo") == chosen


def test_revisions(hub, tiny, models):
    assert open_checkpoint("org/tiny", models).facts.revision == COMMIT
    with pytest.raises(ModelError, match="has no revision 'v9'"):
        open_checkpoint("org/tiny", models, "v9")
    with pytest.raises(OptionError, match="only to a Hub repository"):
        open_checkpoint(str(tiny), models, "main")
    first, hub.commit = COMMIT, "f" * 40
    assert open_checkpoint("org/tiny", models).facts.revision == "f" * 40
    assert open_checkpoint("org/tiny", models, first).files.revision == first


def test_a_split_gguf_equals_the_single_file_and_a_missing_part_is_named(
    hub, tiny_gguf, tmp_path, models
):
    folder = hub.repos["org/split"] = tmp_path / "split"
    folder.mkdir()
    rewrite_gguf(tiny_gguf, folder / "tiny-F32.gguf", parts=3)
    first, second, third = sorted(folder.iterdir())
    expected = token_logprobs(tiny_gguf, models)
    url = f"{hub.url}/org/split/resolve/main/{first.name}"
    for model in ("org/split:F32", f"hf://org/split/{second.name}", url, folder, third):
        assert distance(token_logprobs(model, models), expected) == 0

    second.unlink()
    hub.commit = "f" * 40
    for model in ("org/split:F32", f"{url}?again", folder, first):
        with pytest.raises(ModelError, match=second.name):
            token_logprobs(model, models)
    with pytest.raises(ModelError, match="one of 3 parts"):
        token_logprobs(first.rename(tmp_path / "renamed.gguf"), models)


def test_shards_are_found_by_the_index_and_a_consolidated_copy_is_ignored(
    hub, tiny, tmp_path, models
):
    folder = hub.repos["org/sharded"] = make_tiny(tmp_path / "sharded", shard_size="150KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) >= 3
    (folder / "consolidated.safetensors").write_bytes(bytes(1 << 20))
    for model in ("org/sharded", folder):
        assert distance(token_logprobs(model, models), token_logprobs(tiny, models)) == 0
    open_checkpoint("org/sharded", models).fetch()
    assert {t.name for t in hub.transfers if t.name.endswith(".safetensors")} == {
        shard.name for shard in shards
    }

    shards[1].unlink()
    with pytest.raises(ModelError, match=f"lacks {shards[1].name}"):
        token_logprobs(folder, models)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ModelError, match=r"neither model\.safetensors nor"):
        token_logprobs(folder, models)


def test_the_headers_of_remote_shards_are_read_at_once():
    all_reading = threading.Barrier(3, timeout=60)

    def read(name):
        all_reading.wait()
        return name.upper()

    assert read_together(read, ["a", "b", "c"]) == ["A", "B", "C"]


def test_each_refusal_of_the_hub_has_its_own_remedy(hub, models):
    hub.token = TOKEN
    assert "set HF_TOKEN, from an account that has access" in refusal("inspect", "org/tiny")
    denied = refusal("inspect", "org/tiny", env={"HF_TOKEN": "hf_other"})
    assert "request it at https://huggingface.co/org/tiny" in denied
    assert "was not found on the Hub; check the name" in refusal("inspect", "org/absent")
    hub.status = 401
    expired = refusal("inspect", "org/tiny", env={"HF_TOKEN": "hf_other"})
    assert "did not accept the token" in expired
    assert "hf_other" not in denied + expired


@pytest.mark.parametrize(
    ("status", "credentials", "reason"),
    [
        (404, "", "ModelNotFound"),
        (410, "", "ModelNotFound"),
        (401, "", "TokenRequired"),
        (401, "user:hidden@", "TokenRejected"),
        (403, "", "AccessDenied"),
        (400, "", "ModelUnusable"),
        (503, "", "SourceUnreachable"),
    ],
)
def test_each_refusal_of_a_url_has_its_reason(status, credentials, reason, hub, models):
    hub.status = status
    url = hub.url.replace("//", f"//{credentials}")
    with pytest.raises(ModelError, match=str(status)) as caught:
        token_logprobs(f"{url}/m.gguf?sig=hidden", models)
    assert caught.value.reason == reason
    assert "hidden" not in str(caught.value)


def test_errors_name_settings_as_parts_even_when_wrapped(hub, models, monkeypatch):
    def settings(*revision):
        with pytest.raises(ModelError) as caught:
            open_checkpoint("org/tiny", models, *revision)
        return [part for part in caught.value.parts if isinstance(part, Setting)]

    assert settings("v9") == [Setting("revision")]
    hub.status = 401
    assert settings() == [Setting("HF_TOKEN")]
    monkeypatch.setenv("HF_ENDPOINT", f"{hub.url}/\x01")
    assert settings() == [Setting("HF_ENDPOINT")] * 2


def test_a_token_from_a_secret_opens_a_gated_model_and_is_never_shown(hub, tmp_path, models):
    hub.token = TOKEN
    flags = ("--n-threads=1", "--log-level=DEBUG")
    with Serving("org/tiny", *flags, env={"HF_TOKEN": f"{TOKEN}\r\n"}) as server:
        assert server.http.get("/info").json()["model_sha"] == COMMIT
    assert TOKEN not in server.log
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in path.read_bytes() for path in files)


def test_a_mangled_token_is_refused_without_being_shown(hub, models, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"“{TOKEN}”")
    with pytest.raises(ModelError, match="copy it again") as caught:
        open_checkpoint("org/tiny", models)
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    "model",
    [
        "s3://bucket/m.gguf?sig=hidden",
        "htps://user:hidden@host/m.gguf",
        "host.example/m.gguf?sig=hidden&name=m.gguf",
        "hf://org/tiny/m.gguf?sig=hidden&name=m.gguf",
    ],
)
def test_a_mistyped_urls_secrets_stay_out_of_messages(model, hub, models):
    with pytest.raises(ModelError, match=r"m\.gguf") as caught:
        open_checkpoint(model, models)
    assert "hidden" not in str(caught.value)


def test_a_urls_secrets_stay_out_of_messages(tiny_gguf, models, caplog):
    caplog.set_level(logging.DEBUG, "arriero")
    with HubStub({"a/b": tiny_gguf.parent}) as stub:
        base = stub.url.replace("//", "//user:hidden@")
        token_logprobs(f"{base}/a/b/resolve/main/{tiny_gguf.name}?sig=hidden", models)
        with pytest.raises(ModelError, match="answered 404") as caught:
            token_logprobs(f"{base}/a/b/resolve/main/absent.gguf?sig=hidden", models)
    assert tiny_gguf.name in caplog.text
    assert "hidden" not in caplog.text + str(caught.value)
