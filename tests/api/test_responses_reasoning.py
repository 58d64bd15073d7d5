"""Reasoning items, out and back in, and streams that move to another replica."""

import json
import re

import pytest

from arriero_gateway.journal import HEADER, VERSION, Journal
from tests.api.test_responses import CUSCO, WEATHER
from tests.api.test_responses_store import ASK
from tests.support.responses import events_of, refusal, respond, summary_of
from tests.support.scripted import ScriptedServer
from tests.support.tool_calls import IN_TAGS

TEMPLATE = """{% if reasoning_effort %}Effort: {{ reasoning_effort }}
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
THOUGHT = "Ask the 🦙."
REPLY = f"<think>{THOUGHT}</think>Sunny."


@pytest.fixture(scope="module")
def shared_server(smollm):
    with ScriptedServer(smollm, template={"default": TEMPLATE}) as server:
        yield server


def prompt_of(server, **body):
    respond(server, **body)
    return server.tokenizer.decode(server.prompts[-1])


def test_thoughts_are_an_item_before_the_answer(server):
    server.say(REPLY)
    response = respond(server, top_logprobs=1)
    assert summary_of(response) == [("reasoning", THOUGHT), ("message", "Sunny.")]
    thoughts, answer = response["output"]
    assert thoughts["content"] == [{"type": "reasoning_text", "text": THOUGHT}]
    assert "encrypted_content" not in thoughts
    assert "".join(entry["token"] for entry in answer["content"][0]["logprobs"]) == "Sunny."
    usage = response["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]


def test_the_limit_may_cut_the_thoughts(server):
    server.say(REPLY)
    limit = len(server.tokenizer.vocabulary.encode("<think>Ask the"))
    response = respond(server, max_output_tokens=limit)
    assert summary_of(response) == [("reasoning", "Ask the")]
    assert response["status"] == response["output"][0]["status"] == "incomplete"


@pytest.mark.parametrize("key", ["summary", "content", "encrypted_content", "id"])
def test_thoughts_come_back_in_any_of_their_forms(server, key):
    server.say(REPLY)
    thoughts, answer = respond(server, include=["reasoning.encrypted_content"])["output"]
    replayed = {"type": "item_reference" if key == "id" else "reasoning", key: thoughts[key]}
    assert f"assistant\n{REPLY}<|im_end|>" in prompt_of(server, input=[ASK, replayed, answer, ASK])


def test_thoughts_are_sealed_without_the_store_and_others_seals_are_dropped(server):
    server.say(REPLY)
    assert respond(server, store=False)["output"][0]["encrypted_content"]
    expected = prompt_of(server, input=[ASK, ASK])
    for seal in ("gAAAAB", "arriero1.a", "arriero1._w==", "arriero1.é"):
        foreign = {"type": "reasoning", "summary": [], "encrypted_content": seal}
        assert prompt_of(server, input=[ASK, foreign, ASK]) == expected


def test_the_effort_and_the_context_reach_the_prompt(server):
    server.say(REPLY)
    assert "Effort: high" in prompt_of(server, reasoning={"effort": "high"})
    chain = {"previous_response_id": respond(server)["id"]}
    assert THOUGHT in prompt_of(server, **chain)
    assert THOUGHT not in prompt_of(server, **chain, reasoning={"context": "current_turn"})


def post(server, body):
    headers = {HEADER: VERSION}
    return server.http.post("/v1/responses", content=body, headers=headers).raise_for_status()


def follow(journal, data):
    journal.begin(resumable=True)
    return journal.feed(data)


def without_cache_hits(data):
    return events_of(re.sub(rb'"cached_tokens":\d+', b'"cached_tokens":0', data))


@pytest.mark.slow
@pytest.mark.parametrize("limited", [False, True])
def test_a_resumed_stream_equals_the_undisturbed_one_wherever_it_is_cut(server, limited):
    answer, call = map(server.tokenizer.vocabulary.encode, (REPLY, IN_TAGS))
    server.say(answer + call)
    options = {"max_output_tokens": len(answer)} if limited else {}
    body = json.dumps({"input": "Hi", "tools": [WEATHER], "stream": True} | options).encode()
    whole = post(server, body).content
    expected = without_cache_hits(whole)
    calls = [] if limited else [CUSCO]
    assert summary_of(expected[-1]["response"])[1:] == [("message", "Sunny."), *calls]
    for comment in re.finditer(rb"^:\w.*\n\n", whole, re.M):
        journal = Journal()
        seen = follow(journal, whole[: comment.end()])
        seen += follow(journal, post(server, journal.request(body)).content)
        assert without_cache_hits(seen) == expected


def test_a_message_that_is_resumed_has_its_logprobs_only_in_its_deltas(server):
    server.say("one two three")
    body = json.dumps({"input": "Hi", "top_logprobs": 1, "stream": True}).encode()
    whole, journal = post(server, body).content, Journal()
    seen = follow(journal, whole[: re.search(rb":said.*\n\n", whole).end()])
    seen += follow(journal, post(server, journal.request(body)).content)
    events = events_of(seen)
    scored = [entry for event in events if "delta" in event for entry in event["logprobs"]]
    assert scored == events_of(whole)[-1]["response"]["output"][0]["content"][0]["logprobs"]
    assert len(scored) == 3
    assert events[-1]["response"]["output"][0]["content"][0]["logprobs"] == []


def test_a_chain_is_resumed_without_its_start_but_not_stored_without_it(server):
    server.say(REPLY)
    first = respond(server)["id"]
    body = json.dumps({"previous_response_id": first, "stream": True}).encode()
    whole = post(server, body).content
    expected = without_cache_hits(whole)
    second = expected[-1]["response"]["id"]
    for id in (first, second):  # As on another replica.
        server.openai.responses.delete(id)

    journal = Journal()
    seen = follow(journal, whole[: re.search(rb":said.*\n\n", whole).end()])
    seen += follow(journal, post(server, journal.request(body)).content)
    assert without_cache_hits(seen) == expected
    assert refusal(server, previous_response_id=second)["code"] == "previous_response_not_found"
    assert server.openai.responses.retrieve(second).output_text == "Sunny."
