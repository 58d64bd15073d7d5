"""Which replies the grammar for a request's tools allows."""

import random
from typing import Literal

import pydantic
import pytest

from arriero.chat import conventions
from arriero.chat.grammar import build_grammar
from arriero.chat.parsing.parser import ReplyParser
from arriero.chat.parts import Content, Thought, ToolCallDelta, joined
from arriero.chat.syntax import ReplySyntax
from arriero.chat.tools import NamedTool, Tool, ToolConfig
from arriero.engine.grammar import Grammar
from arriero.errors import RequestError
from tests.support.tool_calls import BARE, CITY, IN_TAGS, TEMPLATES

LLAMA = ReplySyntax(calls=(conventions.BARE_JSON,))
TAGGED = ReplySyntax(calls=(conventions.HERMES,))
THINKING = ReplySyntax(conventions.THINK, TAGGED.calls)
TOOLS = [Tool("weather", parameters=CITY), Tool("time")]
ANSWER = Grammar.from_schema(CITY, "response_format")

each_style = pytest.mark.parametrize(("style", "call"), [(LLAMA, BARE), (TAGGED, IN_TAGS)])


@pytest.fixture(scope="module")
def allows(tokenizer, compiler):
    def allows(grammar, reply):
        matcher = compiler.compile(grammar)
        for token in [*reply.encode(), tokenizer.eos_id]:
            if not int.from_bytes(matcher.allowed(), "little") >> token & 1:
                return False
            matcher.accept(token)
        return True

    return allows


def test_optional_calls_of_tools_that_are_not_strict_are_unconstrained():
    assert build_grammar(ToolConfig(TOOLS), TAGGED) is None


@pytest.mark.parametrize("config", [ToolConfig(), ToolConfig([Tool("time", strict=True)], "none")])
def test_with_no_tool_offered_only_the_answer_is_constrained(config):
    assert build_grammar(config, TAGGED) is None
    assert build_grammar(config, TAGGED, ANSWER) is ANSWER


@pytest.mark.parametrize("config", [ToolConfig([], "required"), ToolConfig(TOOLS, NamedTool("x"))])
def test_forcing_a_tool_that_is_not_there_is_an_error(config):
    with pytest.raises(RequestError, match="not in tools") as raised:
        build_grammar(config, TAGGED)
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
    grammar = build_grammar(ToolConfig(TOOLS, choice, parallel), TAGGED)
    assert allows(grammar, f"{IN_TAGS}\n{IN_TAGS}") == allowed


@pytest.mark.parametrize(("start", "opening"), [("thinking", ""), ("undecided", "<think>")])
@pytest.mark.parametrize(
    ("config", "answer", "body"),
    [
        (ToolConfig(), ANSWER, '{"city": "Cusco"}'),
        (ToolConfig(TOOLS), ANSWER, IN_TAGS),
        (ToolConfig(TOOLS, "required"), None, IN_TAGS),
        (ToolConfig([Tool("weather", parameters=CITY, strict=True)]), None, f"Well.\n{IN_TAGS}"),
    ],
)
def test_the_grammar_starts_after_the_thoughts(allows, start, opening, config, answer, body):
    grammar = build_grammar(config, THINKING, answer, start)
    thoughts = f"{opening}Or <tool_call>Lima? No.</think>\n\n"
    assert allows(grammar, thoughts + body)
    assert not allows(grammar, thoughts + body.replace("Cusco", "Lima"))
    assert allows(grammar, body) == (start == "undecided")


def test_no_thoughts_are_allowed_once_the_prompt_has_closed_them():
    assert build_grammar(ToolConfig(), THINKING, ANSWER, "answering") is ANSWER


def test_thoughts_may_open_again_before_text_or_a_strict_call(allows):
    config = ToolConfig([Tool("weather", parameters=CITY, strict=True)])
    reply = "<think>Or <tool_call>? No.</think>Sunny."
    assert allows(build_grammar(config, THINKING, start="answering"), reply)
    parser = ReplyParser(THINKING, config, "answering", constrained=True)
    assert parser.finish(reply) == [Thought("Or <tool_call>? No."), Content("Sunny.")]


def test_a_reply_cannot_be_padded_before_its_thoughts(allows):
    grammar, reply = (
        build_grammar(ToolConfig(), THINKING, ANSWER),
        '<think></think>{"city": "Cusco"}',
    )
    assert allows(grammar, "\n" + reply)
    assert not allows(grammar, "\n" * 20 + reply)


def test_literals_may_be_sorted_and_have_their_own_quotes_in_a_list(chat_format, allows):
    texts = {"type": "array", "items": {"type": "string"}, "description": "Which."}
    schema = {"properties": {"port": {"type": "string"}, "kinds": texts}, "required": ["port"]}
    syntax = chat_format("bare_keys").syntax
    config = ToolConfig([Tool("tide", parameters=schema)], "required")
    reply = "<|use>call:tide{kinds:[<|q|>a<|q|>,<|q|>b<|q|>],port:<|q|>Vigo<|q|>}<use|>"
    assert allows(build_grammar(config, syntax), reply)
    assert not allows(build_grammar(config, syntax), reply.replace(",port:<|q|>Vigo<|q|>", ""))
    [call] = ReplyParser(syntax, config, constrained=True).finish(reply)
    assert call.arguments == '{"kinds": ["a", "b"], "port": "Vigo"}'


