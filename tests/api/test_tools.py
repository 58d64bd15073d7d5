"""Tool calls in Llama 3.1's format and the <tool_call> one."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arriero.api.openai.tool_parser import ToolCallParser
from tests.support.work import work_of

# Like Llama 3.1's, it tests for the key, refuses any count but one, and encodes the arguments.
LLAMA = """{% if tools %}Environment: ipython {{ tools | tojson }}{% endif %}
{% for m in messages %}[{{ m.role }}]
{% if 'tool_calls' in m %}
{% if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time') }}{% endif %}
{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{% else %}{{ m.content | trim }}{% endif %}
{% endfor %}[assistant]"""
TAGGED = "{% if tools %}{{ tools | tojson }} in <tool_call>{% endif %}{{ messages | tojson }}:"
TEMPLATES = {"llama": {"default": LLAMA}, "tagged": {"default": TAGGED}, "taught": None}

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Cusco", "La Paz"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
ASK = [{"role": "user", "content": "Weather?"}]
BARE = '{"name": "weather", "parameters": {"city": "Cusco"}}'
IN_TAGS = '<tool_call>\n{"name": "weather", "arguments": {"city": "Cusco"}}\n</tool_call>'
CUSCO = ("weather", {"city": "Cusco"})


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
    ("style", "reply"), [("llama", BARE), ("tagged", IN_TAGS), ("taught", IN_TAGS)]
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
def test_a_call_is_forced_on_a_model_that_would_babble(serve, style):
    server = serve(template=TEMPLATES[style])
    named = {"type": "function", "function": {"name": "weather"}}
    content, [(name, arguments)], reason = ask(server, tool_choice=named)
    assert (content, name, reason) == (None, "weather", "tool_calls")
    assert arguments in ({"city": "Cusco"}, {"city": "La Paz"})
    required = ask(server, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False)
    assert required == (None, [("time", {})], "tool_calls")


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


@pytest.mark.parametrize("style", ["llama", "taught"])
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


REPLIES = [
    (f" {BARE}\n", "", [CUSCO]),
    (f"{BARE}; {BARE}", "", [CUSCO, CUSCO]),
    (f"Let me see.\n{IN_TAGS}\n{IN_TAGS}", "Let me see.", [CUSCO, CUSCO]),
    (f"{IN_TAGS}\nDone.", "Done.", [CUSCO]),
    ('<tool_call>{"name": "time"}', "", [("time", {})]),
    ('{"arguments": {"city": "Cusco"}, "name": "weather"}', "", [CUSCO]),
    (
        '{"type": "function", "name": "time", "parameters": {"a": "}\\""}}',
        "",
        [("time", {"a": '}"'})],
    ),
    *(
        (text, text, [])
        for text in (
            '{"name": "unknown", "parameters": {}}',
            '{"name": "weather", "age": 3}',
            '{"name": ["weather"]}',
            f"For example {BARE}",
            "<tool_call> is a tag. <tool",
            " a < b { \n",
            '{"name": "wea',
        )
    ),
]


@pytest.mark.parametrize(("reply", "content", "calls"), REPLIES)
@given(data=st.data())
def test_parsing_does_not_depend_on_the_cuts(reply, content, calls, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(reply)), max_size=6)))
    parser, shown, found = ToolCallParser({"weather", "time"}), "", {}
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        text, pieces = parser.push(reply[start:end], final=end is None)
        shown += text
        for piece in pieces:
            found.setdefault(piece.index, [piece.name, ""])[1] += piece.arguments
    assert (shown, [(name, json.loads(text)) for name, text in found.values()]) == (content, calls)


def test_one_call_is_kept_when_parallel_calls_are_off(server):
    server.say(f'{IN_TAGS}\n<tool_call>\n{{"name": "time", "arguments": {{}}}}\n</tool_call>')
    assert ask(server, parallel_tool_calls=False) == (None, [CUSCO], "tool_calls")


@pytest.mark.parametrize(
    ("style", "reply"), [("llama", IN_TAGS), ("tagged", BARE), ("taught", BARE)]
)
def test_a_strict_tool_cannot_be_called_in_another_styles_form(serve, style, reply):
    server = serve(template=TEMPLATES[style])
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    server.say(unchecked := reply.replace("Cusco", "Lima"))
    assert ask(server, tools=strict) == (unchecked, [], "stop")


@pytest.mark.parametrize(("reply", "content", "calls"), REPLIES)
def test_a_whole_reply_parses_as_a_stream_does(reply, content, calls):
    text, pieces = ToolCallParser({"weather", "time"}, stream=False).push(reply, final=True)
    assert (text, [(p.name, json.loads(p.arguments)) for p in pieces]) == (content, calls)


@pytest.mark.parametrize("arguments", ["{n: five}}", '{"n": NaN}}', '{"n": 5} oops}', '{"n": '])
def test_invalid_json_in_a_whole_reply_is_content(server, arguments):
    server.say(text := f'{{"name": "time", "arguments": {arguments}')
    choice = server.openai.chat.completions.create(model="", messages=ASK, tools=TOOLS).choices[0]
    assert (choice.message.content, choice.message.tool_calls) == (text, None)


def test_replayed_arguments_may_hold_half_a_surrogate_pair(server):
    server.say("Sunny")
    call = {"function": {"name": "weather", "arguments": '{"city": "\\ud800"}'}}
    assert ask(server, messages=[*ASK, {"role": "assistant", "tool_calls": [call]}])[0] == "Sunny"


OPENED = '<tool_call>{"name": "time", "arguments": {"a": "'
RUNS = {  # What comes before the run, and what it repeats.
    "spaces": ("", " "),
    "mixed space after text": ("Hi", " \n\u2003"),
    "space in a tag": ("<tool_call>", "\n"),
    "space in half a tag": ("<tool", " "),
    "separators after a call": (IN_TAGS, "; "),
    "other space after a call": (IN_TAGS, "\u00a0"),
}


@pytest.mark.parametrize("run", RUNS)
def test_a_character_costs_the_same_however_long_its_run_is(run):
    before, unit = RUNS[run]

    def work(length):
        parser = ToolCallParser({"weather", "time"})
        parser.push(before + unit * length)
        # The least of a few, as a list that grows is copied now and then.
        return min(work_of(lambda: parser.push(unit)) for _ in range(3))

    assert work(5000) < 1.2 * work(10)
    ending = f'{unit * 50}{{"name": "unknown"}}'
    assert ToolCallParser({"weather"}).push(before + ending, final=True)[0].endswith(ending)


def test_long_arguments_in_one_push_cost_their_length():
    def work(length):
        return work_of(lambda: ToolCallParser({"time"}).push(OPENED + "🦙" * length))

    assert work(2000) < 4.4 * work(500)
