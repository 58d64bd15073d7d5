"""From a conversation and its tools to a prompt."""

import json
import re
import subprocess
import sys

import pytest

from arriero.chat.messages import Conversation, Message, ToolCall
from arriero.chat.request import ChatRequest
from arriero.chat.tools import NamedTool, Tool, ToolConfig
from tests.support.tool_calls import CITY, LLAMA, TAGGED, TEMPLATES

PLAIN = (
    "{{ greeting }}{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
DUMP = "{{ [tools, messages] | tojson }}"
TOOLS = [Tool("weather", "Looks it up.", CITY, strict=True), Tool("time")]
MESSAGES = [
    Message("user", "Weather?"),
    Message("assistant", tool_calls=[ToolCall("weather", {"city": "é"}, "1")]),
    Message("tool", "18", extra={"tool_call_id": "1"}),
]


@pytest.fixture
def render(chat_format):
    def render(source, messages=MESSAGES, tools=TOOLS, choice="auto", **options):
        request = ChatRequest(Conversation(messages, **options), ToolConfig(tools, choice))
        return "".join(chat_format(source).render(request))

    return render


def test_a_template_with_tools_gets_them_in_transformers_shape(render):
    tools, messages = json.loads(render(DUMP))
    weather = {"name": "weather", "description": "Looks it up.", "parameters": CITY}
    assert tools == [{"type": "function", "function": f} for f in (weather, {"name": "time"})]
    function = {"name": "weather", "arguments": {"city": "é"}}
    call = {"id": "1", "type": "function", "function": function}
    assert messages == [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "18", "tool_call_id": "1"},
    ]


def test_a_template_without_tools_gets_them_as_text(render):
    assert render(PLAIN, tools=[Tool("time")]) == (
        '[user]You can call these functions:\n{"name": "time"}\n\nTo call one, reply with:\n'
        '<tool_call>\n{"name": "the function\'s name", "arguments": {...}}\n</tool_call>\n\n'
        "Weather?[end]"
        '[assistant]<tool_call>\n{"name": "weather", "arguments": {"city": "é"}}\n</tool_call>[end]'
        "[user]<tool_response>\n18\n</tool_response>[end][assistant]"
    )


@pytest.mark.parametrize("source", [LLAMA, TAGGED, PLAIN], ids=["llama", "tagged", "prompted"])
def test_only_the_choice_none_hides_the_tools(render, source):
    assert render(source, choice="none") == render(source, tools=[]) != render(source)
    assert render(source, choice=NamedTool("time")) == render(source)


def test_the_conversations_options_reach_the_template(render):
    def prompt(**options):
        return render(PLAIN, [Message("assistant", "Once")], tools=[], **options)

    assert prompt(add_generation_prompt=False) == "[assistant]Once[end]"
    assert prompt(continue_final_message=True) == "[assistant]Once"
    assert prompt(template_variables={"greeting": "Hi"}) == "Hi[assistant]Once[end][assistant]"


def call(id, port):
    return ToolCall("weather", {"city": port}, id)


def result(id, text):
    return Message("tool", text, extra={"tool_call_id": id})


AGENT = [
    Message("system", "zRules"),
    Message("system", "zMoreRules"),
    Message("user", "zAsk"),
    Message("user", "zAskAgain"),
    Message("assistant", "Well.", [call("call_long_1", "zVigo"), call("2", "zCadiz")], {}, "Hm."),
    result("2", "zCadizIsWarm"),
    result("call_long_1", "zVigoIsWet"),
    Message("user", "zAndTomorrow"),
    Message("assistant", tool_calls=[ToolCall("weather", '{"city": "zCut', "3")]),
    result("3", "zInvalid"),
    Message("assistant", "zAnswer"),
    Message("system", "zLateRules"),
    Message("user", "zThanks"),
]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("tools", [TOOLS, []], ids=["tools", "none"])
def test_every_template_takes_an_agents_history_and_loses_none_of_it(render, template, tools):
    prompt = render(template, AGENT, tools)
    assert sorted(re.findall(r"\bz[A-Z]\w+", prompt)) == sorted(
        re.findall(r"\bz[A-Z]\w+", str(AGENT))
    )
    assert ("La Paz" in prompt) == bool(tools)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    "messages",
    [
        [Message("assistant", "zHello"), Message("user", "zAsk")],
        [Message("system", "zRules"), Message("assistant", "zHello"), Message("user", "zAsk")],
        [AGENT[2], Message("assistant", tool_calls=[call("1", "zVigo")]), Message("user", "zStop")],
    ],
    ids=["greeting", "rules and greeting", "unanswered call"],
)
def test_every_template_takes_turns_that_are_out_of_order(render, template, messages):
    texts = re.compile(r"\bz[A-Z]\w+").findall
    assert texts(render(template, messages)) == texts(str(messages))


