"""The Responses and Messages APIs through the gateway."""

import asyncio
import json
import re

import aiohttp
import openai
import pytest
from aiohttp.test_utils import TestClient, TestServer

from arriero.errors import OverloadedError
from arriero.net.api_keys import ApiKeys
from arriero_gateway.app import Gateway
from arriero_gateway.cluster.catalog import ClusterCatalog
from arriero_gateway.journal import HEADER, VERSION, Journal
from arriero_gateway.settings import Settings
from tests.gateway.test_catalog import deploy
from tests.gateway.test_resume import follow
from tests.support.messages import THINKER, TOOLS, named_events
from tests.support.scripted import ScriptedServer, noisy
from tests.support.tool_calls import CITY, IN_TAGS

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
BODIES = {
    MESSAGES: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 24, "seed": 7},
    RESPONSES: {"input": "Hi", "max_output_tokens": 24, "seed": 7},
}
FUNCTIONS = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
TURN = f"<think>A 🦙?</think>Well.{IN_TAGS}"
OMITTED = {"type": "adaptive", "display": "omitted"}
# Each case is a route, fields of the body, and the model's scripted reply or None to sample one.
CASES = {
    "message": (MESSAGES, {"seed": None, "max_tokens": 4}, None),
    "message with a call": (MESSAGES, {"tools": TOOLS, "max_tokens": 99}, TURN),
    "message with a stop": (
        MESSAGES,
        {"stop_sequences": ["?</think>Well"], "thinking": OMITTED},
        TURN,
    ),
    "response": (RESPONSES, {"seed": None, "max_output_tokens": 4}, None),
    "response with a call": (RESPONSES, {"tools": FUNCTIONS, "max_output_tokens": 99}, TURN),
}
each_api = pytest.mark.parametrize("path", BODIES)


def events_of(data, ids=True):
    """Without the share of the prompt that was cached, which depends on the replica."""
    if not ids:
        data = re.sub(rb'[0-9a-f]{24}|(?<="created_at":)\d+', b"0", data)
    *events, last = named_events(data)
    if last["type"] == "message_stop":
        usage = events[-1]["usage"]
        usage["input_tokens"] += usage.pop("cache_read_input_tokens")
    else:
        del last["response"]["usage"]["input_tokens_details"]
    return [*events, last]


@pytest.fixture(scope="module")
def server(smollm):
    with ScriptedServer(smollm, template={"default": THINKER}) as running:
        yield running


