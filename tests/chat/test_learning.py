"""What is learned from templates, and the command that checks them."""

import pytest

from arriero.chat import conventions
from arriero.chat.format import ChatFormat
from arriero.chat.parsing.parser import ReplyParser
from arriero.chat.parts import Thought, ToolCallDelta
from arriero.chat.syntax import Thoughts
from arriero.chat.tools import Tool, ToolConfig
from arriero.model.tokenizer.chat_template import ChatTemplate
from scripts import check_templates
from tests.support.tool_calls import TEMPLATE_FOLDER, TEMPLATES

PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


@pytest.mark.slow
def test_our_templates_render_as_in_transformers_and_parse_back(capsys):
    assert not check_templates.main([str(TEMPLATE_FOLDER)])
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "prompt: 14 ok",
        "thoughts: 7 ok; 6 none; 1 ok, not rendered",
        "calls: 13 ok; 1 none",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "failure"),
    [
        ("{% if %}", "prompt FAILED: line 1"),
        (PLAIN + "{# <thoughts> #}", "thoughts FAILED"),
        (TEMPLATES["xml"].replace("value | tojson", "value | tojson | upper"), "calls FAILED"),
    ],
    ids=["syntax", "thoughts", "calls"],
)
def test_the_check_fails_on_a_template_that_we_cannot_follow(tmp_path, capsys, source, failure):
    (tmp_path / "a.JINJA").write_text(source, "utf-8-sig", newline="\r\n")
    assert check_templates.main([str(tmp_path)])
    assert failure in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "thoughts"),
    [
        (PLAIN, None),
        (PLAIN + "{# <think> #}", None),
        (PLAIN + "{{ '<think>' if enable_thinking }}", conventions.THINK),
        (PLAIN.replace("m.content", "m.content.split('</think>')[-1]"), conventions.THINK),
        ("Use [THINK] and [/THINK]." + PLAIN, Thoughts("[THINK]", "[/THINK]")),
    ],
)
def test_thoughts_that_are_never_rendered_are_known_by_what_a_template_does(
    chat_format, source, thoughts
):
    assert chat_format(source).syntax.thoughts == thoughts


def test_a_template_that_lists_tools_and_writes_no_call_is_followed_by_its_prompt(chat_format):
    source = "{{ tools | tojson }} Answer with <|tool_call|> and a list." + PLAIN
    parser = ReplyParser(chat_format(source).syntax, ToolConfig([Tool("time")]))
    assert parser.finish('<|tool_call|>[{"name": "time"}]') == [ToolCallDelta(0, "time", "{}")]


def test_the_template_for_tools_decides_how_calls_are_written(tokenizer, chat_format):
    template = ChatTemplate({"default": PLAIN, "tool_use": TEMPLATES["xml"]}, tokenizer)
    assert ChatFormat(template, tokenizer).syntax.calls == chat_format("xml").syntax.calls


@pytest.mark.parametrize(
    ("calls", "reply"),
    [
        (
            {"open": "<do>", "close": "</do>", "content": "json"},
            '<do>{"name": "f", "arguments": {"a": "b"}}</do>',
        ),
        (
            {"open_pattern": r"\s*<\|do>(?P<name>\w+)", "close": "<do|>", "content": "json"},
            '<|do>f{"a": "b"}<do|>',
        ),
        (
            {
                "open_pattern": r"<do>(?P<name>\w+)",
                "close": ["</do>"],
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
            },
            "<do>f{a:<q>b<q>}</do>",
        ),
        (
            {
                "open_pattern": r"<do=(?P<name>[^>\n]+)>",
                "close_pattern": r"\s*</do>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<set=(?P<key>\w+)>\s*(?P<value>.*?)\s*</set>"},
            },
            "<do=f>\n<set=a>\nb\n</set>\n</do>",
        ),
    ],
)
def test_a_response_template_says_what_the_chat_template_does_not(tokenizer, calls, reply):
    fields = {"thinking": {"open": "<hm>\n", "close": "</hm>"}, "tool_calls": calls}
    template = ChatTemplate({"default": PLAIN}, tokenizer, {"fields": fields})
    parser = ReplyParser(ChatFormat(template, tokenizer).syntax, ToolConfig([Tool("f")]))
    assert parser.finish(f"<hm>So.</hm>{reply}") == [
        Thought("So."),
        ToolCallDelta(0, "f", '{"a": "b"}'),
    ]


@pytest.mark.parametrize(
    "fields",
    [
        7,
        {"thinking": []},
        {"thinking": {"open_pattern": "(a|b)+", "close": "c"}},
        {"tool_calls": {"open": 1}},
    ],
)
def test_a_response_template_that_cannot_be_used_is_passed_over(tokenizer, chat_format, fields):
    template = ChatTemplate({"default": PLAIN}, tokenizer, {"fields": fields})
    assert ChatFormat(template, tokenizer).syntax == chat_format(PLAIN).syntax
