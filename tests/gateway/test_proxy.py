"""`arriero-gateway --upstream`, as clients see it while replicas fail."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from tests.support.process import BIN, arriero, wait_until
from tests.support.scripted import Gate, counting
from tests.support.streams import answers_of, events_of

PATH = "/v1/chat/completions"
ASK = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 24, "seed": 7}
STREAM = ASK | {"stream": True, "stream_options": {"include_usage": True}}
LONG = STREAM | {"max_tokens": 900}


def slowly(tokens):
    time.sleep(0.02)
    return counting(tokens)


def send_raw(fleet, body, length=None):
    client = socket.create_connection(("127.0.0.1", fleet.http.base_url.port))
    head = f"POST {PATH} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(body)}\r\n\r\n"
    client.sendall((head + body).encode())
    return client


def last_error(response):
    return events_of(response.content)[-1]["error"]


def test_the_openai_sdk_gets_what_a_replica_gives(fleet):
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="none", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["scripted"]
        assert client.models.retrieve("scripted").id == "scripted"
        expected = fleet.servers[0].openai.chat.completions.create(**ASK).choices[0].message.content
        fleet.faults += [("cut", 50), ("none", 1 << 30), ("cut", 3000)]
        assert client.chat.completions.create(**ASK).choices[0].message.content == expected
        chunks = client.chat.completions.create(**ASK, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        with pytest.raises(openai.BadRequestError, match="temperature"):
            client.chat.completions.create(**ASK, temperature=-1)


@pytest.mark.parametrize("cuts", [[0], [250], [2000, 1500, 1000]])
def test_a_stream_outlives_its_replicas(fleet, cuts):
    expected, before = (
        answers_of(fleet.http.post(PATH, json=STREAM).content),
        fleet.metric("retries_total"),
    )
    fleet.faults += [("cut", size) for size in cuts]
    assert answers_of(fleet.http.post(PATH, json=STREAM).content) == expected
    assert fleet.metric("retries_total") == before + len(cuts)


def test_when_the_retries_are_spent_the_client_gets_an_error(fleet):
    fleet.faults += [("cut", 1200)] * 4
    assert last_error(fleet.http.post(PATH, json=STREAM))["code"] == "replica_lost"
    fleet.faults += [("cut", 0)] * 4
    assert fleet.http.post(PATH, json=ASK).status_code == 502


def test_a_long_response_arrives_complete_or_resets_the_connection(fleet, monkeypatch):
    for server in fleet.servers:
        monkeypatch.setattr(server.model, "name", "x" * 2_000_000)
    assert fleet.http.post(PATH, json=ASK).json()["model"] == "x" * 2_000_000
    fleet.faults.append(("cut", 1_900_000))
    with pytest.raises(httpx2.TransportError):
        fleet.http.post(PATH, json=ASK)


def test_a_conversation_stays_on_one_replica_and_conversations_spread(fleet):
    chosen = set()
    for number in range(12):
        messages, before = (
            [{"role": "system", "content": "Be brief."}],
            [p.posts for p in fleet.proxies],
        )
        for turn in range(3):
            messages.append({"role": "user", "content": f"Question {number}.{turn}"})
            reply = fleet.http.post(PATH, json={"messages": messages, "max_tokens": 1}).json()
            messages.append(reply["choices"][0]["message"])
        posts = [
            proxy.posts - earlier for proxy, earlier in zip(fleet.proxies, before, strict=True)
        ]
        chosen.add(posts.index(3))
    assert len(chosen) > 1


@pytest.mark.parametrize(("turns", "replicas"), [(1, 2), (2, 1)])
def test_a_later_turn_stays_on_a_busy_replica_that_a_first_turn_leaves(fleet, turns, replicas):
    history = [*ASK["messages"], {"role": "assistant", "content": "Hello"}] * (turns - 1)
    body = ASK | {"messages": history + ASK["messages"]}
    before = [proxy.posts for proxy in fleet.proxies]
    fleet.script(gate := Gate())
    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(fleet.http.post, PATH, json=body) for _ in range(8)]
        wait_until(lambda: sum(proxy.posts for proxy in fleet.proxies) == sum(before) + 8)
        gate.open.set()
    assert [reply.result().status_code for reply in replies] == [200] * 8
    assert sum(p.posts > posts for p, posts in zip(fleet.proxies, before, strict=True)) == replicas


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_frees_its_slot(fleet, stream):
    fleet.script(gate := Gate())
    with send_raw(fleet, json.dumps(ASK | {"stream": stream})):
        server = fleet.busy_server()
    wait_until(lambda: not server.engine.in_flight)
    gate.open.set()


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"\xef\xbb\xbf \r\n" + json.dumps(ASK).encode(), 200, "choices"),
        (b"", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"messages": [1, {"content": {}}], "prompt": [[]]}', 400, "messages"),
        (b'{"arriero_resume": {}}', 400, "gateway's own field"),
        (b" " * 2_000_001, 413, "2000000 bytes"),
    ],
    ids=["bom", "empty", "deep", "list", "shapes", "internal", "large"],
)
def test_odd_bodies(fleet, body, status, words):
    response = fleet.http.post(PATH, content=body)
    assert (response.status_code, words in response.text) == (status, True)


def test_other_routes_and_broken_requests_are_refused_and_not_logged(fleet):
    assert "/v1/models" in fleet.http.post("/generate").json()["error"]["message"]
    assert fleet.http.get(PATH).headers["Allow"] == "POST"
    with socket.create_connection(("127.0.0.1", fleet.http.base_url.port)) as client:
        client.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer sesame\x00\r\n\r\n")
        assert b" 400 " in client.recv(4096)
    fleet.http.get("/v1/models/sesame").raise_for_status()
    assert "sesame" not in fleet.process.log


@pytest.mark.slow
def test_a_silent_or_stopping_replica_is_left_and_the_last_one_ends_in_an_error(start):
    fleet = start(2, "--stall-seconds=2", "--hold-seconds=1", settings={"drain_seconds": 0})
    fleet.script(slowly)
    body = STREAM | {"max_tokens": 60}
    expected = answers_of(fleet.http.post(PATH, json=body).content)
    fleet.faults.append(("silence", 2000))
    assert answers_of(fleet.http.post(PATH, json=body).content) == expected
    wait_until(lambda: fleet.metric("replicas") == 2)
    with ThreadPoolExecutor() as pool:
        moved = pool.submit(fleet.http.post, PATH, json=body)
        fleet.busy_server().begin_drain()
        assert answers_of(moved.result().content) == expected
        assert fleet.metric("retries_total") == 2
        stranded = pool.submit(fleet.http.post, PATH, json=LONG)
        fleet.busy_server().begin_drain()
        assert "No replica of upstream is ready" in last_error(stranded.result())["message"]
    refused = fleet.http.post(PATH, json=ASK)
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")


def test_replicas_check_the_key_and_another_model_refuses_to_resume(start):
    fleet = start(2, api_key="sesame")
    for headers in ({}, {"Authorization": "Bearer s\xe9same".encode("latin-1")}):
        assert fleet.http.post(PATH, json=ASK, headers=headers).status_code == 401
    assert fleet.http.get("/v1/models").headers["WWW-Authenticate"] == "Bearer"
    fleet.http.headers["Authorization"] = "Bearer sesame"
    fleet.servers[0].model.identity = "another"
    fleet.faults.append(("cut", 2000))
    assert "refuse to go on" in last_error(fleet.http.post(PATH, json=STREAM))["message"]


def test_a_full_replica_passes_a_request_on_and_a_full_gateway_refuses(start):
    flags = ["--max-concurrent-requests=3", "--buffer-bytes=10000"]
    fleet = start(2, *flags, limits={"max_concurrent_requests": 1})
    large = fleet.http.post(PATH, json=ASK | {"user": "x" * 10_000})
    assert (large.status_code, "buffers" in large.text) == (429, True)

    def beside_an_unfinished_request():
        with send_raw(fleet, "{", length=9):
            return fleet.http.post(PATH, json=ASK).text

    fleet.script(gate := Gate())
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(fleet.http.post, PATH, json=ASK) for _ in range(2)]
        wait_until(lambda: all(server.engine.in_flight for server in fleet.servers))
        assert "Model is overloaded" in fleet.http.post(PATH, json=ASK).json()["error"]["message"]
        wait_until(lambda: "gateway has 3" in beside_an_unfinished_request())
        gate.open.set()
        assert [reply.result().status_code for reply in held] == [200, 200]


def test_only_so_many_requests_are_held(start):
    fleet = start(1, "--max-held=1", "--hold-seconds=60")
    fleet.servers[0].model.draining = True
    with ThreadPoolExecutor() as pool:
        held = pool.submit(fleet.http.post, PATH, json=ASK)
        wait_until(lambda: fleet.metric("held_requests"))
        assert fleet.http.post(PATH, json=ASK).status_code == 429
        fleet.servers[0].model.draining = False
        assert held.result().status_code == 200


def test_held_requests_leave_half_of_the_gateway_to_others(start):
    fleet = start(1, "--max-concurrent-requests=3", "--hold-seconds=60")
    fleet.servers[0].model.draining = True
    with ThreadPoolExecutor() as pool:
        held = pool.submit(fleet.http.post, PATH, json=ASK)
        wait_until(lambda: fleet.metric("held_requests"))
        assert "wait for their models" in fleet.http.post(PATH, json=ASK).text
        fleet.servers[0].model.draining = False
        assert held.result().status_code == 200


@pytest.mark.slow
def test_a_non_streamed_request_waits_for_a_slow_replica_and_not_for_a_frozen_one(start):
    fleet = start(2, "--stall-seconds=1")
    fleet.script(gate := Gate())
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(fleet.http.post, PATH, json=ASK)
        proxy = fleet.proxies[fleet.servers.index(fleet.busy_server())]
        wait_until(lambda: proxy.probes >= 2)
        assert not fleet.metric("retries_total")
        proxy.frozen = True
        wait_until(lambda: fleet.metric("retries_total"))
        gate.open.set()
        assert reply.result().status_code == 200


def test_when_the_buffers_are_full_a_stream_continues_but_cannot_be_resumed(start):
    fleet = start(2, "--buffer-bytes=1000")
    fleet.script(counting)
    body = STREAM | {"max_tokens": 300}
    assert (
        answers_of(fleet.http.post(PATH, json=body).content)["usage"][0]["completion_tokens"] == 300
    )
    fleet.faults.append(("cut", 50_000))
    assert "cannot be resumed" in last_error(fleet.http.post(PATH, json=body))["message"]


@pytest.mark.slow
def test_a_stopping_gateway_drains_requests_and_fails_those_that_take_too_long(start):
    fleet = start(1, "--drain-seconds=3")
    fleet.script(slowly)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(fleet.http.post, PATH, json=LONG)
        server = fleet.busy_server()
        short = pool.submit(fleet.http.post, PATH, json=STREAM | {"max_tokens": 12})
        wait_until(lambda: server.engine.in_flight == 2)
        fleet.process.popen.send_signal(signal.SIGTERM)
        wait_until(lambda: fleet.http.get("/health").status_code == 503)
        assert answers_of(short.result().content)["usage"][0]["completion_tokens"] == 12
        assert "shutting down" in last_error(long.result())["message"]
    assert fleet.process.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--upstream=ftp://127.0.0.1"], "http://HOST:PORT"),
        (["--upstream=http://:sesame@127.0.0.1"], "no password"),
        (["--upstream=127.0.0.1:1", "--namespace=a"], "uses no cluster"),
        ([], "No cluster was found"),
    ],
)
def test_bad_flags_are_explained(flags, words, tmp_path):
    env = {"KUBECONFIG": tmp_path / "missing", "KUBERNETES_SERVICE_HOST": ""}
    result = arriero(*flags, program=BIN / "arriero-gateway", env=env)
    assert result.returncode
    assert words in result.stderr.splitlines()[-1]
