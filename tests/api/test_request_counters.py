"""Each request counts once in tgi_request_count, and then once as a success or a failure."""

import re

import grpc
import pytest

from tests.support.process import wait_until
from tests.support.raw_http import ask, connect, post
from tests.support.router import Shard
from tests.support.scripted import Gate

ASK = [{"role": "user", "content": "Hello"}]


def counters(server):
    """Returns the request counters that are above zero, with failures by their label."""
    pattern = r'^tgi_request_(count|success|failure)(?:{err="(\w+)"})? (\S+)$'
    found = re.findall(pattern, server.http.get("/metrics").text, re.M)
    return {label or name: float(value) for name, label, value in found if float(value)}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["a", "b"], "n": 3, "max_tokens": 2}),
        ("/v1/chat/completions", {"messages": ASK, "n": 3, "max_tokens": 2, "stream": True}),
        (
            "/generate",
            {"inputs": "a", "parameters": {"best_of": 3, "do_sample": True, "max_new_tokens": 2}},
        ),
    ],
    ids=["completions", "chat", "generate"],
)
def test_a_request_with_several_sequences_is_one_success(serve, path, body):
    server = serve()
    assert server.http.post(path, json=body).status_code == 200
    assert counters(server) == {"count": 1, "success": 1}


def test_tokenizing_is_in_no_counter(serve):
    server = serve()
    replies = [server.http.post("/tokenize", json={"inputs": value}) for value in ("a", 1)]
    assert [reply.status_code for reply in replies] == [200, 422]
    assert counters(server) == {}


def test_a_miss_in_the_store_is_in_no_counter(serve):
    server = serve()
    reference = {"type": "item_reference", "id": "msg_0"}
    replies = [
        server.http.post("/v1/responses", json={"input": "a", "previous_response_id": "resp_0"}),
        server.http.post("/v1/responses", json={"input": [reference]}),
        server.http.get("/v1/responses/resp_0"),
        server.http.delete("/v1/responses/resp_0"),
    ]
    assert [reply.status_code for reply in replies] == [400, 404, 404, 404]
    assert counters(server) == {}
    assert server.http.post("/v1/responses", json={"input": 1}).status_code == 400
    assert counters(server) == {"count": 1, "validation": 1}


def test_a_body_that_finds_no_memory_is_counted(serve):
    server = serve(settings={"request_memory": 1 << 16})
    assert ask(server.port, post(b" " * 70_000)).status == 429
    assert counters(server) == {"count": 1, "overloaded": 1}


def test_a_client_that_leaves_before_its_request_starts_is_dropped(serve, monkeypatch):
    server, gate = serve(), Gate(lambda _: ["Hello"])
    monkeypatch.setattr(server.model.chat_format, "render", lambda *_: gate([]))
    try:
        with connect(server.port, post({"messages": ASK}, path="/v1/chat/completions")):
            assert gate.reached.wait(60)
        wait_until(lambda: counters(server) == {"count": 1, "dropped": 1}, 10)
    finally:
        gate.open.set()


def test_each_request_of_a_shard_batch_has_its_own_outcome(serve):
    server = serve()
    with Shard(server.socket) as shard:
        requests = [shard.request(n, "a", limit) for n, limit in enumerate((1, 0, 9, 9))]
        shard.prefill(1, *requests)
        shard.FilterBatch(batch_id=1, request_ids=[3])
        shard.ClearCache()
    assert counters(server) == {"count": 4, "success": 1, "validation": 1, "dropped": 2}


@pytest.mark.parametrize(("slots", "limit", "label"), [(2, 9, "overloaded"), (8, 0, "validation")])
def test_a_rejected_batch_fails_all_its_requests(serve, slots, limit, label):
    server = serve(slots=slots)
    with Shard(server.socket) as shard, pytest.raises(grpc.RpcError):
        shard.prefill(1, *(shard.request(n, "a", limit) for n in range(3)))
    assert counters(server) == {"count": 3, label: 3}


def test_a_failed_step_fails_all_the_requests_of_its_batch(serve):
    def script(tokens):
        raise MemoryError("no more")

    server = serve(script)
    with Shard(server.socket) as shard, pytest.raises(grpc.RpcError, match="no more"):
        shard.prefill(1, *(shard.request(n, "a") for n in range(3)))
    assert counters(server) == {"count": 3, "generation": 3}


def test_an_abandoned_batch_is_dropped(serve):
    server = serve(settings={"shard_idle_seconds": 0.1})
    with Shard(server.socket) as shard:
        shard.prefill(1, shard.request(1, "a"), shard.request(2, "b"))
    wait_until(lambda: counters(server) == {"count": 2, "dropped": 2}, 10)
