"""Embedding and reranking requests. tests/e2e/test_rag.py has them reach real pods."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.gateway.cluster_gateway import ClusterGateway
from tests.gateway.fault_proxy import FaultProxy
from tests.support.process import wait_until

PATHS = ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/embed", "/rerank")


class Echo(BaseHTTPRequestHandler):
    """Replies with what it was asked, and as many bytes of padding as the body says."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts += 1
        assert self.server.open.wait(60)
        asked = {"url": self.server.url, "path": self.path, "key": self.headers["Authorization"]}
        reply = json.dumps(asked | {"padding": "x" * body.get("padding", 0)}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def replicas():
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Echo)) for _ in "abc"]
        for each in servers:
            each.url, each.posts = f"http://127.0.0.1:{each.server_port}", 0
            each.open = threading.Event()
            each.open.set()
            threading.Thread(target=each.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(each.shutdown)
        yield servers


@pytest.fixture
def gateway():
    with ClusterGateway(buffer_bytes=2_000_000) as running:
        yield running


def test_the_path_the_query_the_body_or_the_task_names_the_model(gateway, replicas):
    own, theirs, reranker = (each.url for each in replicas)
    gateway.serve("home/own", [own], task="embed")
    gateway.serve("team/theirs", [theirs], task="embed")
    gateway.serve("home/reranker", [reranker], task="rerank")
    for path, model, expected in (
        *((path, "team/theirs", (theirs, path)) for path in PATHS),
        ("/embed", None, (own, "/embed")),
        ("/rerank", None, (reranker, "/rerank")),
        ("/embed?model=team/theirs", "own", (theirs, "/embed")),
        ("/models/team/theirs/embed?model=own", "own", (theirs, "/embed")),
        ("/models/reranker/rerank", None, (reranker, "/rerank")),
    ):
        body = {"model": model} if model else {}
        asked = gateway.http.post(path, json=body, headers={"Authorization": "Bearer k"}).json()
        assert (asked["url"], asked["path"], asked["key"]) == (*expected, "Bearer k")


def test_errors_have_each_protocols_format(gateway):
    def refusal(path, **body):
        return gateway.http.post(path, json=body).json()

    assert refusal("/v1/embeddings", model="absent")["error"]["code"] == "model_not_found"
    assert "Give model" in refusal("/v2/rerank")["message"]
    assert "/models/NAMESPACE/NAME/embed" in refusal("/embed")["error"]
    assert refusal("/models/absent/rerank").keys() == {"error", "error_type"}


def test_equal_requests_are_spread_evenly(gateway, replicas):
    gateway.serve("home/own", [each.url for each in replicas], task="embed")
    for each in replicas:
        each.open.clear()
    with ThreadPoolExecutor(6) as pool:
        body = {"model": "own", "input": "Hello"}
        replies = [pool.submit(gateway.http.post, "/v1/embeddings", json=body) for _ in range(6)]
        wait_until(lambda: sum(each.posts for each in replicas) == 6)
        for each in replicas:
            each.open.set()
    assert [each.posts for each in replicas] == [2] * 3
    assert all(reply.result().is_success for reply in replies)


def test_a_request_is_held_and_a_broken_reply_is_retried(gateway, replicas):
    model, faults = gateway.serve("home/own", [], task="embed"), [("cut", 100_000)]
    with (
        ThreadPoolExecutor() as pool,
        contextlib.closing(FaultProxy(replicas[0].server_port, faults)) as proxy,
    ):
        reply = pool.submit(gateway.http.post, "/embed", json={"padding": 500_000})
        wait_until(lambda: model.held)
        gateway.serve("home/own", [proxy.url], task="embed")
        wait_until(lambda: model.retries)
        gateway.serve("home/own", [replicas[1].url], task="embed")
        assert len(reply.result().json()["padding"]) == 500_000


def test_large_replies_to_slow_clients_stay_within_the_budget(gateway, replicas):
    gateway.serve("home/own", [replicas[0].url], task="embed")
    size = 20_000_000  # More than the sockets hold.
    with contextlib.ExitStack() as stack:
        replies = [
            stack.enter_context(gateway.http.stream("POST", "/embed", json={"padding": size}))
            for _ in range(4)
        ]
        assert 1 << 20 < gateway.buffers.used <= gateway.buffers.size
        for reply in replies:
            assert len(json.loads(reply.read())["padding"]) == size
    wait_until(lambda: not gateway.buffers.used)
