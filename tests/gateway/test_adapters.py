"""Requests for adapters, while the replicas differ in which they have."""

import contextlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.gateway.cluster_gateway import ClusterGateway
from tests.gateway.fault_proxy import FaultProxy
from tests.support.process import wait_until
from tests.support.scripted import ScriptedAdapter, ScriptedServer

SQL = ScriptedAdapter("sql")
# Ids, times, and the counts that depend on what is cached.
VARYING = re.compile(r'[0-9a-f]{24,}|"(created(_at)?|cached_tokens|\w*input_tokens)":\d+')
COMPLETIONS = "/v1/completions"
MESSAGES = [{"role": "user", "content": "Hello"}]
BODIES = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 40},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 40},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 40},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 40},
}
COUNTS = {
    "/v1/responses/input_tokens": {"input": "Hello"},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
}


@pytest.fixture(scope="module")
def tuned(smollm):
    with ScriptedServer(smollm, adapters={"sql": SQL}) as server:
        yield server


@pytest.fixture(scope="module")
def plain(smollm):
    """As a pod from before the model had adapters. It takes any name."""
    with ScriptedServer(smollm) as server:
        yield server


@pytest.fixture
def following(smollm, tmp_path):
    (path := tmp_path / "adapters.json").write_text("[]")
    with ScriptedServer(smollm, lora_file=path, sources={"sql": SQL}) as server:
        yield server


@pytest.fixture
def outdated():
    """As a replica of a release with no adapters, which knows nothing of the headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"text": "base"}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def gateway():
    with ClusterGateway() as running:
        yield running


def ask(via, model, prompt="Hello"):
    return via.http.post(COMPLETIONS, json={"model": model, "prompt": prompt, "max_tokens": 3})


def text(via, model, prompt="Hello"):
    return ask(via, model, prompt).raise_for_status().json()["choices"][0]["text"]


def test_adapters_are_listed_with_their_parent_at_zero_replicas(gateway):
    gateway.serve("home/llm", [], adapters=["org/sql"])
    listed = gateway.http.get("/v1/models").json()["data"]
    expected = [("home/llm", None), ("home/llm:org/sql", "home/llm")]
    assert [(each["id"], each["parent"]) for each in listed] == expected
    assert gateway.http.get("/v1/models/home/llm:org/sql").json() == listed[1]


@pytest.mark.parametrize("path", BODIES)
def test_every_name_reaches_the_replica_and_a_stream_resumes(gateway, tuned, path):
    faults = []
    with contextlib.ExitStack() as stack:
        proxies = [FaultProxy(tuned.port, faults) for _ in range(2)]
        for proxy in proxies:
            stack.callback(proxy.close)
        model = gateway.serve("home/llm", [proxy.url for proxy in proxies], adapters=["sql"])

        def events(via, name):
            body = BODIES[path] | {"model": name, "stream": True}
            data = via.http.post(path, json=body).raise_for_status().text
            data = VARYING.sub("", data)
            return re.findall("^data: .*", data, re.M)

        for own, names in {"scripted": ["llm", "home/llm"], "sql": ["sql", "home/llm:sql"]}.items():
            expected = events(tuned, own)
            assert [events(gateway, name) for name in names] == [expected] * 2
        assert '"model":"sql"' in expected[0]
        faults.append(("cut", 2500))
        assert events(gateway, "llm:sql") == expected
        assert model.retries == 1


def test_counting_and_stored_responses_take_the_gateways_names(gateway, tuned):
    gateway.serve("home/llm", [tuned.url], adapters=["sql"])
    for name in ("home/llm", "home/llm:sql"):
        for path, body in COUNTS.items():
            assert gateway.http.post(path, json=body | {"model": name}).json()["input_tokens"] > 0
        body = BODIES["/v1/responses"] | {"model": name}
        stored = gateway.http.post("/v1/responses", json=body).json()
        found = gateway.http.get(f"/v1/responses/{stored['id']}", params={"model": name})
        assert found.json() == stored


def test_only_a_replica_with_the_adapter_answers(gateway, tuned, plain, following, outdated):
    urls = [each.url for each in (tuned, plain, following, outdated)]
    model = gateway.serve("home/llm", urls, adapters=["sql"])
    for prompt in map(str, range(40)):
        assert text(gateway, "sql", prompt) == text(tuned, "sql", prompt)
    assert outdated.bodies
    assert (model.replicas.up, model.retries) == (urls, 0)


def test_a_request_waits_for_a_replica_and_then_for_its_adapter(gateway, tuned, following):
    model = gateway.serve("home/llm", [], adapters=["sql"])
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(text, gateway, "sql")
        wait_until(lambda: model.held)  # What scales the model up from zero.
        gateway.serve("home/llm", [following.url], adapters=["sql"])
        assert text(gateway, "llm") == text(tuned, "scripted")
        wait_until(lambda: model.held)
        following.list_adapters(("sql", "sql"))
        assert answer.result() == text(tuned, "sql")


def test_a_failed_adapter_gives_its_error_and_harms_no_other(gateway, following, tuned):
    following.list_adapters(("sql", "sql"), ("bad", "absent"))
    model = gateway.serve("home/llm", [following.url], adapters=["sql", "bad"])
    assert ask(gateway, "bad").json()["error"]["code"] == "adapter_failed"
    assert text(gateway, "sql") == text(tuned, "sql")
    assert model.replicas.up == [following.url]


def test_an_adapter_that_never_arrives_gives_a_clear_error(plain, outdated):
    with ClusterGateway(hold_seconds=1) as gateway:
        for replica, words in ((plain, "No replica has loaded"), (outdated, "upgrade the runtime")):
            gateway.serve("home/llm", [replica.url], adapters=["sql"])
            response = ask(gateway, "sql")
            error = response.json()["error"]
            assert (response.status_code, error["code"]) == (503, "adapter_not_ready")
            assert words in error["message"]
    assert len(outdated.bodies) == 1


def test_each_adapter_has_its_own_choice_of_replica(gateway, smollm):
    adapters = {f"a{n}": ScriptedAdapter(f"a{n}", rank=1) for n in range(24)}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(ScriptedServer(smollm, adapters=adapters))
        proxies = [
            stack.enter_context(contextlib.closing(FaultProxy(server.port, []))) for _ in "ab"
        ]
        gateway.serve("home/llm", [proxy.url for proxy in proxies], adapters=adapters)
        for name in ("a0", "home/a0", "llm:a0", "home/llm:a0"):
            text(gateway, name)
        assert sorted(proxy.posts for proxy in proxies) == [0, 4]
        for name in adapters:
            text(gateway, name)
        assert all(proxy.posts for proxy in proxies)


def test_with_upstreams_the_replicas_resolve_names(start):
    fleet = start(2, adapters={"org/sql": SQL})
    assert text(fleet, "org/sql") == text(fleet.servers[0], "org/sql") != text(fleet, "scripted")
    assert ask(fleet, "absent").json()["error"]["code"] == "model_not_found"
    assert fleet.http.get("/v1/models/org/sql").json()["parent"] == "scripted"
