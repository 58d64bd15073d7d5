"""A failed request's log line has its path and its reason, and none of the client's text."""

import logging

import pytest

from arriero.api.http.request_log import RouteNames
from tests.support.process import wait_until

SECRET = "vicuna"
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1}


@pytest.fixture
def logged(caplog):
    """Sends a request, and returns its line."""
    caplog.set_level(logging.DEBUG, "arriero")

    def send(server, method, path, **options):
        caplog.clear()
        server.http.request(method, path, **options)
        [line] = wait_until(lambda: [m for m in caplog.messages if m.startswith(f"{method} /")])
        assert SECRET not in "".join(r.getMessage() for r in caplog.records if "arriero" in r.name)
        return line

    return send


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"temperature": -1}, "temperature: Input should be greater than or equal to 0"),
        ({"temperature": SECRET}, "temperature: Input should be a valid number"),
        ({"mirostat": 2}, "mirostat: Not supported"),
        ({SECRET: SECRET}, "?: Not supported"),
        ({"logit_bias": {SECRET: 1}}, "logit_bias.?: "),
        ({"messages": [{"role": SECRET}]}, "messages.0"),
        ({"chat_template_kwargs": {"tools": SECRET}}, "... is a field of the request"),
        ({"messages": [{"role": "user", "content": f"{SECRET} " * 2000}]}, " tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_the_field_and_the_fault(server, logged, fields, reason):
    start, _, given = logged(server, "POST", CHAT, json=HELLO | fields).partition(": ")
    assert start.startswith(f"POST {CHAT} 400 in ")
    assert reason in given


def test_a_schema_that_is_refused_is_not_quoted(server, logged):
    schema = {"type": "object", "properties": {SECRET: {"$ref": f"#/{SECRET}"}}}
    wanted = {"type": "json_schema", "json_schema": {"name": SECRET, "schema": schema}}
    line = logged(server, "POST", CHAT, json=HELLO | {"response_format": wanted})
    assert line.startswith(f"POST {CHAT} 400 in ")
    assert line.partition(": ")[2]


def test_a_templates_error_is_not_quoted(serve, logged):
    server = serve(template={"default": "{{ raise_exception(messages[-1].content) }}"})
    assert "chat template" in logged(server, "POST", CHAT, json=HELLO)


def test_bad_json_a_wrong_method_and_success(server, logged):
    assert ": The body is not valid JSON" in logged(server, "POST", CHAT, content=SECRET)
    assert logged(server, "PUT", CHAT).endswith(": The route takes another method")
    assert logged(server, "POST", CHAT, json=HELLO).endswith(" tokens in, 1 out")


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        (f"/v1/audio/speech?text={SECRET}", "/v1/audio/speech"),
        (f"/a%3F{SECRET}", "/a"),
        ("/a%0AERROR%20%1B[31m%ff", "/a%0AERROR%20%1B%5B31m%EF%BF%BD"),
        (f"/v1/files/{SECRET * 5}/content", "/v1/files/.../content"),
        ("/a" * 2000, "/a" * 50 + "..."),
    ],
    ids=["query", "encoded query", "control characters", "id", "long"],
)
def test_an_unknown_path_is_shown_safely(server, logged, path, shown):
    line = logged(server, "POST", path)
    assert line.startswith(f"POST {shown} 404 in ")
    assert line.endswith(": Not Found")


def test_a_routes_parameters_are_not_shown():
    routes = RouteNames({"/v1/things", "/v1/things/{id}", "/v1/models/{name:path}"})
    paths = "/v1/things", "/v1/things/7", "/v1/models/a/b", "/v1/things/7/8"
    assert [*map(routes.of, paths)] == ["/v1/things", "/v1/things/{id}", "/v1/models/{name}", None]


def test_a_key_is_never_shown(serve, logged):
    server = serve(api_key=SECRET)
    line = logged(server, "GET", f"/{SECRET}/v1/models", headers={"x-api-key": f"{SECRET}!"})
    assert line.startswith("GET /.../v1/models 401 in ")
    assert line.endswith(": The API key is missing or wrong")


def test_a_stream_that_fails_after_its_status_has_a_reason(serve, logged):
    def script(tokens):
        raise MemoryError("no more")

    line = logged(serve(script), "POST", CHAT, json=HELLO | {"stream": True})
    assert line.startswith(f"POST {CHAT} 200 in ")
    assert "no more" in line