def test_arguments_in_tags_are_held_to_additional_properties(chat_format, allows):
    syntax, schema = chat_format("xml").syntax, {"additionalProperties": {"type": "integer"}}
    grammar = build_grammar(ToolConfig([Tool("add", parameters=schema)], "required"), syntax)
    assert allows(grammar, syntax.calls[0].write([("add", {"a": 1, "b": 2})]))
    assert not allows(grammar, syntax.calls[0].write([("add", {"a": [1]})]))


class Place(pydantic.BaseModel, extra="forbid"):
    depth: int = pydantic.Field(ge=0, le=99)
    within: "Place | None" = None


class Tide(pydantic.BaseModel, extra="forbid", strict=True):
    note: str | None = None
    port: str
    code: str = pydantic.Field(pattern="^[0-9]{5}$")
    kind: Literal["ebb", "7"] | None
    place: Place | None = None
    size: Literal[1, "1"] = 1
    metric: bool = False


STRICT = [
    Tool("tide", parameters=Tide.model_json_schema(), strict=True),
    Tool("tide_2", strict=True),
]
CALLING = [name for name in TEMPLATES if name != "alternating"]


def wander(matcher, syntax, seed):
    """A reply that the grammar allows, from a model that knows only the markup."""
    rng, text, wish = random.Random(seed), bytearray(), b""
    if seed % 2:
        wish = syntax.calls[0].write([("tide", ...)]).encode()
    markup = [piece.encode() for piece in syntax.markup()] + [b'"', b"}", b"a", b"1", b" ", b"null"]
    while True:
        mask = int.from_bytes(matcher.allowed(), "little")
        allowed = [token for token in range(258) if mask >> token & 1]
        if allowed == [257] or (257 in allowed and not wish and rng.random() < 0.1):
            return text.decode()
        if not (wish and wish[0] in allowed):
            wish = rng.choice(markup)
        if not (wish and wish[0] in allowed):
            wish = bytes([rng.choice([t for t in allowed if t < 128] or allowed[:1])])
        text.append(wish[0])
        matcher.accept(wish[0])
        wish = wish[1:]


@pytest.mark.parametrize("template", CALLING)
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_whatever_the_grammar_allows_parses_to_valid_calls(chat_format, compiler, template, choice):
    syntax, config = chat_format(template).syntax, ToolConfig(STRICT, choice)
    matcher, names = compiler.compile(build_grammar(config, syntax)), set()
    for seed in range(12):
        text = wander(matcher.copy(), syntax, seed)
        parts = joined(ReplyParser(syntax, config, constrained=True).finish(text))
        calls = [part for part in parts if isinstance(part, ToolCallDelta)]
        if choice == "required":
            assert calls, text
            assert not [part for part in parts if isinstance(part, Content)], text
        for call in calls:
            names.add(call.name)
            if call.name == "tide":
                Tide.model_validate_json(call.arguments)
            else:
                assert call.arguments == "{}"
    assert "tide" in names


@pytest.mark.parametrize("template", CALLING)
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_grammar_allows_a_call_as_the_model_writes_it(chat_format, allows, template, choice):
    syntax = chat_format(template).syntax
    grammar = build_grammar(
        ToolConfig([Tool("weather", parameters=CITY, strict=True)], choice), syntax
    )
    for form in syntax.calls if choice == "auto" else syntax.calls[:1]:
        call = form.write([("weather", {"city": "La Paz"})])
        assert allows(grammar, call)
        assert not allows(grammar, call.replace("La Paz", "Lima"))


@pytest.mark.parametrize("template", ["channels", "wrapped_content"])
def test_an_answer_may_have_the_models_markup_before_it(chat_format, allows, template):
    syntax = chat_format(template).syntax
    text = f"{syntax.thoughts.opening}Hm.{syntax.thoughts.closing}{syntax.content_openings[0]}"
    text += '{"city": "Cusco"}'
    assert allows(build_grammar(ToolConfig(), syntax, ANSWER), text)
    parser = ReplyParser(syntax, ToolConfig(), constrained=True, has_answer_grammar=True)
    assert parser.finish(text) == [Thought("Hm."), Content('{"city": "Cusco"}')]


def test_only_a_strict_tools_schema_is_refused_and_by_name():
    words = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    schema = {"type": "object", "properties": {"ports": words}}
    loose = Tool("loose", parameters=schema)
    assert build_grammar(ToolConfig([loose, Tool("time", strict=True)]), TAGGED)
    with pytest.raises(RequestError, match=r"(?s)(?=.*tool tight)(?=.*ports)"):
        build_grammar(ToolConfig([loose, Tool("tight", parameters=schema, strict=True)]), TAGGED)