@pytest.mark.slow
@pytest.mark.parametrize(("path", "fields", "reply"), CASES.values(), ids=CASES)
def test_a_resumed_stream_has_the_same_events_wherever_it_is_cut(server, path, fields, reply):
    def post(journal):
        body = journal.request(json.dumps(BODIES[path] | fields | {"stream": True}).encode())
        response = server.http.post(path, content=body, headers={HEADER: VERSION})
        return response.raise_for_status().content

    server.backend.script = noisy(server.tokenizer.size)
    if reply:
        server.say(reply)
    whole = post(Journal())
    expected = events_of(whole)
    if "tools" in fields:
        assert re.search(rb'e":"(thinking|reasoning)".*"(tool_use|function_call)"', whole, re.S)

    # After each comment, before it, and before the last event and in it.
    comments = list(re.finditer(rb"^:.*\n\n", whole, re.M))
    assert len(comments) > 2
    ends = [whole.rindex(b"event: "), -3]
    for cut in [c.end() for c in comments] + [c.start() for c in comments[1::3]] + ends:
        journal = Journal()
        seen = follow(journal, whole[:cut])
        assert not journal.done
        rest = post(journal)
        seen += follow(journal, rest[: len(rest) // 2])
        seen += follow(journal, post(journal))
        assert journal.done
        assert events_of(seen) == expected
    server.wait_until_idle()


@each_api
def test_a_stream_outlives_its_replicas_until_the_retries_are_spent(fleet, path):
    body = BODIES[path] | {"stream": True}
    expected = events_of(fleet.servers[0].http.post(path, json=body).content, ids=False)
    fleet.faults += [("cut", 3000), ("cut", 700), ("cut", 0)]
    assert events_of(fleet.http.post(f"{path}?beta=true", json=body).content, ids=False) == expected

    fleet.faults += [("cut", 3000), *[("cut", 0)] * 3]
    *events, last = named_events(fleet.http.post(path, json=body).content)
    assert events
    assert last["type"] == "error"
    assert "no retries are left" in last["error"]["message"]
    if path == MESSAGES:
        assert last["error"]["type"] == "api_error"
    else:
        assert (last["code"], last["sequence_number"]) == ("replica_lost", len(events))


@each_api
def test_a_replicas_own_error_event_ends_the_stream(path):
    journal, error = Journal(), b"event: error\ndata: {}\n\n"
    assert follow(journal, b":ticket {}\n\n" + error) == error
    assert journal.done


@pytest.mark.parametrize(
    ("path", "count"), [(MESSAGES, "count_tokens"), (RESPONSES, "input_tokens")]
)
def test_tokens_are_counted_and_the_key_may_be_in_x_api_key(fleet, monkeypatch, path, count):
    for each in fleet.servers:
        monkeypatch.setattr(each.model, "api_keys", ApiKeys(("sesame",)))
    body = {key: BODIES[path][key] for key in BODIES[path].keys() & {"input", "messages"}}
    assert fleet.http.post(f"{path}/{count}", json=body).status_code == 401
    counted = fleet.http.post(f"{path}/{count}", json=body, headers={"x-api-key": "sesame"})
    assert counted.json()["input_tokens"] > 0


def test_the_gateways_own_errors_are_in_anthropics_format_on_its_routes(fleet):
    responses = {
        "invalid_request_error": fleet.http.post(MESSAGES, content=b"{"),
        "not_found_error": fleet.http.post(f"{MESSAGES}/batches"),
        "request_too_large": fleet.http.post(MESSAGES, content=b" " * 2_000_001),
    }
    for kind, response in responses.items():
        assert (response.json()["type"], response.json()["error"]["type"]) == ("error", kind)
    assert fleet.http.post(RESPONSES, content=b"{").json().keys() == {"error"}


def test_a_stored_response_is_found_on_whichever_replica_has_it(fleet):
    ask = {"model": "any", "max_output_tokens": 2}
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="none", max_retries=0) as client:
        for holder in fleet.servers:
            first = holder.openai.responses.create(input="Hi", **ask)
            assert client.responses.retrieve(first.id) == first
            second = client.responses.create(input="Go", previous_response_id=first.id, **ask)
            assert second.usage.input_tokens > first.usage.total_tokens
            reference = {"type": "item_reference", "id": first.output[0].id}
            items = [reference, {"role": "user", "content": "Go"}]
            assert list(client.responses.create(input=items, stream=True, **ask))[-1].response.usage
            client.responses.delete(first.id)
            with pytest.raises(openai.NotFoundError):
                client.responses.retrieve(first.id)
        with pytest.raises(openai.BadRequestError) as raised:
            client.responses.create(input="Go", previous_response_id=first.id, **ask)
    assert raised.value.code == "previous_response_not_found"
    assert first.id not in fleet.process.log


def test_a_busy_replica_that_may_have_the_response_is_not_reported_as_a_miss(fleet, monkeypatch):
    body = BODIES[RESPONSES] | {"previous_response_id": "resp_0"}
    for busy in fleet.servers:
        with monkeypatch.context() as patch:
            patch.setattr(busy.model, "check_available", refuse)
            assert fleet.http.post(RESPONSES, json=body).status_code == 429


def refuse():
    raise OverloadedError("Model is overloaded")


def test_a_stream_resumes_on_a_replica_that_lacks_its_previous_response(fleet):
    first = fleet.http.post(RESPONSES, json=BODIES[RESPONSES]).json()
    body = BODIES[RESPONSES] | {"previous_response_id": first["id"], "stream": True}
    expected = events_of(fleet.http.post(RESPONSES, json=body).content, ids=False)
    fleet.faults.append(("cut", 3000))  # The same input leads to the same replica first.
    assert events_of(fleet.http.post(RESPONSES, json=body).content, ids=False) == expected


def test_in_a_cluster_the_query_names_a_stored_responses_model(server):
    stored = server.http.post(RESPONSES, json=BODIES[RESPONSES]).json()

    async def statuses():
        async with aiohttp.ClientSession() as session:
            catalog = ClusterCatalog(None, session, "home")
            for name, urls in (("awake", [server.url]), ("asleep", [])):
                deploy(catalog, "home", name, "127.0.0.1")
                catalog.resolve(name).model.replicas.update(urls)
            async with TestClient(TestServer(Gateway(catalog, Settings()).app)) as client:
                queries = ("", "model=asleep", "model=home/awake", "model=awake&stream=true")
                path = f"{RESPONSES}/{stored['id']}"
                return [(await client.get(f"{path}?{query}")).status for query in queries]

    assert asyncio.run(statuses()) == [400, 404, 200, 400]
