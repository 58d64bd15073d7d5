"""POST /v1/responses: items, tools, formats and options, whole and streamed."""

import json

import openai
import pydantic
import pytest

from tests.support.responses import refusal, respond, summary_of
from tests.support.scripted import noisy
from tests.support.tool_calls import CITY, IN_TAGS

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
TIME = {"type": "function", "name": "time", "parameters": None, "strict": None}
CUSCO = ("weather", '{"city": "Cusco"}')


class City(pydantic.BaseModel):
    city: str


def chat_prompt(server, messages, **options):
    body = {"messages": messages, "max_tokens": 1} | options
    server.http.post("/v1/chat/completions", json=body).raise_for_status()
    return server.prompts[-1]


def test_a_text_is_answered_with_its_usage_and_settings(server):
    server.say("Sunny, 🦙.")
    response = respond(server, instructions="Be brief.", metadata={"run": "7"}, temperature=0)
    assert summary_of(response) == [("message", "Sunny, 🦙.")]
    assert (response["status"], response["incomplete_details"]) == ("completed", None)
    assert (response["metadata"], response["temperature"]) == ({"run": "7"}, 0)
    prompt, usage = server.prompts[0], response["usage"]
    said = len(server.tokenizer.vocabulary.encode("Sunny, 🦙.")) + 1
    assert (usage["input_tokens"], usage["output_tokens"]) == (len(prompt), said)
    assert usage["total_tokens"] == len(prompt) + said
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}]
    assert prompt == chat_prompt(server, messages)
    again = respond(server, instructions="Be brief.")["usage"]["input_tokens_details"]
    assert again["cached_tokens"] > 0


def test_an_empty_answer_is_still_a_message(server):
    server.say("")
    assert summary_of(respond(server)) == [("message", "")]


def test_the_limit_leaves_a_response_incomplete(server):
    server.say("one two three four")
    response = respond(server, max_output_tokens=2)
    assert summary_of(response) == [("message", "one two")]
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_calls_are_items_and_a_cut_one_is_incomplete(server):
    reply = f"Well.{IN_TAGS}\n{IN_TAGS}"
    server.say(reply)
    response = respond(server, tools=[WEATHER, TIME])
    assert summary_of(response) == [("message", "Well."), CUSCO, CUSCO]
    ids = [item[key] for item in response["output"] for key in ("id", "call_id") if key in item]
    assert len(set(ids)) == 5
    for end, statuses in ((reply.rindex("Cusco"), ["incomplete"]), (reply.rindex("name"), [])):
        limit = len(server.tokenizer.vocabulary.encode(reply[:end]))
        cut = respond(server, tools=[WEATHER], max_output_tokens=limit)
        assert cut["status"] == "incomplete"
        calls = [item for item in cut["output"] if item["type"] == "function_call"]
        assert [call["status"] for call in calls] == ["completed", *statuses]


def test_replayed_items_make_the_prompt_that_a_chat_does(server):
    server.say(f"Well.{IN_TAGS}\n{IN_TAGS}")
    output = respond(server, tools=[WEATHER])["output"]
    ids = [item["call_id"] for item in output[1:]]
    parts = [{"type": "input_text", "text": text} for text in ("Be", "brief.")]
    items = [
        {"type": "message", "role": "developer", "content": parts},
        {"role": "user", "content": "Weather?"},
        *output,
        {"type": "function_call_output", "call_id": ids[0], "output": "Sun"},
        {"type": "function_call_output", "call_id": ids[1], "output": parts},
    ]
    server.say("Sunny.")
    respond(server, input=items, tools=[WEATHER])
    prompt = server.prompts[-1]
    function = {"name": "weather", "arguments": CUSCO[1]}
    calls = [{"id": id, "function": function} for id in ids]
    messages = [
        {"role": "system", "content": "Be\nbrief."},
        items[1],
        {"role": "assistant", "content": "Well.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": ids[0], "content": "Sun"},
        {"role": "tool", "tool_call_id": ids[1], "content": "Be\nbrief."},
    ]
    tools = [{"function": {"name": "weather", "parameters": CITY}}]
    assert prompt == chat_prompt(server, messages, tools=tools)


def test_a_tool_choice_takes_effect(server):
    only_time = [{"type": "function", "name": "time"}]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": only_time}
    for choice in (only_time[0], allowed):
        options = {"tool_choice": choice, "parallel_tool_calls": False}
        assert summary_of(respond(server, tools=[WEATHER, TIME], **options)) == [("time", "{}")]
    server.say(IN_TAGS)
    response = respond(server, tools=[WEATHER], tool_choice="none")
    assert summary_of(response) == [("message", IN_TAGS)]


def test_only_a_schema_that_is_marked_strict_is_refused(server):
    name = {"type": "string", "pattern": r"^(.+)\1$"}  # No grammar can match a back-reference.
    schema = {"type": "object", "properties": {"name": name}}
    tool = {"type": "function", "name": "find", "parameters": schema}
    format = {"type": "json_schema", "name": "found", "schema": schema}
    respond(server, tools=[tool], tool_choice="required", max_output_tokens=2)
    respond(server, text={"format": format}, max_output_tokens=2)
    assert "find" in refusal(server, tools=[tool | {"strict": True}])["message"]
    assert refusal(server, text={"format": format | {"strict": True}})["param"] == "text.format"


