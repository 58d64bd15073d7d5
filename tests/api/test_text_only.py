"""A multimodal checkpoint is served as text only, and no protocol drops an image in silence."""

import grpc
import pytest

from tests.support.router import Shard
from tests.support.scripted import ScriptedServer

URL = "data:image/png;base64,AAAA"


@pytest.fixture(scope="module")
def server(smollm):
    with ScriptedServer(smollm, is_multimodal=True) as server:
        yield server


@pytest.mark.parametrize(
    ("route", "field", "text", "kinds"),
    [
        ("chat/completions", "messages", "text", ["image_url", "input_audio", "video_url", "file"]),
        ("responses", "input", "input_text", ["input_image", "input_audio", "input_file"]),
        ("messages", "messages", "text", ["image", "document"]),
    ],
)
def test_a_part_that_is_not_text_is_refused_by_name(server, route, field, text, kinds):
    for kind in kinds:
        content = [{"type": text, "text": "What is this?"}, {"type": kind, kind: {"url": URL}}]
        body = {"model": "scripted", field: [{"role": "user", "content": content}]}
        limit = {} if route == "responses" else {"max_tokens": 1}
        reply = server.http.post(f"/v1/{route}", json=body | limit)
        assert reply.status_code == 400
        assert f" {kind}" in reply.json()["error"]["message"]


def test_an_image_in_tgis_markdown_is_refused(server):
    def generate(inputs):
        body = {"inputs": inputs, "parameters": {"max_new_tokens": 1}}
        return server.http.post("/generate", json=body)

    reply = generate(f"![]({URL})What is this?")
    assert reply.status_code == 422
    assert "cannot see an image" in reply.json()["error"]
    assert generate("Write ![](logo.png) in HTML").status_code == 200


def test_an_image_from_a_router_is_refused(server):
    image = {"chunks": [{"text": "Hello"}, {"image": {"data": b"x", "mimetype": "image/png"}}]}
    with Shard(server.socket) as shard, pytest.raises(grpc.RpcError, match="cannot see an image"):
        shard.generate("Hello![](x)", 2, input_chunks=image)
