"""Each API's errors are in its own format, whole and in mid-stream."""

import json
import socket

import openai
import pytest

from arriero.net.error_formats import ApiError
from arriero.net.framing import MAX_HEAD_BYTES
from tests.support.messages import named_events
from tests.support.scripted import counting

MESSAGES = {"max_tokens": 50, "messages": [{"role": "user", "content": "Hi"}]}


def kind_of(response):
    body = response.json()
    assert body == {"type": "error", "error": body["error"]}
    assert body["error"].keys() == {"type", "message"}
    return response.status_code, body["error"]["type"]


def fail_after(server, count):
    steps = iter(range(count))

    def script(tokens):
        if next(steps, None) is None:
            raise RuntimeError("The device is gone")
        return counting(tokens)

    server.backend.script = script


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [2000, 200_000], ids=["counted", "not counted to the end"])
def test_an_overlong_prompt_has_the_words_and_the_code_that_clients_match(server, words, stream):
    text = " a" * words
    messages = [{"role": "user", "content": text}]
    bodies = {
        "completions": {"prompt": text},
        "chat/completions": {"messages": messages},
        "responses": {"input": text},
        "messages": {"messages": messages, "max_tokens": 1},
    }
    for route, body in bodies.items():
        response = server.http.post(f"/v1/{route}", json=body | {"stream": stream})
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error")
        assert "prompt is too long" in error["message"]
        assert route == "messages" or error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_anthropics_routes_have_its_error_types(serve, path):
    server = serve(api_key="sesame", limits={"max_concurrent_requests": 0})
    http = server.http
    assert kind_of(http.post(path, json=MESSAGES)) == (401, "authentication_error")
    http.headers["x-api-key"] = "sesame"
    assert kind_of(http.get(path)) == (405, "invalid_request_error")
    assert kind_of(http.post(f"{path}/batches")) == (404, "not_found_error")
    assert kind_of(http.post(path, content=b" " * 2_000_001)) == (413, "request_too_large")
    assert kind_of(http.post(path, json=MESSAGES)) == (429, "rate_limit_error")
    server.model.draining = True
    assert kind_of(http.post(path, json=MESSAGES)) == (503, "overloaded_error")


def test_a_request_that_the_listener_rejects_gets_its_apis_format(server):
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(b"POST /v1/messages?beta=true HTTP/1.1\r\nA: " + b"a" * MAX_HEAD_BYTES)
        head, _, body = client.makefile("rb").read().partition(b"\r\n\r\n")
    assert b" 431 " in head
    assert json.loads(body)["type"] == "error"


def test_only_the_messages_routes_have_anthropics_format():
    assert "type" not in ApiError(404, "No").body("/v1/messages2")


def test_a_message_whose_engine_stops_ends_in_an_error(serve):
    server = serve()
    fail_after(server, 3)
    assert kind_of(server.http.post("/v1/messages", json=MESSAGES)) == (503, "overloaded_error")
    server = serve()
    fail_after(server, 3)
    data = server.http.post("/v1/messages", json=MESSAGES | {"stream": True}).content
    *events, last = named_events(data)
    assert last["type"] == "error"
    assert last["error"]["type"] == "overloaded_error"
    assert "message_stop" not in [event["type"] for event in events]


def test_a_failed_response_ends_in_a_numbered_event_on_which_the_sdk_raises(serve):
    server = serve()
    fail_after(server, 3)
    data = server.http.post("/v1/responses", json={"input": "Hi", "stream": True}).content
    events = named_events(data)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[-1]["type"], events[-1]["code"]) == ("error", "server_error")
    server = serve()
    fail_after(server, 3)
    with pytest.raises(openai.APIError) as raised:
        list(server.openai.responses.create(model="any", input="Hi", stream=True))
    assert raised.value.message == events[-1]["message"]
