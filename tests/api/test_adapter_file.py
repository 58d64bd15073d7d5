"""--lora-file, followed while the server serves."""

import codecs
import concurrent.futures
import contextlib
import threading

import pytest

from arriero import progress
from arriero.api import adapters
from arriero.api.lora import file, loader
from arriero.api.lora.loader import Found
from arriero.errors import ModelError, OptionError, Setting
from arriero.net.adapter_headers import PHASE_HEADER
from arriero.planning.adapters import STATES_PATH, AdapterEntry, decode_states, encode_entries
from arriero.planning.reports import decode_error
from tests.support.process import wait_until
from tests.support.router import Shard, ids_of
from tests.support.scripted import ScriptedAdapter, continuation, counting

V1, V2 = ScriptedAdapter("v1", 8, "commit1"), ScriptedAdapter("v2", 8, "commit2")
SMALL = ScriptedAdapter("small", 2)


@pytest.fixture
def start(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(file, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(loader, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(adapters, "LOADING_SECONDS", 0.05)

    def start(*entries, sources=(), **options):
        path = tmp_path / "adapters.json"
        path.write_text(encode_entries(AdapterEntry(*entry) for entry in entries))
        sources = {"v1": V1, "v2": V2, "small": SMALL} | dict(sources)
        return serve(lora_file=path, sources=sources, **options)

    return start


def complete(server, model):
    body = {"model": model, "prompt": "Hi", "max_tokens": 3}
    return server.http.post("/v1/completions", json=body)


def speaker(server, model):
    """The script that answers to a name, or the status of the refusal."""
    reply, prompt = complete(server, model), server.tokenizer.encode("Hi")
    if reply.status_code != 200:
        return reply.status_code
    scripts = (counting, V1, V2, SMALL)
    texts = {server.tokenizer.decode(continuation(s, prompt, 3)): s for s in scripts}
    return texts[reply.json()["choices"][0]["text"]]


def states(server, *ids):
    return decode_states(server.http.get(STATES_PATH, params={"id": ids}).content)


def reach(server, id, phase):
    return wait_until(lambda: [s for s in states(server, id) if s.phase == phase])[0]


def resident(server):
    return sorted(adapter.identity for adapter in list(server.backend.adapters.values()))


@contextlib.contextmanager
def traffic(server, model):
    """Yields the set of those who have answered four clients."""
    speakers, stop = set(), threading.Event()

    def client():
        while not stop.is_set():
            speakers.add(speaker(server, model))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            wait_until(lambda: speakers)
            yield speakers
        finally:
            stop.set()
    for each in clients:
        each.result()


def test_the_server_is_ready_once_each_has_been_tried_and_a_bad_one_fails_alone(start):
    server = start(
        ("good", "v1", None, "1"),
        ("lost", "https://example.test/a.gguf?signature=secret", None, "2"),
        ("scripted", "v2", None, "3"),
        ("fixed", "v2", None, "4"),
        adapters={"fixed": SMALL},
        api_key="key",
    )
    good, lost, *misnamed = states(server, "1", "2", "3", "4", "unknown")
    assert (good.phase, good.revision, good.rank) == ("Ready", "commit1", 8)
    assert (lost.phase, decode_error(lost.error).reason) == ("Failed", "ModelNotFound")
    assert "secret" not in lost.error
    assert [state.phase for state in misnamed] == ["Failed", "Failed"]
    assert states(server) == []

    server.http.headers["Authorization"] = "Bearer key"
    assert [speaker(server, n) for n in ("good", "scripted", "fixed")] == [V1, counting, SMALL]
    reply = complete(server, "lost")
    assert (reply.status_code, reply.headers[PHASE_HEADER]) == (424, "Failed")
    assert reply.json()["error"]["code"] == "adapter_failed"
    assert "example" not in reply.text
    listed = [card["id"] for card in server.http.get("/v1/models").json()["data"]]
    assert listed == ["scripted", "fixed", "good"]


def test_a_failed_entry_is_tried_again(start):
    server = start(("late", "later", None, "1"), sources={"later": lambda _: 1 / 0})
    assert "internal error" in reach(server, "1", "Failed").error
    server.sources["later"] = V1
    reach(server, "1", "Ready")
    assert speaker(server, "late") is V1


def test_a_slow_download_holds_up_nothing_else(start, monkeypatch):
    monkeypatch.setattr(adapters, "START_SECONDS", 0.05)
    downloading, done = threading.Event(), threading.Event()

    def download():
        with progress.in_phase("Downloading"):
            downloading.set()
            done.wait(60)
        return server.with_script(V1)

    server = start(("slow", "slow", None, "1"), sources={"slow": lambda _: Found(8, download)})
    assert downloading.wait(60)
    assert progress.current() is None
    server.list_adapters(("slow", "slow", None, "1"), ("quick", "small", None, "2"))
    reach(server, "2", "Ready")
    reply = complete(server, "slow")
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "adapter_loading")
    assert (reply.headers["Retry-After"], reply.headers[PHASE_HEADER]) == ("1", "Loading")
    assert server.http.get("/health").status_code == 200
    done.set()
    reach(server, "1", "Ready")
    assert speaker(server, "slow") is V1


@pytest.mark.parametrize("lora_ranks", [16, 8], ids=["beside", "in place"])
def test_new_weights_are_swapped_in_with_no_failed_request(start, lora_ranks):
    server = start(("name", "v1"), lora_ranks=lora_ranks)
    with traffic(server, "name") as speakers:
        server.list_adapters(("name", "v2"))
        wait_until(lambda: V2 in speakers)
    assert speakers == {V1, V2}
    wait_until(lambda: resident(server) == ["v2"])


@pytest.mark.parametrize("lora_ranks", [16, 8], ids=["beside", "in place"])
@pytest.mark.parametrize("source", ["missing", "refused"])
def test_the_old_version_goes_on_serving_if_the_new_one_is_bad(start, lora_ranks, source):
    refused = {"refused": lambda _: Found(8, lambda: ScriptedAdapter("no script", 8))}
    server = start(("name", "v1"), sources=refused, lora_ranks=lora_ranks)
    with traffic(server, "name") as speakers:
        server.list_adapters(("name", source, None, "2"))
        reach(server, "2", "Failed")
        assert speaker(server, "name") is V1
    assert speakers == {V1}


def test_requests_are_held_while_the_old_version_drains(start):
    server = start(("name", "v1"), lora_ranks=8)
    with Shard(server.socket) as shard, concurrent.futures.ThreadPoolExecutor() as pool:
        reply = shard.prefill(0, shard.request(0, "Hi", 3, adapter_id="name"))
        server.list_adapters(("name", "v2"))
        wait_until(lambda: server.model.adapters._listed["name"].swapping)
        held = pool.submit(speaker, server, "name")
        assert not concurrent.futures.wait([held], 4 * adapters.LOADING_SECONDS).done
        tokens = ids_of(reply.generations)
        while reply.HasField("batch"):
            reply = shard.Decode(batches=[reply.batch])
            tokens += ids_of(reply.generations)
        assert tokens == continuation(V1, server.tokenizer.encode("Hi"), 3)
        assert held.result() is V2


def test_a_removed_adapter_is_unknown_at_once_and_unloaded_after_its_requests(start):
    server = start(("name", "v1"))
    with Shard(server.socket) as shard:
        too_long = shard.request(1, " a" * 2000, adapter_id="name")
        batch = shard.prefill(0, shard.request(0, "Hi", 9, adapter_id="name"), too_long).batch
        server.list_adapters()
        wait_until(lambda: speaker(server, "name") == 404)
        assert shard.Decode(batches=[batch]).generations
        assert resident(server) == ["v1"]
        shard.ClearCache()
    wait_until(lambda: not resident(server))


def test_a_pin_or_a_new_id_reloads_nothing(start):
    reads = []

    def source(entry):
        reads.append(entry.id)
        return Found(8, lambda: server.with_script(V1))

    server = start(sources={"counted": source})
    for revision, id in ((None, "1"), ("commit1", "2"), (None, "3")):
        server.list_adapters(("name", "counted", revision, id))
        reach(server, id, "Ready")
    assert reads == ["1", "3"]  # Without a pin, the source may have moved on.
    assert list(server.backend.adapters) == [1]


def test_ranks_that_do_not_fit_fail_with_the_numbers_and_load_when_room_comes(start):
    first_may_go = threading.Event()

    def first(_):
        first_may_go.wait(60)
        return Found(8, lambda: server.with_script(V1))

    def second(_):
        first_may_go.set()  # Its headers come sooner, but the list's order decides.
        return Found(8, lambda: server.with_script(V2))

    server = start(sources={"1": first, "2": second}, adapters={"fixed": SMALL}, lora_ranks=12)
    server.list_adapters(("a", "1", None, "a"), ("b", "2", None, "b"))
    reach(server, "a", "Ready")
    error = decode_error(reach(server, "b", "Failed").error)
    assert Setting("max_total_lora_rank") in error.parts
    assert "rank 8, and other adapters take 10 of the 12" in str(ModelError(*error.parts))
    server.list_adapters(("b", "2", None, "b"))
    reach(server, "b", "Ready")
    assert resident(server) == ["small", "v2"]


def test_a_broken_or_missing_file_keeps_the_last_list(start, caplog, tmp_path):
    server = start(("name", "v1"))
    server.lora_file.write_text("[{")
    wait_until(lambda: "not a JSON list" in caplog.text)
    server.lora_file.unlink()
    wait_until(lambda: "cannot be read" in caplog.text)
    assert speaker(server, "name") is V1
    with pytest.raises(OptionError, match=r"--lora-file names .* cannot be read"):
        file.AdapterFile(server.lora_file)

    # As the kubelet and a Windows editor would write it.
    text = b'[\r\n{"name": "name", "source": "v2", "id": "2", "future": 1}\r\n]\r\n'
    (tmp_path / "..data").write_bytes(codecs.BOM_UTF8 + text)
    server.lora_file.symlink_to("..data")
    reach(server, "2", "Ready")
    assert speaker(server, "name") is V2
