"""How each API picks an adapter."""

import json
import re

import grpc
import pytest

from arriero.net.adapter_headers import PHASE_HEADER, REQUEST_HEADER
from tests.support.process import wait_until
from tests.support.router import Shard, ids_of
from tests.support.scripted import ScriptedAdapter, ScriptedServer, continuation, counting

SQL, CHAT = ScriptedAdapter("sql"), ScriptedAdapter("chat")
WORD = 30000  # No other script says this token.
MESSAGES = {"messages": [{"role": "user", "content": "Hi"}]}
GENERATING = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 3},
    "/v1/chat/completions": MESSAGES | {"max_tokens": 3},
    "/v1/messages": MESSAGES | {"max_tokens": 3},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
}
COUNTING = {"/v1/messages/count_tokens": MESSAGES, "/v1/responses/input_tokens": {"input": "Hi"}}
TOKENS = {"/tokenize": {"prompt": "Hi"}, "/detokenize": {"tokens": [1000]}}


@pytest.fixture(scope="module")
def lora(smollm):
    fixed = ScriptedAdapter("fixed", script=lambda _: WORD)
    with ScriptedServer(smollm, adapters={"sql": SQL, "org/chat": CHAT, "fixed": fixed}) as server:
        yield server


def said(server, script, count=3):
    return server.tokenizer.decode(continuation(script, server.tokenizer.encode("Hi"), count))


def complete(server, model, headers=None, **fields):
    body = GENERATING["/v1/completions"] | {"model": model} | fields
    return server.http.post("/v1/completions", json=body, headers=headers)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GENERATING)
def test_the_model_field_picks_the_adapter_and_is_echoed(lora, path, stream):
    for model, name in (
        ("fixed", "fixed"),
        *((base, "scripted") for base in ("scripted", "tgi", "")),
    ):
        reply = lora.http.post(path, json=GENERATING[path] | {"model": model, "stream": stream})
        assert set(re.findall(r'"model":"(.*?)"', reply.text)) == {name}
        assert (lora.tokenizer.decode([WORD]) in reply.text) == (name == "fixed")
        assert reply.headers.get(PHASE_HEADER) == ("Ready" if name == "fixed" else None)


@pytest.mark.parametrize(("path", "body"), (GENERATING | COUNTING | TOKENS).items())
def test_an_unknown_name_is_a_404_only_where_there_are_adapters(lora, server, path, body):
    assert lora.http.post(path, json=body | {"model": "sql"}).status_code == 200
    assert server.http.post(path, json=body | {"model": "other"}).status_code == 200
    reply = lora.http.post(path, json=body | {"model": "other"})
    assert (reply.status_code, reply.headers[PHASE_HEADER]) == (404, "Missing")
    assert "'other' does not exist" in reply.text
    assert ("not_found_error" if "messages" in path else "model_not_found") in reply.text


def test_the_gateways_header_takes_the_place_of_the_name(lora, server):
    for header, script in (("sql", SQL), ("-", counting)):
        reply = complete(lora, "namespace/service", {REQUEST_HEADER: header})
        assert reply.json()["choices"][0]["text"] == said(lora, script)
    assert complete(server, "any", {REQUEST_HEADER: "sql"}).status_code == 404
    for path, body in COUNTING.items():
        reply = lora.http.post(path, json=body, headers={REQUEST_HEADER: "sql"})
        assert (reply.status_code, reply.headers[PHASE_HEADER]) == (200, "Ready")


def test_a_stored_response_keeps_its_adapters_name(lora):
    first = lora.openai.responses.create(model="sql", input="Hi", max_output_tokens=16)
    assert lora.openai.responses.retrieve(first.id).model == "sql"
    second = lora.openai.responses.create(
        model="org/chat", input="More", max_output_tokens=16, previous_response_id=first.id
    )
    assert (second.model, second.usage.input_tokens_details.cached_tokens) == ("org/chat", 0)


