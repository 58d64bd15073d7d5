"""A failed request's log line has its path and its reason, and none of the client's text."""

import asyncio
import logging
import re

import pytest
from aiohttp.test_utils import TestClient, TestServer

from arriero.errors import GenerationError
from arriero_gateway.app import Gateway
from arriero_gateway.cluster.catalog import ClusterCatalog
from arriero_gateway.settings import Settings
from tests.support.process import wait_until

SECRET = "vicuna"
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1}
REPLICA = r"The replica 127\.0\.0\.1:\d+"


def logged(fleet, method, path, **options):
    """Sends a request, and returns its line, without the time."""
    fleet.http.get(mark := f"/mark{len(fleet.process.log)}")  # Earlier lines arrive before this.
    start = fleet.process.wait_for(f"{mark} .*\n", 10).end()
    fleet.http.request(method, path, **options)
    [line] = wait_until(lambda: re.findall(f"{method} /.*", fleet.process.log[start:]), 10)
    assert SECRET not in fleet.process.log
    return re.sub(r" in [\d.]+ s", "", line)


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"json": HELLO}, "upstream 200"),
        ({"json": HELLO | {"stream": True}}, "upstream 200"),
        ({"content": SECRET}, "- 400: The body is not valid JSON: .*"),
        ({"json": HELLO | {SECRET: 1}}, f"upstream 400: {REPLICA} answered Bad Request"),
        (
            {"json": {"messages": [{"role": "user", "content": f"{SECRET} " * 2000}]}},
            f"upstream 400: {REPLICA} answered context_length_exceeded",
        ),
    ],
    ids=["success", "stream", "own", "replica", "code"],
)
def test_a_line_has_the_reason_for_a_failure(fleet, options, ending):
    assert re.fullmatch(f"POST {CHAT} {ending}", logged(fleet, "POST", CHAT, **options))


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_a_stream_that_fails_after_its_status_has_a_reason(fleet, monkeypatch, path):
    def fail(*_):
        raise GenerationError(SECRET)

    body = HELLO | {"stream": True}
    fleet.faults += [("cut", 0)] * 4
    assert "no retries are left" in logged(fleet, "POST", path, json=body)
    for server in fleet.servers:
        monkeypatch.setattr(server.model.metrics, "observe_sequence", fail)
    line = logged(fleet, "POST", path, json=body)
    assert re.fullmatch(f"POST {path} upstream 200: {REPLICA} ended the stream with an error", line)


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        (f"/v1/audio/speech?text={SECRET}", "/v1/audio/speech - 404: Not Found"),
        ("/a%0AERROR%20%ff", "/a%0AERROR%20%25ff - 404: Not Found"),
        (f"/v1/files/{'7' * 25}/content", "/v1/files/.../content - 404: Not Found"),
        (f"/{SECRET}/v1/models", "/.../v1/models - 404: Not Found"),
        (CHAT, f"{CHAT} - 405: Method Not Allowed"),
    ],
    ids=["query", "control characters", "id", "key", "method"],
)
def test_an_unknown_route_is_shown_safely(fleet, path, shown):
    for headers in ({"x-api-key": SECRET}, {"Authorization": f"Bearer {SECRET}"}):
        assert logged(fleet, "PUT", path, headers=headers) == f"PUT {shown}"


def test_an_unknown_models_name_is_not_shown(caplog):
    async def ask():
        gateway = Gateway(ClusterCatalog(None, None, "home"), Settings())
        async with TestClient(TestServer(gateway.app)) as client:
            await client.post(CHAT, json={"model": SECRET})
            await client.get(f"/v1/models/{SECRET}")

    with caplog.at_level(logging.INFO, "arriero_gateway"):
        asyncio.run(ask())
    lines = [r.getMessage() for r in caplog.records if r.name.startswith("arriero")]
    assert [re.sub(r" in [\d.]+ s", "", line) for line in lines] == [
        f"POST {CHAT} - 404: There is no such model",
        "GET /v1/models - 404: There is no such model",
    ]
