"""Keys, limits, disconnects, health, draining and metrics."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support.process import wait_until
from tests.support.router import Shard
from tests.support.scripted import Gate, counting

SHORT = {"prompt": "Hello", "max_tokens": 3}


def post(server, body=SHORT, path="/v1/completions", **options):
    return server.http.post(path, json=body, **options)


def open_request(server, body, path="/v1/completions"):
    """A request on a socket of its own, which the test can close at any moment."""
    data = json.dumps(body)
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
    )
    return connection


def grpc_health(server):
    with grpc.insecure_channel(server.grpc) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def test_the_key_guards_http_and_tcp_but_not_probes_or_the_socket(serve):
    server = serve(api_key="Secret")
    for wrong in ("", "Bearer secret", "Basic Secret", "Bearer é".encode()):
        for path in ("/v1/completions", "/", "/generate", "/tokenize"):
            assert post(server, path=path, headers={"Authorization": wrong}).status_code == 401
    assert post(server, headers={"Authorization": "bearer Secret"}).status_code == 200
    with pytest.raises(openai.AuthenticationError):
        server.openai.models.list()
    assert [server.http.get(p).status_code for p in ("/health", "/metrics", "/info")] == [
        200,
        200,
        401,
    ]

    with Shard(server.grpc) as shard, pytest.raises(grpc.RpcError) as caught:
        shard.Info()
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert grpc_health(server) == "SERVING"
    for shard in (
        Shard(server.socket),
        Shard(server.grpc, "v2", [("authorization", "Bearer Secret")]),
    ):
        with shard:
            assert shard.Info().device_type == "cpu"


def test_either_header_may_hold_the_key(serve):
    server = serve(api_key="Secret")
    for bearer, key, status in (
        ("", "Secret", 200),
        ("Bearer other", "Secret", 200),
        ("Bearer Secret", "other", 200),
        ("", "secret", 401),
        ("", "Bearer Secret", 401),
        ("", "é".encode(), 401),
    ):
        headers = {"Authorization": bearer, "x-api-key": key}
        assert post(server, headers=headers).status_code == status


def test_a_full_server_answers_429_and_health_still_answers(serve):
    gate = Gate()
    server = serve(gate, limits={"max_concurrent_requests": 2})
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(post, server) for _ in range(2)]
        wait_until(lambda: server.engine.in_flight == 2 and gate.reached.is_set())
        refused = post(server), post(server, {"inputs": "a"}, "/generate_stream")
        assert [(r.status_code, r.headers["retry-after"]) for r in refused] == [(429, "1")] * 2
        assert refused[1].json()["error_type"] == "overloaded"
        assert server.http.get("/health").status_code == 200
        assert server.metric("vllm:num_requests_running") + server.metric("tgi_queue_size") == 2
        assert server.metric("vllm:kv_cache_usage_perc") > 0
        gate.open.set()
        assert [reply.result().status_code for reply in held] == [200, 200]
    assert post(server).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("queued", [False, True])
def test_a_client_that_leaves_frees_its_slot(serve, stream, queued):
    gate = Gate()
    server = serve(gate, slots=1)
    with ThreadPoolExecutor() as pool:
        if queued:
            ahead = pool.submit(post, server)
            assert gate.reached.wait(60)
        with open_request(server, {"prompt": "Bye", "max_tokens": 1000, "stream": stream}):
            wait_until(lambda: server.engine.in_flight == 1 + queued and gate.reached.is_set())
        wait_until(lambda: server.engine.in_flight == queued)
        gate.open.set()
        assert not queued or ahead.result().status_code == 200
    server.wait_until_idle()
    assert len(server.backend.steps) == (3 if queued else 1)
    assert 'tgi_request_failure{err="dropped"} 1.0' in server.http.get("/metrics").text


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b'{"prompt": "a"', 400),
        (b"[]", 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": ' + b"[" * 100_000, 400),
        (b'{"prompt": []}', 400),
        (b'{"prompt": ""}', 400),
        (b'{"prompt": [' + b"9" * 30 + b"]}", 400),
        (b" " * 2_000_001, 413),
        ([b" " * 1_000_001] * 2, 413),
        (b'\xef\xbb\xbf{"prompt": "a",\r\n"max_tokens": 1}\r\n', 200),
    ],
    ids=lambda value: str(value)[:30],
)
def test_odd_bodies(server, body, status):
    reply = server.http.post(
        "/v1/completions", content=body if isinstance(body, bytes) else iter(body)
    )
    assert reply.status_code == status
    assert status == 200 or reply.json()["error"]["message"]
    assert post(server).status_code == 200


def test_a_dead_engine_fails_its_requests_and_health(serve):
    def script(tokens):
        if len(tokens) > 3:
            raise MemoryError("no more")
        return counting(tokens)

    server = serve(script)
    stream = server.openai.completions.create(model="", prompt="Hello", max_tokens=9, stream=True)
    with pytest.raises(openai.APIError, match="no more"):
        list(stream)
    assert server.http.get("/health").status_code == post(server).status_code == 503
    wait_until(lambda: grpc_health(server) == "NOT_SERVING")
    with Shard(server.socket) as shard, pytest.raises(grpc.RpcError, match="no more"):
        shard.Health()


def test_a_stuck_engine_fails_its_requests_and_health(serve):
    server = serve(Gate(), engine={"step_timeout": 0.2})
    reply = post(server)
    assert (reply.status_code, server.http.get("/health").status_code) == (503, 503)
    assert "stuck" in reply.json()["error"]["message"]


def test_draining_finishes_what_is_in_flight_and_refuses_the_rest(serve):
    gate = Gate()
    server = serve(gate)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(post, server)
        assert gate.reached.wait(60)
        server.begin_drain()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert (post(server).status_code, grpc_health(server)) == (503, "NOT_SERVING")
        gate.open.set()
        assert held.result().json()["usage"]["completion_tokens"] == 3
    wait_until(lambda: not server.thread.is_alive())


def test_a_stream_that_outlasts_the_drain_ends_with_an_error(serve):
    server = serve(Gate(), settings={"drain_seconds": 0.1})
    stream = server.openai.completions.create(model="", prompt="Hello", stream=True)
    server.begin_drain()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)


def test_metrics_have_tgis_names_and_the_endpoint_pickers(serve):
    server = serve()
    post(server)
    post(server, {"prompt": 1})
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    assert {"vllm:num_requests_waiting", "vllm:cache_config_info"} < {f.name for f in families}
    expected = {
        "tgi_request_count": 2,
        "tgi_request_success": 1,
        'tgi_request_failure{err="validation"}': 1,
        'tgi_batch_inference_count{method="prefill"}': 1,
        'tgi_batch_inference_count{method="decode"}': 2,
        "tgi_request_generated_tokens_sum": 3,
        "tgi_request_duration_count": 1,
        "vllm:kv_cache_usage_perc": 0,
    }
    assert {name: server.metric(name) for name in expected} == expected


def test_the_openapi_document_is_whole(server):
    assert "/openapi.json" in server.http.get("/docs").text
    reply = server.http.get("/openapi.json")
    document = reply.json()
    body = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]
    assert "messages" in body["content"]["application/json"]["schema"]["properties"]
    references = {part.split('"')[0] for part in reply.text.split("#/components/schemas/")[1:]}
    assert references == document["components"]["schemas"].keys()


def test_browsers_may_call_from_the_allowed_origins(serve):
    server = serve(api_key="k", settings={"cors_origins": ["https://app.example"]})
    for origin, status in (("https://app.example", 200), ("https://other.example", 400)):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        assert server.http.options("/generate", headers=headers).status_code == status
