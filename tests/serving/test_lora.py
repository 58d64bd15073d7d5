"""`arriero serve` with adapters on a tiny model, against PEFT."""

import concurrent.futures
import json
import shutil
import threading

import numpy as np
import pytest

from arriero.cli.assembly import build_served_model
from arriero.cli.check import check_options
from arriero.cli.main import parse_serve_arguments
from arriero.errors import ArrieroError
from arriero.planning.adapters import STATES_PATH
from tests.support.adapters import PeftOracle, make_three
from tests.support.checkpoints import TOKENS, distance, edit_json, make_tiny
from tests.support.hub_stub import COMMIT, HubStub
from tests.support.process import BIN, Process, Serving, arriero, wait_until
from tests.support.router import Shard

PROMPT, ANSWER = (TOKENS * 4)[:140], [200] * 6
SMALL = ["--device=cpu", "--n-threads=1", "--max-total-tokens=256", "--max-batch-size=4"]
SMALL += ["--max-batch-total-tokens=2048", "--max-batch-prefill-tokens=16"]
ROUNDING = 0.02  # Of F16 weights and KV. An adapter moves these logprobs by ten times as much.


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def three(base, tmp_path_factory):
    return make_three(tmp_path_factory.mktemp("lr=1e-4"), base)


@pytest.fixture(scope="module")
def peft(base, three):
    return PeftOracle(base, three)


def complete(server, model):
    """Forces the answer, as rounding could turn a greedy one. The logprobs are the raw ones."""
    body = {"model": model, "prompt": PROMPT, "max_tokens": len(ANSWER), "logprobs": 1}
    return server.http.post("/v1/completions", json=body | {"logit_bias": {ANSWER[0]: 100}})


def error_of(reply, peft, adapter):
    ours = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
    return distance(np.array(ours), peft.token_logprobs(PROMPT + ANSWER, adapter)[-len(ANSWER) :])


@pytest.mark.parametrize("backend", ["native", "llamacpp"])
def test_three_adapters_at_once_match_peft(base, three, peft, tmp_path, backend):
    """Also after another has cached the prompt. jax and torch check that in their own tests."""
    flags = [f"--lora={name}={folder}" for name, folder in three.items()]
    flags += [f"--backend={backend}", "--dtype=float16", f"--cache-dir={tmp_path}"]
    names = [*three, None]
    with Serving(base, *SMALL, *flags) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        complete(server, "wide")
        for cached in (["wide"], names):
            replies = list(pool.map(lambda name: complete(server, name), names))
            for name, reply in zip(names, replies, strict=True):
                assert error_of(reply, peft, name) < ROUNDING
                details = reply.json()["usage"]["prompt_tokens_details"]
                assert bool(details["cached_tokens"]) == (name in cached)
    assert all(error_of(replies[-1], peft, name) > 10 * ROUNDING for name in three)


