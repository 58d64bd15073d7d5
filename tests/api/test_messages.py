"""Anthropic's Messages API."""

import pytest

from arriero.api import chat
from tests.support.messages import THINKER, TOOLS, comparable, message_of
from tests.support.scripted import ScriptedServer
from tests.support.tool_calls import CITY, IN_TAGS

BODY = {"model": "any", "max_tokens": 200, "messages": [{"role": "user", "content": "Weather?"}]}
CALL = {"type": "tool_use", "id": True, "name": "weather", "input": {"city": "Cusco"}}
THOUGHT = {"type": "thinking", "thinking": "It is high.", "signature": True}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(scope="module")
def shared_server(smollm):
    with ScriptedServer(smollm, template={"default": THINKER}, context=2048) as server:
        yield server


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def post(server, route="", **fields):
    return server.http.post(f"/v1/messages{route}?beta=true", json=BODY | fields)


def ask(server, **fields):
    """The reply, which must be the same streamed and whole."""
    whole = post(server, seed=1, **fields)
    assert whole.status_code == 200, whole.text
    streamed = message_of(post(server, seed=1, stream=True, **fields).content)
    assert comparable(streamed) == comparable(whole.json())
    return comparable(streamed)


def prompt_for(server, **fields):
    server.say("Ok")
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    return server.tokenizer.decode(server.prompts[-1])


def test_a_reply_has_the_fields_of_a_message(server):
    server.say("Cold 🦙")
    assert ask(server) == {
        "id": "msg_",
        "type": "message",
        "role": "assistant",
        "model": "scripted",
        "content": [text("Cold 🦙")],
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": post(server, "/count_tokens").json()["input_tokens"],
            "cache_creation_input_tokens": 0,
            "output_tokens": len(server.tokenizer.vocabulary.encode("Cold 🦙")) + 1,
        },
    }


def test_cached_tokens_are_not_among_the_input_tokens(server):
    server.say("Ok")
    first, second = (post(server, cache_salt="new").json()["usage"] for _ in range(2))
    assert first["cache_read_input_tokens"] == 0 < second["cache_read_input_tokens"]
    assert second["input_tokens"] + second["cache_read_input_tokens"] == first["input_tokens"]


@pytest.mark.parametrize(
    ("fields", "content", "reason", "sequence"),
    [
        ({"stop_sequences": ["five", " three"]}, [text("one two")], "stop_sequence", " three"),
        ({"stop_sequences": ["one"]}, [], "stop_sequence", "one"),
        ({"max_tokens": 2}, [text("one two")], "max_tokens", None),
        ({"max_tokens": 0}, [], "max_tokens", None),
        ({"max_tokens": 64000}, [text("one two three")], "end_turn", None),
    ],
)
def test_the_stop_reason(server, fields, content, reason, sequence):
    server.say("one two three")
    reply = ask(server, **fields)
    assert (reply["content"], reply["stop_reason"]) == (content, reason)
    assert reply["stop_sequence"] == sequence


def test_thoughts_text_and_calls_are_blocks(server):
    server.say(f"<think>It is high.</think>Well.{IN_TAGS}{IN_TAGS}")
    reply = ask(server, tools=TOOLS)
    assert reply["content"] == [THOUGHT, text("Well."), CALL, CALL]
    assert reply["stop_reason"] == "tool_use"
    assert reply["usage"]["output_tokens_details"]["thinking_tokens"] > 3
    ids = {block["id"] for block in post(server, tools=TOOLS).json()["content"][2:]}
    assert [each[:6] for each in ids] == ["toolu_"] * 2
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert ask(server, tools=TOOLS, tool_choice=one)["content"].count(CALL) == 1


