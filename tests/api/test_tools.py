"""Tool calls in Llama 3.1's format and the <tool_call> one."""

import functools
import json

import pytest

from tests.support.tool_calls import BARE, CITY, CUSCO, IN_TAGS, LLAMA, TAGGED

TEMPLATES = {"llama": {"default": LLAMA}, "tagged": {"default": TAGGED}, "prompted": None}

TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
ASK = [{"role": "user", "content": "Weather?"}]


def ask(server, **options):
    """Content, calls and finish reason as the SDK reads them, streamed or not."""
    options = {"model": "any", "messages": ASK, "tools": TOOLS, "seed": 1} | options
    chat = server.openai.chat.completions
    with chat.stream(**options) as stream:
        choices = [chat.create(**options).choices[0], stream.get_final_completion().choices[0]]
    results = []
    for choice in choices:
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls if call.type == "function"}) == len(calls)
        decoded = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        results.append((choice.message.content or None, decoded, choice.finish_reason))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    ("style", "reply"), [("llama", BARE), ("tagged", IN_TAGS), ("prompted", IN_TAGS)]
)
def test_a_call_is_read_and_the_model_was_told_of_the_tool(serve, style, reply):
    server = serve(template=TEMPLATES[style])
    server.say(reply)
    assert ask(server) == (None, [CUSCO], "tool_calls")
    assert server.tokenizer.decode(server.prompts[0]).count("La Paz") == 1


def test_arguments_stream_as_they_are_written(server):
    server.say(IN_TAGS)
    chunks = server.openai.chat.completions.create(model="", messages=ASK, tools=TOOLS, stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert len(calls) > 3
    assert [bool(call.id) for call in calls] == [True] + [False] * (len(calls) - 1)


def test_with_tool_choice_none_a_call_is_only_text(server):
    server.say(BARE)
    assert ask(server, tool_choice="none") == (BARE, [], "stop")
    assert "La Paz" not in server.tokenizer.decode(server.prompts[0])


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_call_is_forced_on_a_model_that_would_not_make_one(serve, style):
    server = serve(template=TEMPLATES[style])
    named = {"type": "function", "function": {"name": "weather"}}
    content, [(name, arguments)], reason = ask(server, tool_choice=named)
    assert (content, name, reason) == (None, "weather", "tool_calls")
    assert arguments in ({"city": "Cusco"}, {"city": "La Paz"})
    required = ask(server, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False)
    assert required == (None, [("time", {})], "tool_calls")


@pytest.mark.slow
@pytest.mark.parametrize(("style", "call"), [("llama", BARE), ("tagged", IN_TAGS)])
def test_a_strict_tool_allows_text_but_no_invalid_call(serve, style, call):
    server = serve(template=TEMPLATES[style])
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    server.say("It is sunny.")
    assert ask(server, tools=strict) == ("It is sunny.", [], "stop")
    server.say(call.replace("Cusco", "Lima"))
    reply = server.openai.chat.completions.create(
        model="", messages=ASK, tools=strict, max_tokens=40
    )
    arguments = reply.choices[0].message.tool_calls[0].function.arguments
    assert json.loads(arguments)["city"] in ("Cusco", "La Paz")


@pytest.mark.parametrize(("style", "call"), [("llama", BARE), ("tagged", IN_TAGS)])
def test_with_a_response_format_the_model_may_call_or_answer(serve, style, call):
    server = serve(template=TEMPLATES[style])
    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    for reply, content in ((call, None), ('{"city": "Cusco"}', '{"city": "Cusco"}')):
        server.say(reply)
        message = (
            server.openai.chat.completions.create(
                model="", messages=ASK, tools=TOOLS, response_format=answer
            )
            .choices[0]
            .message
        )
        assert (message.content, bool(message.tool_calls)) == (content, content is None)


@pytest.mark.parametrize("style", ["llama", "prompted"])
def test_replayed_turns_render_with_arguments_encoded_once(serve, style):
    server = serve(template=TEMPLATES[style])
    server.say("Sunny")
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city":"é"}'},
    }
    messages = [
        *ASK,
        {"role": "assistant", "content": "Where?", "tool_calls": []},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "18 degrees"},
    ]
    assert ask(server, messages=messages)[0] == "Sunny"
    prompt = server.tokenizer.decode(server.prompts[0])
    assert ': {"city": "é"}}' in prompt
    assert "18 degrees" in prompt
    assert "None" not in prompt


def test_one_call_is_kept_when_parallel_calls_are_off(server):
    server.say(f'{IN_TAGS}\n<tool_call>\n{{"name": "time", "arguments": {{}}}}\n</tool_call>')
    assert ask(server, parallel_tool_calls=False) == (None, [CUSCO], "tool_calls")


@pytest.mark.parametrize(
    ("style", "reply"), [("llama", IN_TAGS), ("tagged", BARE), ("prompted", BARE)]
)
def test_a_strict_tool_cannot_be_called_in_another_styles_form(serve, style, reply):
    server = serve(template=TEMPLATES[style])
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    server.say(unchecked := reply.replace("Cusco", "Lima"))
    assert ask(server, tools=strict) == (unchecked, [], "stop")


@pytest.mark.parametrize("arguments", ["{n: five}", '{"n": NaN}', '{"n": '])
def test_invalid_arguments_are_the_same_whole_and_streamed_and_are_taken_back(server, arguments):
    server.say(f'{{"name": "time", "arguments": {arguments}')
    create = functools.partial(server.openai.chat.completions.create, model="", tools=TOOLS)
    message = create(messages=ASK).choices[0].message
    [call] = message.tool_calls
    deltas = [chunk.choices[0].delta for chunk in create(messages=ASK, stream=True)]
    streamed = "".join(c.function.arguments for delta in deltas for c in delta.tool_calls or ())
    assert (message.content, call.function.arguments, streamed) == (None, arguments, arguments)
    create(messages=[*ASK, message, {"role": "tool", "tool_call_id": call.id, "content": "Bad"}])
    assert json.dumps(arguments) in server.tokenizer.decode(server.prompts[-1])


def test_replayed_arguments_may_hold_half_a_surrogate_pair(server):
    server.say("Sunny")
    call = {"function": {"name": "weather", "arguments": '{"city": "\\ud800"}'}}
    assert ask(server, messages=[*ASK, {"role": "assistant", "tool_calls": [call]}])[0] == "Sunny"
