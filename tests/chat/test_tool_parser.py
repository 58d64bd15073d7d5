"""The tool-call parser, on whole replies and on streams."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arriero.chat.tool_parser import ToolCallParser, create_parser
from arriero.chat.tools import Tool, ToolConfig
from tests.support.tool_calls import BARE, CUSCO, IN_TAGS
from tests.support.work import work_of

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
def test_parsing_does_not_depend_on_the_chunks(reply, content, calls, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(reply)), max_size=6)))
    parser, shown, found = ToolCallParser({"weather", "time"}), "", {}
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        text, deltas = parser.push(reply[start:end], final=end is None)
        shown += text
        for delta in deltas:
            found.setdefault(delta.index, [delta.name, ""])[1] += delta.arguments
    assert (shown, [(name, json.loads(text)) for name, text in found.values()]) == (content, calls)


@pytest.mark.parametrize(("reply", "content", "calls"), REPLIES)
def test_a_whole_reply_parses_as_a_stream_does(reply, content, calls):
    text, deltas = ToolCallParser({"weather", "time"}, stream=False).push(reply, final=True)
    assert (text, [(d.name, json.loads(d.arguments)) for d in deltas]) == (content, calls)


@pytest.mark.parametrize("config", [ToolConfig(), ToolConfig([Tool("weather")], "none")])
def test_there_is_no_parser_when_no_tool_is_offered(config):
    assert create_parser(config, "tagged", constrained=False, stream=True) is None


@pytest.mark.parametrize(
    ("style", "own", "other"),
    [("llama", BARE, IN_TAGS), ("tagged", IN_TAGS, BARE), ("prompted", IN_TAGS, BARE)],
)
def test_under_a_grammar_only_the_styles_own_format_is_a_call(style, own, other):
    def calls(reply, constrained):
        config = ToolConfig([Tool("weather")])
        parser = create_parser(config, style, constrained=constrained, stream=False)
        return len(parser.push(reply, final=True)[1])

    assert (calls(own, constrained=True), calls(other, constrained=True)) == (1, 0)
    assert (calls(own, constrained=False), calls(other, constrained=False)) == (1, 1)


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
