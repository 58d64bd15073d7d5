"""From a conversation and its tools to a prompt."""

import json
import subprocess
import sys

import pytest

from arriero.chat.messages import Conversation, Message, ToolCall
from arriero.chat.render import render_prompt
from arriero.chat.tools import NamedTool, Tool, ToolConfig, tool_style
from arriero.model.tokenizer.chat_template import ChatTemplate
from tests.support.tool_calls import CITY, LLAMA, TAGGED

PLAIN = (
    "{{ greeting }}{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
DUMP = "{# <tool_call> #}{{ [tools, messages] | tojson }}"
TOOLS = [Tool("weather", "Looks it up.", CITY, strict=True), Tool("time")]
MESSAGES = [
    Message("user", "Weather?"),
    Message("assistant", tool_calls=[ToolCall("weather", {"city": "é"}, "1")]),
    Message("tool", "18", extra={"tool_call_id": "1"}),
]


@pytest.fixture
def render(tokenizer):
    def render(source, messages=MESSAGES, tools=TOOLS, choice="auto", **options):
        template = ChatTemplate({"default": source}, tokenizer)
        return render_prompt(template, Conversation(messages, **options), ToolConfig(tools, choice))

    return render


@pytest.mark.parametrize(
    ("sources", "style"),
    [
        ({"default": LLAMA}, "llama"),
        ({"default": TAGGED}, "tagged"),
        ({"default": PLAIN, "tool_use": TAGGED}, "tagged"),
        ({"default": TAGGED + "<function=name>"}, "prompted"),
        ({"default": PLAIN}, "prompted"),
    ],
)
def test_the_style_is_detected_from_the_template(tokenizer, sources, style):
    assert tool_style(ChatTemplate(sources, tokenizer)) == style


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


def test_the_package_imports_no_web_framework():
    modules = "arriero.chat.grammar, arriero.chat.render, arriero.chat.tool_parser"
    code = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"arriero.api", "fastapi", "grpc", "starlette", "uvicorn"} & set(imported)