@pytest.mark.slow
def test_input_is_an_object_wherever_a_call_is_cut(server):
    server.say(IN_TAGS)
    inputs = []
    for limit in range(1, len(server.tokenizer.vocabulary.encode(IN_TAGS)) + 1):
        reply = ask(server, tools=TOOLS, max_tokens=limit)
        assert reply["stop_reason"] == "max_tokens"
        inputs += [block["input"] for block in reply["content"] if block["type"] == "tool_use"]
    assert {"INVALID_JSON": '{"city":'} in inputs
    assert inputs[-1] == CALL["input"]
    assert all(each == CALL["input"] or each.keys() <= {"INVALID_JSON"} for each in inputs)


@pytest.mark.parametrize("arguments", ['{"city": Cusco}', '{"city": NaN}', '{"city": "\\ud800"}'])
def test_invalid_arguments_are_wrapped(server, arguments):
    server.say(IN_TAGS.replace('{"city": "Cusco"}', arguments))
    assert ask(server, tools=TOOLS)["content"] == [CALL | {"input": {"INVALID_JSON": arguments}}]


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_call_is_forced(server, choice):
    choice = choice | {"disable_parallel_tool_use": True}
    reply = ask(server, tools=TOOLS[:1], tool_choice=choice, thinking={"type": "disabled"})
    [call] = reply["content"]
    assert call["input"]["city"] in ("Cusco", "La Paz")
    assert "La Paz" not in prompt_for(server, tools=TOOLS, tool_choice={"type": "none"})


def test_a_strict_tool_and_an_output_format_are_enforced(server):
    server.say(IN_TAGS.replace("Cusco", "Lima"))
    one = {"type": "auto", "disable_parallel_tool_use": True}
    reply = ask(server, tools=[TOOLS[0] | {"strict": True}], tool_choice=one)
    assert reply["content"][0]["input"]["city"] in ("Cusco", "La Paz")
    server.say("<think>It is high.</think>Lima")
    form = {"type": "json_schema", "schema": {"const": "Cusco"}}
    for fields in ({"output_config": {"format": form}}, {"output_format": form}):
        assert ask(server, **fields)["content"] == [THOUGHT, text('"Cusco"')]