def test_adapters_come_and_go_under_traffic(base, three, peft, tmp_path):
    """MODEL is an adapter too. The others go on its bare base."""
    listed, statuses, stop = tmp_path / "adapters.json", set(), threading.Event()

    def list_and_wait(*entries):
        listed.write_text(json.dumps(entries))
        ids = {"id": [entry["id"] for entry in entries]}

        def settled():
            states = server.http.get(STATES_PATH, params=ids).json()
            return [s["phase"] for s in states if s["phase"] != "Loading"][len(entries) - 1 :]

        wait_until(settled)
        return server.http.get(STATES_PATH, params=ids).json()

    def traffic(name):
        while not stop.is_set():
            statuses.add(complete(server, name).status_code)

    kept = {"name": "kept", "source": str(three["mixed"]), "id": "1"}
    listed.write_text(json.dumps([kept]))
    flags = [f"--lora-file={listed}", "--max-total-lora-rank=19", f"--cache-dir={tmp_path}"]
    with (
        HubStub({"org/narrow": three["narrow"], "org/stalled": three["mixed"]}) as hub,
        Serving(
            three["wide"], *SMALL, *flags, "--dtype=float16", env={"HF_ENDPOINT": hub.url}
        ) as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        clients = [pool.submit(traffic, name) for name in (None, "kept")]
        try:
            added = {"name": "added", "source": "hf://org/narrow", "id": "2"}
            states = list_and_wait(kept, added, {"name": "bad", "source": str(base), "id": "3"})
            assert states[1] == {"id": "2", "phase": "Ready", "revision": COMMIT, "rank": 3}
            assert "name a LoRA adapter" in states[2]["error"]
            for name, adapter in ((None, "wide"), ("kept", "mixed"), ("added", "narrow")):
                assert error_of(complete(server, name), peft, adapter) < ROUNDING
            list_and_wait(kept | {"source": str(three["wide"]), "id": "4"})
            assert error_of(complete(server, "kept"), peft, "wide") < ROUNDING
            assert complete(server, "added").status_code == 404
        finally:
            stop.set()
        assert ([client.result() for client in clients], statuses) == ([None, None], {200})
        assert server.http.get("/info").json()["model_id"] == str(three["wide"])

        hub.flowing.clear()
        requests = hub.requests
        listed.write_text(json.dumps([{"name": "stalled", "source": "hf://org/stalled"}]))
        wait_until(lambda: hub.requests > requests)
        server.popen.terminate()
        assert server.wait() == 0


def test_an_adapters_chat_template_is_used_or_warned_of(base, three, tmp_path, caplog):
    saved = shutil.copytree(three["narrow"], tmp_path / "saved")
    (saved / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    shutil.copytree(three["narrow"], same := tmp_path / "same")
    shutil.copy(base / "tokenizer_config.json", same)
    flags = [*SMALL, f"--cache-dir={tmp_path}", f"--lora=saved={saved}", f"--lora=same={same}"]
    prompts = []
    for model in (saved, base):
        served = build_served_model(parse_serve_arguments([str(model), *flags]))
        prompts.append(served.chat_template.render([{"role": "user", "content": "Hi"}]))
    assert prompts == ["Q: Hi A:", "<|begin_of_text|>Hi<|eot_id|>"]
    assert "saved was saved with another chat template" in caplog.text
    assert "same was saved" not in caplog.text


def test_tgis_launcher_downloads_and_serves_its_adapters(base, three, peft, tmp_path):
    program, socket = BIN / "text-generation-server", tmp_path / "tgi-0"
    env = {"ARRIERO_CACHE_DIR": tmp_path / "cache", "ARRIERO_LORA": f"wide={three['wide']}"}
    shutil.copytree(three["narrow"], tmp_path / "narrow")
    edit_json(tmp_path / "narrow/adapter_config.json", base_model_name_or_path="org/elsewhere")
    with HubStub({"org/narrow": tmp_path / "narrow"}) as hub:
        env["HF_ENDPOINT"] = hub.url
        download = ["download-weights", "org/narrow", "--revision", COMMIT]
        result = arriero(*download, program=program, env=env)
        assert result.returncode == 0, result.stderr

    shutil.copytree(three["mixed"], tmp_path / "mixed")
    env["LORA_ADAPTERS"] = f"org/narrow@{COMMIT}, mixed={tmp_path / 'mixed'}"
    flags = ["--uds-path", tmp_path / "tgi", "--dtype", "float16"]
    with Process(program, "serve", base, *flags, env=env) as server:
        wait_until(lambda: socket.exists() or server.popen.poll() is not None)
        assert socket.exists(), server.log
        with Shard(f"unix://{socket}") as shard:
            for name in ("org/narrow", "mixed", "wide"):
                [first] = shard.generate("Hello", 1, adapter_id=name, prefill_logprobs=True)
                tokens = list(first.prefill_tokens.ids)
                expected = peft.token_logprobs(tokens, name.removeprefix("org/"))
                assert distance(np.array(first.prefill_tokens.logprobs[1:]), expected) < ROUNDING


def test_a_bad_adapter_stops_the_start_before_the_base_is_loaded(
    base, three, tmp_path, monkeypatch
):
    monkeypatch.setattr("arriero.cli.assembly.plan_checkpoint", None)  # It must not get this far.
    shutil.copytree(three["wide"], tmp_path / "dora")
    edit_json(tmp_path / "dora/adapter_config.json", use_dora=True)
    wide, other = f"--lora=wide={three['wide']}", make_tiny(tmp_path / "other", hidden_size=32)
    for model, flags, words in (
        (base, [f"--lora=d={tmp_path}/dora"], "The adapter d: .*use_dora"),
        (base, [f"--lora=a={tmp_path}/none"], "The adapter a: .*does not exist"),
        (other, [wide], "The adapter wide: "),
        (base, [wide, "--max-total-lora-rank=8"], "sum to 16, and --max-total-lora-rank is 8"),
        (base, [f"--lora-file={tmp_path}/none"], "--lora-file .*cannot be read"),
    ):
        options = parse_serve_arguments([str(model), f"--cache-dir={tmp_path}", *SMALL, *flags])
        with pytest.raises(ArrieroError, match=words):
            build_served_model(options)


def test_an_adapter_is_no_draft_model(base, three, tmp_path, caplog):
    def start(draft):
        flags = [f"--cache-dir={tmp_path}", f"--draft-model={draft}", *SMALL]
        return build_served_model(parse_serve_arguments([str(base), *flags]))

    with pytest.raises(ArrieroError, match=r"--draft-model: .* is a LoRA adapter; name a whole"):
        start(three["narrow"])
    both = shutil.copytree(three["narrow"], tmp_path / "both")
    start(shutil.copytree(base, both, dirs_exist_ok=True))
    assert "draft model runs without the LoRA adapter" in caplog.text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lora=org/sql"], "NAME=SOURCE"),
        (["--lora=https://example.test/a.gguf?signature=secret"], "NAME=SOURCE"),
        (["--lora=a=x", "--lora=a=y"], "Two adapters"),
        (["--lora=a b=x"], "no name for an adapter"),
        (["--lora=llm=x", "--served-model-name=llm"], "selects the model itself"),
        (["--lora=tgi=x"], "selects the model itself"),
        ([f"--lora-file={__file__}"], "not a JSON list"),
    ],
)
def test_what_needs_no_model_to_refuse(flags, words):
    with pytest.raises(ArrieroError, match=words) as caught:
        check_options(parse_serve_arguments(["org/model", *flags]))
    assert "secret" not in str(caught.value)