def test_a_format_constrains_the_answer(server):
    format = {"type": "json_schema", "name": "city", "schema": CITY, "strict": True}
    [(_, text)] = summary_of(respond(server, text={"format": format}))
    assert json.loads(text)["city"] in ("Cusco", "La Paz")
    response = respond(server, text={"format": {"type": "json_object"}}, max_output_tokens=3)
    assert summary_of(response)[0][1].startswith("{")


def test_the_sdks_helpers_parse_an_answer_and_a_call(server):
    responses = server.openai.responses
    tools = [openai.pydantic_function_tool(City, name="weather")]
    options = {"model": "any", "input": "Where?", "text_format": City, "tools": tools}
    server.say('{"city": "Cusco"}')
    with responses.stream(**options) as stream:
        assert stream.get_final_response().output_parsed == City(city="Cusco")
    server.say(IN_TAGS)
    assert responses.parse(**options).output[0].parsed_arguments == City(city="Cusco")


def test_logprobs_are_those_of_a_chat(server):
    server.backend.script = noisy(server.tokenizer.size)
    options = {"top_logprobs": 2, "seed": 1}
    [part] = respond(server, max_output_tokens=6, **options)["output"][0]["content"]
    body = {"messages": [{"role": "user", "content": "Weather?"}], "max_tokens": 6}
    chat = server.http.post("/v1/chat/completions", json=body | options | {"logprobs": True})
    assert part["logprobs"] == chat.json()["choices"][0]["logprobs"]["content"]


def test_logprobs_cover_just_a_messages_text(server):
    server.say(f"🦙 says <b>hi</b>{IN_TAGS}")
    response = respond(server, tools=[WEATHER], include=["message.output_text.logprobs"])
    [part] = response["output"][0]["content"]
    spelt = b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]).decode()
    assert part["text"] == "🦙 says <b>hi</b>"
    assert spelt.removesuffix("<") == part["text"]  # One token ends the text and opens the call.


def test_the_count_of_input_tokens_is_the_prompts_even_if_that_is_too_long(server):
    options = {"model": "any", "input": "Weather?", "instructions": "Be brief.", "tools": [WEATHER]}
    count = server.openai.responses.input_tokens.count
    used = respond(server, max_output_tokens=1, **options)["usage"]["input_tokens"]
    assert count(**options).input_tokens == used
    assert count(input="word " * 3000).input_tokens > 3000
    for stream in (False, True):
        error = refusal(server, input="word " * 3000, stream=stream)
        assert error["code"] == "context_length_exceeded"


def test_counting_takes_the_fields_that_cannot_change_the_count(server):
    def count(**fields):
        return server.http.post("/v1/responses/input_tokens", json={"input": "a"} | fields).json()

    assert count(user="u", metadata={"a": "b"}, store=False, temperature=0) == count()
    assert count(conversation="c")["error"]["param"] == "conversation"


def test_metadata_has_openais_limits(server):
    most = {f"{n:064}": "🦙" * 512 for n in range(16)}
    assert respond(server, metadata=most, max_output_tokens=1)["metadata"] == most
    for metadata, words in (
        (most | {"a": ""}, "within 16"),
        ({"k" * 65: ""}, "at most 64 characters"),
        ({"k": "v" * 513}, "at most 512 characters"),
        ({"k": ["v"]}, "valid string"),
    ):
        error = refusal(server, metadata=metadata)
        assert (error["param"].split(".")[0], words in error["message"]) == ("metadata", True)


def test_hints_are_accepted(server):
    server.say("Yes.")
    hints = {
        "reasoning": {"summary": "auto", "effort": None},
        "text": {"verbosity": "low"},
        "include": ["web_search_call.results"],
        "stream_options": {"include_obfuscation": False},
        "truncation": "disabled",
        "background": False,
        "max_tool_calls": 3,
        "prompt_cache_key": "k",
        "previous_response_id": None,
    }
    assert summary_of(respond(server, **hints)) == [("message", "Yes.")]


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"background": True}, "background", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "not web_search"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools.0", "beside type"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice", "not mcp"),
        ({"tool_choice": "any"}, "tool_choice", "required"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not in tools"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [TIME]}}, "tool_choice", "time"),
        ({"input": []}, "input", "empty"),
        ({"input": 3}, "input", "a list of items"),
        ({"input": ["Hi"]}, "input.0", "an object"),
        ({"input": [IMAGE]}, "input.0.content", "not input_image"),
        ({"input": [{"content": "Hi"}]}, "input.0.role", "required"),
        ({"input": [{"type": "computer_call"}]}, "input.0", "computer_call"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "missing"),
        ({"text": {"format": {"type": "text", "schema": {}}}}, "text.format", "no effect"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(server, body, param, words):
    error = refusal(server, **body)
    assert error["param"] == param
    assert words in error["message"]