def test_a_conversation_has_the_prompt_that_chat_completions_gives_it(server):
    thoughts = [THOUGHT | {"signature": "any"}, {"type": "redacted_thinking", "data": "x"}]
    calls = [CALL | {"id": "a", "caller": {"type": "direct"}}, CALL | {"id": "b"} | CACHED]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Dry"), text("Cold")]},
        {"type": "tool_result", "tool_use_id": "b", "content": "Late", "is_error": True} | CACHED,
    ]
    messages = [
        user(text("Hello", **CACHED)),
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": [*thoughts, text("Well.", citations=None), *calls]},
        user(*results, text("Thanks")),
    ]
    system = [text("x-anthropic-billing-header: cch=1f;"), text("Be"), text("brief", **CACHED)]
    prompt = prompt_for(server, system=system, messages=messages, tools=[TOOLS[0] | CACHED])

    function = {"name": "weather", "arguments": '{"city": "Cusco"}'}
    turn = {"role": "assistant", "content": "Well.", "reasoning_content": "It is high."}
    server.openai.chat.completions.create(
        model="any",
        tools=[{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
        messages=[
            {"role": "system", "content": "Be\nbrief"},
            {"role": "user", "content": "Hello\nWeather?"},
            turn | {"tool_calls": [{"id": each, "function": function} for each in "ab"]},
            {"role": "tool", "tool_call_id": "a", "content": "Dry\nCold"},
            {"role": "tool", "tool_call_id": "b", "content": "Error: Late"},
            {"role": "user", "content": "Thanks"},
        ],
    )
    assert server.prompts[0] == server.prompts[1]
    assert "<think>It is high.</think>Well." in prompt


def test_a_final_assistant_message_is_continued(server):
    def ending(content):
        prefill = {"role": "assistant", "content": content}
        return prompt_for(server, messages=[*BODY["messages"], prefill])

    assert ending("It is") == prompt_for(server) + "It is"
    assert ending("") == ending([]) == prompt_for(server)


def test_thinking_and_effort_reach_the_template(serve):
    server = serve(template={"default": "{{ enable_thinking }} {{ reasoning_effort }}:"})
    enabled = {"type": "enabled", "budget_tokens": 1024}
    assert prompt_for(server, thinking=enabled, output_config={"effort": "low"}) == "True low:"
    assert prompt_for(server, thinking={"type": "adaptive"}).startswith("True")
    assert prompt_for(server, thinking={"type": "disabled"}).startswith("False")


def test_an_output_format_cannot_continue_a_message(server):
    messages = [*BODY["messages"], {"role": "assistant", "content": "{"}]
    output = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    reply = server.http.post(
        "/v1/messages", json=BODY | {"messages": messages, "output_config": output}
    )
    assert (reply.status_code, "cannot continue" in reply.text) == (400, True)


def test_omitted_thoughts_come_back_through_their_signature(server):
    server.say("<think>It is high.</think>Cold")
    omitted = {"type": "adaptive", "display": "omitted"}
    assert ask(server, thinking=omitted)["content"] == [THOUGHT | {"thinking": ""}, text("Cold")]
    turn = post(server, thinking=omitted).json()
    messages = [*BODY["messages"], turn, user(text("Why?"))]
    assert "<think>It is high.</think>Cold" in prompt_for(server, messages=messages)


def test_with_thinking_disabled_a_model_that_always_thinks_gives_only_text(serve):
    server = serve(template={"default": THINKER.replace("enable_thinking is false", "false")})
    server.say("<think>It is high.</think>Cold")
    assert ask(server, thinking={"type": "disabled"})["content"] == [text("Cold")]


def test_what_a_coding_agent_sends_unasked_changes_nothing(server):
    hints = {"defer_loading": True, "eager_input_streaming": True, "type": "custom"}
    unasked = {
        "tools": [tool | hints for tool in TOOLS],
        "metadata": {"user_id": "u"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "service_tier": "auto",
        "speed": "fast",
    }
    assert prompt_for(server, **unasked, **CACHED) == prompt_for(server, tools=TOOLS)
    examples = [TOOLS[0] | {"input_examples": [{"city": "Puno"}]}]
    assert "Puno" in prompt_for(server, tools=examples)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [user(IMAGE)]}, "type image is not supported"),
        ({"messages": [user({"type": "document"})]}, "type document is not supported"),
        ({"messages": [user(RESULT | {"content": [IMAGE]})]}, "type image is not supported"),
        ({"messages": [user(CALL)]}, "type tool_use is not supported here"),
        ({"messages": [user({"type": ["text"]})]}, "not supported"),
        ({"messages": [user(5)]}, "messages.0"),
        ({"messages": [{"role": "user", "content": 5}]}, "a text or a list"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages.0"),
        ({"messages": [{"role": "assistant", "content": [CALL | {"id": "a"}]}]}, "tool_result"),
        ({"messages": []}, "messages"),
        ({"system": [IMAGE]}, "system: A block of the type image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "Give a name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "tide"}}, "not in tools"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"container": "a"}, "container is not supported"),
        ({"max_tokens": None}, "max_tokens"),
    ],
)
def test_a_refusal_names_its_cause(server, fields, words):
    response = post(server, **fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_thread_gets_the_code_on_which_the_sdk_sends_whole_conversations(server):
    response = post(server, thread={"type": "create"})
    assert response.status_code == 400
    assert response.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}


def test_a_prompt_that_is_too_long_to_serve_is_counted(server, monkeypatch):
    def count(words):
        return post(server, "/count_tokens", max_tokens=None, messages=[user(text(" a" * words))])

    tokens = count(3000).json()["input_tokens"]
    assert tokens == count(1000).json()["input_tokens"] + 2000
    refused = post(server, messages=[user(text(" a" * 3000))])
    assert f"{tokens} tokens > 2047 maximum" in refused.text
    monkeypatch.setattr(chat, "MAX_COUNTED_TOKENS", 2500)
    assert f"{tokens} tokens > 2500 maximum" in count(3000).text