def test_the_models_are_listed_with_their_parent(lora):
    cards = lora.http.get("/v1/models").json()["data"]
    listed = [("scripted", None), *((name, "scripted") for name in ("sql", "org/chat", "fixed"))]
    assert [(card["id"], card.get("parent")) for card in cards] == listed
    assert lora.http.get("/v1/models/org/chat").json() == cards[2]
    assert lora.http.get("/v1/models/other").status_code == 404


def test_tgis_adapter_id(lora):
    def generate(name):
        parameters = {"adapter_id": name, "max_new_tokens": 3}
        return lora.http.post("/generate", json={"inputs": "Hi", "parameters": parameters})

    for name, script in (("sql", SQL), ("tgi", counting), ("scripted", counting), (None, counting)):
        assert generate(name).json()["generated_text"] == said(lora, script)
    assert (generate("x").status_code, generate("x").json()["error_type"]) == (
        404,
        "model_not_found",
    )


def test_tgis_routes_do_not_pass_over_a_model(lora, server):
    def generate(server, name):
        body = {"model": name, "inputs": "Hi", "parameters": {"max_new_tokens": 3}}
        return server.http.post("/generate", json=body)

    assert generate(lora, "sql").json()["generated_text"] == said(lora, SQL)
    assert generate(lora, "other").status_code == 404
    assert generate(server, "other").status_code == generate(server, 5).status_code == 200


def test_the_shards_adapter_id(lora):
    prompt = lora.tokenizer.encode("Hi")
    with Shard(lora.socket) as shard:
        names = ["sql", "org/chat", "scripted", "other"]
        requests = [shard.request(n, "Hi", 1, adapter_id=name) for n, name in enumerate(names)]
        *answered, refused = shard.prefill(0, *requests).generations
        assert ids_of(answered) == [script(prompt) for script in (SQL, CHAT, counting)]
        assert (refused.request_id, refused.generated_text.text) == (3, "")
        with pytest.raises(grpc.RpcError, match="'other' does not exist"):
            shard.generate("Hi", adapter_id="other")


def test_a_model_that_is_an_adapter_answers_on_every_route(serve):
    server = serve(own_adapter=SQL)
    assert complete(server, "any").json()["choices"][0]["text"] == said(server, SQL)
    body = {"inputs": "Hi", "parameters": {"max_new_tokens": 3}}
    assert server.http.post("/generate", json=body).json()["generated_text"] == said(server, SQL)
    with Shard(server.socket) as shard:
        assert server.tokenizer.decode(ids_of(shard.generate("Hi", 3))) == said(server, SQL)
    assert len(server.http.get("/v1/models").json()["data"]) == 1


def test_a_stream_resumes_only_on_the_same_weights(lora, serve):
    def ticket_of(model):
        text = complete(lora, model, {"Arriero-Resume": "1"}, stream=True).text
        return json.loads(re.search(r":ticket (.*)", text)[1])

    def resumed(server, model, ticket):
        first = continuation(SQL, ticket["prompts"][0], 1)
        resume = {"version": 1, "ticket": ticket, "said": {0: first}}
        return complete(server, model, stream=True, arriero_resume=resume)

    other, ticket = serve(adapters={"sql": CHAT, "renamed": SQL}), ticket_of("sql")
    rest = resumed(other, "renamed", ticket).text
    texts = [json.loads(e)["choices"][0]["text"] for e in re.findall(r"data: ({.*)", rest)]
    assert said(lora, SQL, 1) + "".join(texts) == said(lora, SQL)
    assert "adapter" not in ticket_of("scripted")
    for model, given in (("sql", ticket), ("scripted", ticket), ("sql", ticket_of("scripted"))):
        assert "begun by another adapter" in resumed(other, model, given).json()["error"]["message"]


def test_the_metric_names_the_adapters_that_have_requests(lora, server):
    def running():
        return re.search(r'running_lora_adapters="(.*?)"', lora.http.get("/metrics").text)[1]

    with Shard(lora.socket) as shard:
        shard.prefill(0, shard.request(0, "Hi", adapter_id="sql"), shard.request(1, "Hi"))
        assert running() == "sql"
        shard.ClearCache()
    wait_until(lambda: running() == "")
    assert lora.metric("vllm:lora_requests_info") > 1e9
    assert "lora" not in server.http.get("/metrics").text
