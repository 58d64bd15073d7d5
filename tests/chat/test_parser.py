"""The reply parser, on whole replies and on streams."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arriero.chat import conventions
from arriero.chat.parsing.literals import parse_literal
from arriero.chat.parsing.parser import ReplyParser
from arriero.chat.parts import Content, Thought, ToolCallDelta, joined
from arriero.chat.syntax import ReplySyntax, Thoughts
from arriero.chat.tools import Tool, ToolConfig
from tests.support.tool_calls import BARE, CUSCO, IN_TAGS, TEMPLATES
from tests.support.work import work_of

PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "depth": {"type": "number"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "kind": {"$ref": "#/$defs/kind"},
    "metric": {"type": "boolean"},
    "where": {"type": "object"},
}
TIDE = {"properties": PROPERTIES, "$defs": {"kind": {"enum": ["1", "2"]}}}
TOOLS = ToolConfig([Tool("weather"), Tool("time"), Tool("tide", parameters=TIDE)])
TAGGED = ReplySyntax(calls=(conventions.HERMES,))
THINKING = ReplySyntax(conventions.THINK, TAGGED.calls)


def parse(syntax, text, start="undecided", tools=TOOLS, cut=False, **options):
    """Thoughts, content and calls, once it is seen that a stream of characters gives the same."""
    whole, stream = (ReplyParser(syntax, tools, start, **options) for _ in range(2))
    parts = joined(whole.finish(text, cut))
    assert joined([p for c in text for p in stream.push(c)] + stream.finish(cut=cut)) == parts
    texts = ("".join(p.text for p in parts if isinstance(p, kind)) for kind in (Thought, Content))
    return (*texts, [(p.name, decoded(p.arguments)) for p in parts if isinstance(p, ToolCallDelta)])


def decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


@pytest.mark.parametrize(
    ("reply", "content", "calls"),
    [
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
        ('{"name": "time", "arguments": {"n": 5} oops}', "", [("time", {"n": 5})]),
        (IN_TAGS.replace("}}", "}") + IN_TAGS, "", [CUSCO, CUSCO]),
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
    ],
)
def test_json_calls_in_tags_and_bare(reply, content, calls):
    assert parse(TAGGED, reply) == ("", content, calls)


@pytest.mark.parametrize("config", [ToolConfig(), ToolConfig([Tool("weather")], "none")])
def test_a_call_is_text_when_no_tool_is_offered(config):
    assert parse(THINKING, IN_TAGS, tools=config) == ("", IN_TAGS, [])


@pytest.mark.parametrize(
    ("form", "own", "other"),
    [(conventions.BARE_JSON, BARE, IN_TAGS), (conventions.HERMES, IN_TAGS, BARE)],
)
def test_under_a_grammar_only_the_models_own_format_is_a_call(form, own, other):
    def calls(reply, constrained):
        return len(parse(ReplySyntax(calls=(form,)), reply, constrained=constrained)[2])

    assert (calls(own, constrained=True), calls(other, constrained=True)) == (1, 0)
    assert (calls(own, constrained=False), calls(other, constrained=False)) == (1, 1)


def test_a_call_inside_a_constrained_answer_is_text():
    answer = f"Write {IN_TAGS}"
    assert parse(TAGGED, answer, constrained=True, has_answer_grammar=True) == ("", answer, [])


@pytest.mark.parametrize(
    ("start", "reply", "thoughts", "content"),
    [
        ("thinking", "It has eight.</think>8", "It has eight.", "8"),
        ("thinking", "<think>\nAgain.\n</think>\n\n8\n", "Again.", "8\n"),
        ("thinking", "Never closed", "Never closed", ""),
        ("undecided", "\n<think>a\n\nb </think> 8", "a\n\nb", "8"),
        ("undecided", " No <think>thoughts</think>", "", " No <think>thoughts</think>"),
        ("undecided", "<thinker>", "", "<thinker>"),
        ("answering", "\n\n8", "", "8"),
        ("continuing", " <think>on", "", " <think>on"),
    ],
)
def test_thoughts_are_set_apart(start, reply, thoughts, content):
    assert parse(THINKING, reply, start) == (thoughts, content, [])


def test_a_call_in_thoughts_is_real_only_for_a_model_that_makes_them_there():
    reply = f"<think>Hm.{IN_TAGS}"
    assert parse(THINKING, reply) == (f"Hm.{IN_TAGS}", "", [])
    inside = ReplySyntax(Thoughts("<think>", "</think>", hold_calls=True), TAGGED.calls)
    assert parse(inside, reply) == ("Hm.", "", [CUSCO])


def xml(**values):
    members = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function=tide>\n{members}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("port", text, text) for text in ("7", "null", '"a"', "\n  x\n", "a</parameter> b", "")),
        *(("note", text, text) for text in ("7", "[]", "'a'")),
        ("note", "null", None),
        ("days", "7", 7),
        ("days", "a week", "a week"),
        ("depth", "2", 2),
        ("depth", "1e999", "1e999"),
        ("kind", "1", "1"),
        ("metric", "True", True),
        ("where", "{'a': [None, 'it\\'s']}", {"a": [None, "it's"]}),
        ("unknown", "[1]", [1]),
        ("unknown", "NaN", "NaN"),
    ],
)
def test_unquoted_values_are_typed_by_the_schema(chat_format, key, text, value):
    assert parse(chat_format("xml").syntax, xml(**{key: text}))[2] == [("tide", {key: value})]


def test_a_value_may_lack_its_closing_tag(chat_format):
    reply = xml(port="Vigo", days=2).replace("</parameter>\n", "")
    assert parse(chat_format("xml").syntax, reply) == (
        "",
        "",
        [("tide", {"port": "Vigo", "days": 2})],
    )


def test_a_call_may_lack_its_outer_tag_or_its_id(chat_format):
    vigo, inner = ("tide", {"port": "Vigo"}), xml(port="Vigo").removeprefix("<tool_call>\n")
    syntax = chat_format("xml").syntax
    assert parse(syntax, f"Well.\n{inner}") == ("", "Well.", [vigo])
    one_block = f"<tool_call>\n{inner.removesuffix('</tool_call>')}{inner}"
    assert parse(syntax, one_block) == ("", "", [vigo, vigo])
    without_id = '[CALL]tide[ARGS]{"port": "Vigo"}'
    assert parse(chat_format("short_ids").syntax, without_id) == ("", "", [vigo])


def test_none_is_a_string_where_the_markup_or_the_schema_says_so(chat_format):
    syntax = chat_format("typed_attributes").syntax
    for value in ("None", "null", None):
        calls = [("tide", {"note": value})]
        assert parse(syntax, syntax.calls[0].write(calls))[2] == calls
    tools = ToolConfig([Tool("tide", parameters={"properties": {"a": {"enum": ["None", None]}}})])
    calls = parse(chat_format("xml").syntax, xml(a="None"), tools=tools)[2]
    assert calls == [("tide", {"a": "None"})]


def test_a_long_string_in_tags_streams(chat_format):
    parser = ReplyParser(chat_format("xml").syntax, TOOLS)
    [delta] = parser.push('<tool_call>\n<function=tide>\n<parameter=port>\nA "b"\nc')
    assert delta == ToolCallDelta(0, "tide", '{"port": "A \\"b\\"\\nc')


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.weather json",
        "<|channel|>analysis to=functions.weather",
        " to=functions.weather<|channel|>commentary <|constrain|>json",
    ],
)
@pytest.mark.parametrize("constrained", [False, True])
def test_each_order_of_a_channels_header_is_read(header, constrained):
    following = "<|end|><|start|>assistant"
    reply = f"<|channel|>analysis<|message|>Hm.{following}"
    reply += (
        f'<|channel|>commentary<|message|>Wait.{following}{header}<|message|>{{"city": "Cusco"}}'
    )
    assert parse(conventions.HARMONY, reply, constrained=constrained) == ("Hm.", "Wait.", [CUSCO])


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_reply_that_the_limit_cuts_anywhere_leaves_no_markup(chat_format, template):
    syntax, vigo = chat_format(template).syntax, ("tide", {"port": "Vigo", "days": 2})
    first, both = (syntax.calls[0].write([vigo] * count) for count in (1, 2))
    for length in range(len(first) - len(syntax.calls[0].closing) + 1, len(both)):
        _, content, calls = parse(syntax, both[:length], cut=True)
        assert content == ""
        assert calls[0] == vigo or json.dumps(vigo[1]).startswith(calls[0][1])
        for _, arguments in calls[1:]:  # An unfinished call must not look whole.
            assert arguments == vigo[1] or json.dumps(vigo[1]).startswith(arguments)


@pytest.mark.parametrize("text", ["a <", '{"name": "Ana", "age', "<thi"])
def test_cut_text_that_only_resembles_markup_is_kept(text):
    assert parse(THINKING, text, cut=True) == ("", text, [])


@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=40)
@given(data=st.data())
def test_any_jumble_of_markup_parses_alike_whole_and_streamed(chat_format, template, data):
    syntax = chat_format(template).syntax
    call = syntax.calls[0].write([("tide", {"port": "a", "days": 1})])
    pieces = [*syntax.markup(), call, "tide", " ", "\n", "{", '"', "<", "x", "\\"]
    starts = st.builds(lambda n: call[:n], st.integers(0, len(call)))
    text = "".join(data.draw(st.lists(st.sampled_from(pieces) | starts, max_size=8)))
    start = data.draw(
        st.sampled_from(["undecided", "thinking"] if syntax.thoughts else ["undecided"])
    )
    calls = parse(syntax, text, start, cut=data.draw(st.booleans()))[2]
    assert {name for name, _ in calls} <= {"tide"}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("a'\"\\\n\x07é:,{"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a'="), inner, max_size=3),
    max_leaves=8,
)


@given(value=JSON)
def test_a_literal_is_read_as_python_or_json_writes_it(value):
    assert parse_literal(repr(value)) == parse_literal(json.dumps(value)) == value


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
        parser = ReplyParser(THINKING, TOOLS)
        parser.push(before + unit * length)
        # The least of a few, as a list that grows is copied now and then.
        return min(work_of(lambda: parser.push(unit)) for _ in range(3))

    assert work(5000) < 1.2 * work(10)
    ending = f'{unit * 50}{{"name": "unknown"}}'
    assert parse(THINKING, before + ending)[1].endswith(ending.lstrip("; "))


@pytest.mark.parametrize(
    ("template", "before", "unit"),
    [
        ("json_in_tags", OPENED, "🦙"),
        ("json_in_tags", "", '<tool_call>{"'),
        ("pythonic", "", "<|calls|>[tide("),
        ("xml", "<tool_call><function=tide><parameter=port>", "\n"),
    ],
)
def test_a_long_reply_in_one_push_costs_its_length(chat_format, template, before, unit):
    syntax = chat_format(template).syntax

    def work(count):
        return work_of(lambda: ReplyParser(syntax, TOOLS).finish(before + unit * count))

    assert work(160) < 4.4 * work(40)
