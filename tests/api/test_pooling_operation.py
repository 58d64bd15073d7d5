"""What an embedder's or a reranker's server shares with a generator's."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx2
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from arriero.cli.options import ServeOptions
from arriero.cli.pooling import check_pooling_options
from arriero.errors import OptionError
from tests.support.pooling_server import PoolingServer, summary, words
from tests.support.process import wait_until
from tests.support.raw_http import connect
from tests.support.scripted import Gate

PATH = "/v1/embeddings"
_GENERATE = ["/v1/chat/completions", "/v1/messages", "/v1/responses", "/generate"]
_EMBED, _RERANK = [PATH, "/embed"], ["/v1/rerank", "/v2/rerank", "/rerank"]
_STATUSES = {"/generate": 422, "/embed": 424, "/rerank": 424}


def assert_refused(server, paths, advice):
    for path in paths:
        reply = server.http.post(path, json={})
        assert (reply.status_code, advice in reply.text) == (_STATUSES.get(path, 400), True)
    assert not set(paths) & set(server.http.get("/openapi.json").json()["paths"])


def test_a_generator_names_its_routes(server):
    assert_refused(server, _EMBED + _RERANK, "use /v1/chat/completions")


@pytest.mark.parametrize(
    ("task", "own", "others"), [("embed", _EMBED, _RERANK), ("rerank", _RERANK, _EMBED)]
)
def test_a_pooling_model_names_and_documents_its_routes(task, own, others):
    with PoolingServer(task) as server:
        assert_refused(server, _GENERATE + others, f"use {own[0]}")
        assert all(path in server.http.get("/docs").text for path in own)
        assert f"curl URL{own[0]} " in server.http.get("/", headers={"Accept": "text/html"}).text


def test_load_is_counted_in_requests_until_the_server_is_full_and_then_drains():
    gate = Gate(summary)
    with PoolingServer(script=gate, requests=2) as server, ThreadPoolExecutor() as threads:
        first = threads.submit(server.http.post, PATH, json={"input": ["5"] * 20})
        assert gate.reached.wait(60)
        second = threads.submit(server.http.post, "/embed", json={"inputs": ["5 6"] * 3})
        wait_until(lambda: server.metric("tgi_queue_size") == 1)
        assert server.metric("tgi_batch_current_size") == 1
        assert server.metric("arriero_pending_inputs") == 23
        full = server.http.post("/embed", json={"inputs": "5"})
        assert (full.status_code, full.json()["error_type"]) == (429, "overloaded")
        server.begin_drain()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert server.http.post(PATH, json={"input": "5"}).status_code == 503
        gate.open.set()
        assert (len(first.result().json()["data"]), len(second.result().json())) == (20, 3)


def test_counters_and_the_log(caplog):
    caplog.set_level(logging.INFO)
    with PoolingServer() as server:
        server.post(PATH, input=["77 77", "77"])
        server.post(PATH, 400, input=words(*[77] * 20))
        server.post(PATH, 400, input="5", prompt_name="secret")
        wait_until(lambda: server.metric("tgi_request_count") == 3)
        for name, value in {
            "tgi_request_success": 1,
            'tgi_request_failure{err="validation"}': 2,
            "tgi_batch_inference_count": 1,
            "tgi_request_input_length_count": 2,
            "arriero_pooled_inputs_total": 2,
            "arriero_pooled_tokens_total": 7,
            "vllm:num_requests_running": 0,
            "arriero_request_memory_bytes": 0,
        }.items():
            assert server.metric(name) == value, name
    assert "7 tokens in 2 inputs" in caplog.text
    assert "Input 0 is too long: 22 tokens" in caplog.text
    assert "77 77" not in caplog.text
    assert "secret" not in caplog.text


def test_a_client_that_goes_away_loses_its_waiting_inputs():
    gate = Gate(summary)
    body = b'{"input": [%b"5"]}' % (b'"5",' * 99)
    request = b"POST /v1/embeddings HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with PoolingServer(script=gate) as server:
        with connect(server.port, request):
            assert gate.reached.wait(60)
        wait_until(lambda: not server.engine.in_flight)
        gate.open.set()
        assert server.http.post(PATH, json={"input": "6"}).is_success
        assert list(map(len, server.backend.steps)) == [8, 1]
        assert server.metric('tgi_request_failure{err="dropped"}') == 1


def test_a_reply_is_charged_before_it_is_computed():
    gate, body = Gate(lambda _: [1] * 1000), {"input": ["5"] * 20}
    options = {"config": {"dimensions": 1000}, "settings": {"request_memory": 1 << 20}}
    with PoolingServer(script=gate, **options) as server, ThreadPoolExecutor() as threads:
        assert "fewer than 27" in server.post("/embed", 413, inputs=["5"] * 40)["error"]
        first = threads.submit(server.http.post, PATH, json=body)
        assert gate.reached.wait(60)
        assert "memory" in server.post(PATH, 429, **body)["error"]["message"]
        gate.open.set()
        assert first.result().is_success
        wait_until(lambda: server.metric("arriero_request_memory_bytes") == 0)
        server.post(PATH, input=["5"] * 40, encoding_format="base64")


def test_a_bad_result_fails_its_request_and_a_bad_backend_the_server():
    with PoolingServer(script=lambda _: [math.nan] * 4) as server:
        assert server.post("/embed", 424, inputs="5")["error_type"] == "backend"
        assert "not a finite" in server.post(PATH, 500, input="5")["error"]["message"]
        assert server.http.get("/health").is_success
        server.backend.script = lambda _: 1 / 0
        assert server.post("/embed", 503, inputs="5")["error_type"] == "unhealthy"
        assert server.http.get("/health").status_code == 503


def test_keys_and_grpc():
    with PoolingServer(api_key="key") as server, grpc.insecure_channel(server.grpc) as channel:
        server.post(PATH, 401, input="5")
        keyed = httpx2.post(server.url + PATH, json={"input": "5"}, headers={"x-api-key": "key"})
        assert keyed.is_success
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        with pytest.raises(grpc.RpcError, match="use /v1/embeddings") as caught:
            channel.unary_unary("/generate.v3.TextGenerationService/Info")(b"")
        assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("name", ["chat_template", "draft_model", "lora_file", "uds_path"])
def test_a_generators_option_is_refused_by_name(name):
    with pytest.raises(OptionError, match=f"--{name.replace('_', '-')} is for a model that"):
        check_pooling_options(ServeOptions("model", **{name: "given"}))
