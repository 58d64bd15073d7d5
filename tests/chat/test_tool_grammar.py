"""Which replies the grammar for a request's tools allows."""

import pytest

from arriero.chat.grammar import build_grammar
from arriero.chat.tools import NamedTool, Tool, ToolConfig
from arriero.engine.grammar import Grammar, GrammarCompiler
from arriero.errors import RequestError
from tests.support.tool_calls import BARE, CITY, IN_TAGS

TOOLS = [Tool("weather", parameters=CITY), Tool("time")]
ANSWER = Grammar.from_schema(CITY, "response_format")

each_style = pytest.mark.parametrize(
    ("style", "call"), [("llama", BARE), ("tagged", IN_TAGS), ("prompted", IN_TAGS)]
)


@pytest.fixture(scope="module")
def allows(tokenizer):
    compiler = GrammarCompiler(tokenizer)

    def allows(grammar, reply):
        matcher = compiler.compile(grammar)
        for token in [*tokenizer.encode(reply), tokenizer.eos_id]:
            if not int.from_bytes(matcher.allowed(), "little") >> token & 1:
                return False
            matcher.accept(token)
        return True

    return allows


def test_optional_calls_of_tools_that_are_not_strict_are_unconstrained():
    assert build_grammar(ToolConfig(TOOLS), "tagged") is None


@pytest.mark.parametrize("config", [ToolConfig(), ToolConfig([Tool("time", strict=True)], "none")])
def test_with_no_tool_offered_only_the_answer_is_constrained(config):
    assert build_grammar(config, "tagged") is None
    assert build_grammar(config, "tagged", ANSWER) is ANSWER


@pytest.mark.parametrize("config", [ToolConfig([], "required"), ToolConfig(TOOLS, NamedTool("x"))])
def test_forcing_a_tool_that_is_not_there_is_an_error(config):
    with pytest.raises(RequestError, match="not in tools") as raised:
        build_grammar(config, "tagged")
    assert raised.value.param == "tool_choice"


@each_style
def test_a_required_call_must_match_its_schema(allows, style, call):
    grammar = build_grammar(ToolConfig(TOOLS, "required"), style)
    assert allows(grammar, call)
    assert not allows(grammar, call.replace("Cusco", "Lima"))
    assert not allows(grammar, "It is sunny.")


@each_style
def test_a_named_tool_excludes_the_others(allows, style, call):
    grammar = build_grammar(ToolConfig(TOOLS, NamedTool("time")), style)
    assert allows(grammar, call.replace("weather", "time").replace('"city": "Cusco"', ""))
    assert not allows(grammar, call)


@each_style
def test_a_strict_tool_allows_text_or_a_valid_call(allows, style, call):
    grammar = build_grammar(ToolConfig([Tool("weather", parameters=CITY, strict=True)]), style)
    assert allows(grammar, "It is sunny.")
    assert allows(grammar, call)
    assert not allows(grammar, call.replace("Cusco", "Lima"))


@each_style
def test_with_an_answer_grammar_the_reply_is_a_call_or_that_answer(allows, style, call):
    grammar = build_grammar(ToolConfig(TOOLS), style, ANSWER)
    assert allows(grammar, call)
    assert allows(grammar, '{"city": "Cusco"}')
    assert not allows(grammar, "It is sunny.")


@pytest.mark.parametrize(
    ("choice", "parallel", "allowed"),
    [("required", True, True), ("required", False, False), (NamedTool("weather"), True, False)],
)
def test_two_forced_calls_need_parallel_calls(allows, choice, parallel, allowed):
    grammar = build_grammar(ToolConfig(TOOLS, choice, parallel), "tagged")
    assert allows(grammar, f"{IN_TAGS}\n{IN_TAGS}") == allowed
