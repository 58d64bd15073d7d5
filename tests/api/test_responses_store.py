"""Stored responses: chains, item references, and the bounds on both."""

import gc
import json
import tracemalloc

import openai
import pytest

from arriero.api import response_store
from arriero.api.http.bodies import parse
from arriero.api.http.options import MAX_MESSAGES
from arriero.api.openai.responses.convert import to_chat_request
from arriero.api.openai.responses.items import dump_items, load_items
from arriero.api.openai.responses.schema import ResponseBody
from arriero.api.response_store import ResponseStore
from arriero.net.memory_estimate import estimate_memory
from tests.api.test_responses import WEATHER
from tests.support.process import wait_until
from tests.support.responses import events_of, refusal, respond
from tests.support.scripted import Gate
from tests.support.tool_calls import IN_TAGS

ASK = {"role": "user", "content": "Weather?"}


def prompt_of(server, **body):
    server.say("Sunny.")
    respond(server, **body)
    return server.prompts[-1]


def is_forgotten(server, id):
    error = refusal(server, previous_response_id=id)
    assert (error["code"], error["param"]) == (
        "previous_response_not_found",
        "previous_response_id",
    )
    return server.http.get(f"/v1/responses/{id}").status_code == 404


def test_a_chain_and_references_make_the_prompt_of_whole_items(server):
    server.say(f"Well.{IN_TAGS}")
    first = respond(server, tools=[WEATHER], instructions="These are not inherited.")
    result = {
        "type": "function_call_output",
        "call_id": first["output"][1]["call_id"],
        "output": "9",
    }
    server.say("Cold.")
    body = {"input": [result], "previous_response_id": first["id"], "stream": True}
    second = events_of(server.http.post("/v1/responses", json=body).content)[-1]["response"]
    assert second["previous_response_id"] == first["id"]

    items = [ASK, *first["output"], result, *second["output"], ASK]
    expected = prompt_of(server, input=items, instructions="New.")
    assert prompt_of(server, previous_response_id=second["id"], instructions="New.") == expected
    for kind in ({"type": "item_reference"}, {}):
        references = [kind | {"id": item["id"]} if "id" in item else item for item in items]
        assert prompt_of(server, input=references, instructions="New.") == expected
    count = server.openai.responses.input_tokens.count
    counted = count(input="Weather?", previous_response_id=second["id"], instructions="New.")
    assert counted.input_tokens == len(expected)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_retrieved_until_it_is_deleted(server, stream):
    server.say("Sunny.")
    reply = server.http.post("/v1/responses", json={"input": "Hi", "stream": stream})
    response = events_of(reply.content)[-1]["response"] if stream else reply.json()
    id, responses = response["id"], server.openai.responses
    assert server.http.get(f"/v1/responses/{id}").json() == response
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        responses.retrieve(id, stream=True)
    responses.delete(id)
    assert is_forgotten(server, id)
    error = refusal(server, 404, input=[ASK, {"id": response["output"][0]["id"]}])
    assert (error["code"], error["param"]) == ("item_not_found", "input.1")
    with pytest.raises(openai.NotFoundError) as raised:
        responses.delete(id)
    assert raised.value.code == "item_not_found"


def test_nothing_is_stored_on_request_or_from_a_failed_or_cancelled_response(serve):
    server = serve()
    server.say("Sunny.")
    assert is_forgotten(server, respond(server, store=False)["id"])

    gate = Gate()
    start = len(server.prompts[0])
    server.backend.script = lambda tokens: gate(tokens) if len(tokens) > start + 1 else 1000
    with server.openai.responses.create(model="", input="Weather?", stream=True) as stream:
        assert next(stream).type == "response.created"
    wait_until(lambda: 'err="dropped"} 1' in server.http.get("/metrics").text)
    gate.open.set()
    server.wait_until_idle()

    server.backend.script = lambda tokens: 1000 // (len(tokens) <= start + 1)
    with pytest.raises(openai.APIError):
        list(server.openai.responses.create(model="", input="Weather?", stream=True))
    assert server.model.responses.used == 0


def test_a_chain_is_held_to_the_limit_on_items(server):
    server.say("Sunny.")
    unseen = [{"type": "reasoning"}] * (MAX_MESSAGES - 2)
    full = server.http.post("/v1/responses", json={"input": [*unseen, ASK]}).json()
    error = refusal(server, previous_response_id=full["id"])
    assert f"{MAX_MESSAGES + 1} items" in error["message"]


def test_stored_items_count_toward_a_requests_memory(serve):
    # This template shows none of the text, so no limit on tokens bounds it.
    server = serve(template={"default": "Answer:"}, settings={"request_memory": 1 << 20})
    server.say("Sunny.")
    text = "word " * 24_000
    first = server.http.post("/v1/responses", json={"input": text}).json()
    respond(server, previous_response_id=first["id"])
    refusal(server, 413, previous_response_id=first["id"], input=text)
    reference = {"id": first["output"][0]["id"]}
    server.model.responses.put("item", reference["id"], first["id"], b" " * 100_000)
    refusal(server, 413, input=[reference] * 200)
    wait_until(lambda: not server.metric("arriero_request_memory_bytes"))


@pytest.mark.parametrize(
    "item",
    [
        {"role": "user", "content": ""},
        {"type": "reasoning"},
        {"type": "function_call", "name": ""},
        {"type": "function_call_output", "output": ""},
    ],
)
def test_the_estimate_covers_items_that_are_sent_or_stored(item):
    sent = json.dumps({"instructions": "Hi", "input": [item] * 500}).encode()
    body = parse(sent, ResponseBody)
    stored = dump_items(body.input)
    for data, read in ((sent, lambda: parse(sent, ResponseBody).input), (stored, None)):
        tracemalloc.start()
        to_chat_request(body, read() if read else load_items(stored))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak <= estimate_memory(data).peak


def test_the_store_drops_the_least_recently_used_and_stays_within_its_size():
    tracemalloc.start()
    store = ResponseStore(100_000)
    for number in range(2000):
        store.put("item", f"msg_{number:024}", f"resp_{number:024}", bytes(number % 200 + 1))
        assert store.get("item", f"msg_{0:024}")
    gc.collect()  # It empties the lists of freed objects.
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held <= 100_000
    assert not store.get("item", f"msg_{1:024}")
    store.put("history", "large", "large", bytes(25_001))
    assert not store.get("history", "large")
    assert store.get("item", f"msg_{1999:024}")


def test_the_store_is_bounded_in_count_and_age(monkeypatch):
    monkeypatch.setattr(response_store, "MAX_ENTRIES", 2)
    now = 0
    store = ResponseStore(100_000, lambda: now)
    for id in "abc":
        store.put("response", id, id, b"{}")
    now = response_store.MAX_IDLE_SECONDS - 1
    assert (store.get("response", "a"), store.get("response", "b")) == (None, b"{}")
    now += 2
    assert (store.get("response", "c"), store.get("response", "b")) == (None, b"{}")
    assert store.delete("b")
    assert store.used == 0