def test_a_system_message_stays_where_a_template_would_drop_it_after_a_result(render):
    source = TEMPLATES["short_ids"].replace("'[RULES]' ~ m.content", "''")
    rules = "(messages[0].content ~ '\\n\\n' if loop.last and not loop.first else '')"
    source = source.replace("'[ASK]' ~", f"'[ASK]' ~ {rules} ~")
    asked = [Message("system", "Be brief."), MESSAGES[0]]
    assert render(source, asked).endswith("[ASK]Be brief.\n\nWeather?[/ASK]")
    assert render(source, asked + MESSAGES[1:]).startswith(render(source, asked))


def test_a_message_with_thoughts_in_parts_is_continued(render):
    begun = [MESSAGES[0], Message("assistant", "It is", reasoning="Hm.")]
    prompt = render("short_ids", begun, continue_final_message=True)
    assert prompt.endswith("[/ASK][THINK]Hm.[/THINK]It is")


@pytest.mark.parametrize("template", ["bare_json", "channels"])
def test_with_one_call_to_a_turn_each_is_followed_by_its_own_result(render, template):
    found = re.findall(r"zVigo\w*|zCadiz\w*", render(template, AGENT))
    assert found == ["zVigo", "zVigoIsWet", "zCadiz", "zCadizIsWarm"]


def test_a_result_keeps_the_id_of_its_call_when_ids_are_rewritten(render):
    prompt = render("short_ids", AGENT)
    [id] = re.findall(r'\[ID\](\w{9})\[ARGS\]{"city": "zVigo"', prompt)
    assert f"[RESULT]{id} zVigoIsWet" in prompt
    prompt = render("named_ids", AGENT)
    assert '<|one|>functions.weather:1<|with|>{"city": "zCadiz"}' in prompt
    assert "functions.weather:1 gave zCadizIsWarm" in prompt


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("json_in_tags", "<think>\nHm.\n</think>"),
        ("typed_attributes", "<muse>Hm.</muse>"),
        ("bare_keys", "<|aside>thought\nHm.\n<aside|>"),
        ("short_ids", "[THINK]Hm.[/THINK]"),
        ("channels", "analysis<|message|>Hm.\n\nWell.<|end|>"),
    ],
)
def test_thoughts_reach_the_template_where_it_reads_them(render, template, written):
    assert written in render(template, AGENT)


def test_a_template_that_writes_calls_and_lists_no_tools_is_taught_its_own_format(render):
    example = (
        "<｜all｜><｜one｜>function<｜sep｜>the function's name\n```json\n{...}\n```<｜done｜>"
    )
    assert example in render("fenced")


def test_a_tool_with_only_a_name_is_still_listed_by_the_template(render):
    assert '\ntime: {"type": "object", "properties": {}' in render("channels")


def test_a_template_that_fails_on_a_schema_gets_the_tools_as_text(render):
    source = "{% for t in tools or () %}{{ t.function.name }}{% for p in t.function.parameters"
    source += ".properties.values() %}{{ p.type + '!' }}{% endfor %}{% endfor %}" + PLAIN
    assert "You can call" not in render(source, tools=TOOLS[1:])
    assert "La Paz" in render(source)


def test_a_template_that_reads_only_parts_gets_them(render):
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    assert render(source, MESSAGES[:1], []) == "Weather?"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ""),
        ({"reasoning_effort": "high"}, "high True True"),
        ({"reasoning_effort": "none"}, "none False False"),
        ({"reasoning_effort": "low", "thinking": False}, "low False False"),
        ({"thinking": True, "template_variables": {"enable_thinking": False}}, "False True"),
    ],
)
def test_the_effort_and_the_switch_reach_the_template(render, options, expected):
    source = "{{ reasoning_effort }} {{ enable_thinking }} {{ thinking }}"
    assert render(source, tools=[], **options).strip() == expected


def test_the_package_imports_no_web_framework():
    modules = "arriero.chat.format"
    code = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"arriero.api", "fastapi", "grpc", "starlette", "uvicorn"} & set(imported)
