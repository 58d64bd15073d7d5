"""Clients that send too much, too little or too many at once, or that do not read."""

import contextlib
import json
import re
import resource
import socket
import time

import grpc
import pytest

from arriero.api.shard import server as shard_server
from arriero.net.connection import Deadlines
from tests.support.front_door import FrontDoor
from tests.support.process import wait_until
from tests.support.raw_http import (
    HEALTH,
    PATIENCE_SECONDS,
    ask,
    connect,
    head,
    is_open,
    post,
    read_to_end,
    reply_on,
)
from tests.support.router import Shard
from tests.support.scripted import Gate

ONE_AT_A_TIME = {"max_concurrent_requests": 1}
LONG_STREAM = {"prompt": "a", "max_tokens": 1000, "stream": True}
LONG_NAME = "x" * 2000  # In each event, so 2 MB in all. The kernel alone would take that much.


class TestTheRuntime(FrontDoor):
    @pytest.fixture
    def port(self, server):
        return server.port


@pytest.fixture
def clients():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(connect(*args, **options))


def test_silent_and_slow_clients_have_deadlines(serve, clients):
    deadlines = Deadlines(head_seconds=0.3, body_seconds=0.3, idle_seconds=0.3)
    server = serve(gate := Gate(), settings={"deadlines": deadlines})
    waiting, idle = clients(server.port, post()), clients(server.port, HEALTH)
    silent, upload = clients(server.port), clients(server.port, post()[:-1])
    slow = clients(server.port, head()[:-2] + b"X: ")
    wait_until(lambda: not is_open(slow) or slow.sendall(b"a"), PATIENCE_SECONDS)
    assert (reply_on(slow).status, reply_on(upload).status) == (408, 408)
    assert (read_to_end(silent), read_to_end(idle)[:12]) == (b"", b"HTTP/1.1 200")
    gate.open.set()
    assert reply_on(waiting).status == 200  # Waiting for the server has no deadline.


@pytest.mark.parametrize(
    "data", [b"", b"POST /", post()[:-1], HEALTH], ids=["silent", "head", "body", "kept alive"]
)
def test_at_the_cap_idle_connections_are_evicted_and_busy_ones_stay(serve, clients, data):
    server = serve(gate := Gate(), settings={"max_connections": 8})
    busy = clients(server.port, post())
    assert gate.reached.wait(60)
    idle = [clients(server.port, data) for _ in range(10)]
    assert ask(server.port, HEALTH).status == 200
    wait_until(lambda: sum(map(is_open, idle)) < 7, PATIENCE_SECONDS)
    assert not is_open(idle[0])
    gate.open.set()
    assert reply_on(busy).status == 200


def test_requests_in_flight_never_take_every_connection(serve, clients):
    server = serve(Gate(), settings={"max_connections": 4})
    for _ in range(3):
        clients(server.port, post())
    wait_until(lambda: server.engine.in_flight == 3)
    assert [ask(server.port, data).status for data in (post(), HEALTH)] == [429, 200]


def test_the_soft_file_limit_is_raised(serve):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        serve()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(hard, 1 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("kept_alive", [False, True])
def test_probes_pass_a_burst_of_requests(serve, clients, monkeypatch, kept_alive):
    server = serve(Gate(), limits=ONE_AT_A_TIME)
    burst = [clients(server.port, HEALTH) for _ in range(300 * kept_alive)]
    assert all(reply_on(client).status == 200 for client in burst)
    checks, before_health = [], []

    def check_available():  # Each request calls it, and so does /health.
        checks.append(server.model.metrics.requests._value.get())
        if len(checks) > checks[-1] and not before_health:
            before_health.append(checks[-1])

    monkeypatch.setattr(server.model, "check_available", check_available)
    with server.frozen():
        for client in burst or [clients(server.port) for _ in range(300)]:
            client.sendall(post())
        health = clients(server.port, HEALTH)
        metrics = clients(server.port, HEALTH.replace(b"health", b"metrics"))
    assert reply_on(health).status == 200
    before_metrics = re.search(rb"\ntgi_request_count (\S+)", reply_on(metrics).body)[1]
    assert max(*before_health, float(before_metrics)) < 50
    wait_until(lambda: len(checks) == 301)


def test_pipelined_requests_are_not_read_ahead(serve, clients):
    server = serve(Gate())
    client = clients(server.port, post())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    client.settimeout(0.3)
    with pytest.raises(TimeoutError):
        client.sendall(HEALTH * 100_000)
    assert server.engine.in_flight == 1


def test_a_stream_that_is_not_read_stops_and_goes_on_when_it_is(serve, clients):
    server = serve(lambda _: time.sleep(0.002) or 1000)
    server.model.name = LONG_NAME
    client = clients(server.port, post(LONG_STREAM), window=16384)
    wait_until(lambda: server.backend.steps)
    steps = 0
    while steps != (steps := len(server.backend.steps)):
        time.sleep(0.2)
    assert steps < 1000
    assert ask(server.port, post()).status == 200
    server.backend.script = lambda _: 1000
    events = [json.loads(event[6:]) for event in reply_on(client).body.split(b"\n\n")[:-2]]
    text = "".join(event["choices"][0]["text"] for event in events)
    assert text == server.tokenizer.decode([1000] * 1000)


@pytest.mark.parametrize(
    "request_",
    [post(LONG_STREAM), post({"inputs": " a" * 5000}, path="/tokenize")],
    ids=["stream", "whole"],
)
def test_a_client_that_reads_nothing_is_dropped(serve, clients, request_):
    settings = {"deadlines": Deadlines(write_seconds=0.4)}
    server = serve(lambda _: 1000, limits=ONE_AT_A_TIME, settings=settings)
    server.model.name = LONG_NAME
    client = clients(server.port, request_, window=4096)
    wait_until(lambda: not is_open(client), PATIENCE_SECONDS)
    server.wait_until_idle()
    wait_until(lambda: not server.metric("arriero_request_memory_bytes"))
    assert ask(server.port, post()).status == 200


def test_a_slow_reader_outlasts_the_write_deadline(serve, clients):
    server = serve(settings={"deadlines": Deadlines(write_seconds=0.6)})
    request = post({"inputs": " a" * 20_000}, "Connection: close", path="/tokenize")
    client, data = clients(server.port, request, window=16384), b""
    while piece := client.recv(16384):
        data += piece
        time.sleep(0.015)
    assert len(json.loads(data.partition(b"\r\n\r\n")[2])) == 20_000


def test_grpc_checks_the_key_before_it_waits_for_the_message(serve):
    server = serve(api_key="k")
    with grpc.insecure_channel(server.grpc) as channel:
        prefill = channel.stream_unary("/generate.v3.TextGenerationService/Prefill")
        never = Gate(lambda _: None)
        call = prefill.future(iter(lambda: never([]), None), timeout=PATIENCE_SECONDS)
        assert call.code() == grpc.StatusCode.UNAUTHENTICATED
        never.open.set()


def test_grpc_connections_are_capped_and_silent_ones_dropped(serve, clients, monkeypatch):
    monkeypatch.setitem(shard_server._OPTIONS, "grpc.max_allowed_incoming_connections", 2)
    monkeypatch.setitem(shard_server._OPTIONS, "grpc.server_handshake_timeout_ms", 500)
    server = serve()
    silent = [clients(int(server.grpc.rpartition(":")[2])) for _ in range(4)]
    greeted = [bool(read_to_end(client)) for client in silent]
    assert greeted.count(True) == 2
    with Shard(server.grpc) as shard:
        assert shard.Info().device_type == "cpu"
