"""GBNF, Lark, choices and regular expressions from a request, and special tokens in a grammar."""

import pytest

from arriero.engine.grammar import Grammar
from arriero.engine.user_grammar import from_choices, from_text
from arriero.errors import RequestError
from tests.support.grammars import COMPILER, END, MARKER, RESERVED, allows, next_tokens

SUMS = r"""# A sum on each line.
root ::= (sum "\n")+
sum  ::= term ("+" ws term)*
term ::= number | quoted | "(" sum ")"
number ::= [0-9]+ ws
quoted ::= "'" [^']* "'" ws
ws ::= [ \n]*
"""
LIST = """
    ?start: item ("," item)~1..2  // Two or three.
    item: NUMBER | "<b>"i
    %import common.NUMBER
    %ignore " "
"""


def embedded(grammar):
    return Grammar('"!" | answer', "tools", (f"answer: {grammar.start}", 'item: "x"'))


@pytest.mark.parametrize(
    ("text", "valid", "invalid"),
    [
        ('root ::= "yes" | "no"', "no", "maybe"),
        ('\ufeffroot ::= a-b\r\n  | "c"\r\na-b ::= "a"{2,3}\r\n', "aaa", "a"),
        (r'root ::= "\u00e9\x41\"#" [\]^/-]+ [^a-c] .', 'éA"#]^/-d\n', 'éA"#]a\n'),
        ('root ::= many "x"\nmany ::= "x"+', "xx", "x"),
        ('root ::= "(" root ")" |', "(())", "(()"),
        (SUMS, "1 + (2+'a b')\n3\n", "1 +\n"),
        (LIST, "1.5, <B>", "1"),
        ('start: "=" %json {"type": "string", "format": "path"}', '="a"', "=1"),
    ],
)
def test_a_grammar_is_followed_alone_and_inside_another(text, valid, invalid):
    grammar = from_text(text, "grammar")
    for whole in (grammar, embedded(grammar)):
        assert (allows(whole, valid), allows(whole, invalid)) == (True, False)


def test_choices_are_plain_texts():
    choices = ["a", "ab", 'x|"y"\n', "🦙\x7f", "<reserved>", ""]
    grammar = embedded(from_choices(choices, "guided_choice"))
    assert [text for text in (*choices, "b", "x") if allows(grammar, text)] == choices
    assert not allows(grammar, [RESERVED])


DOUBLING = "start: A0\n" + "".join(f"A{n}: A{n + 1} A{n + 1}\n" for n in range(40)) + 'A40: "a"?'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start: <reserved>", "names a token"),
        ("root ::= <[258]>", "names a token"),
        ('start: A\nA: ~"a"', "not supported"),
        (r"start: /(?-u:\xFF).*/", "invalid UTF-8"),
        ('start: "a"\n}\nother: %lark {\nstart: "b"', "line 2"),
        ('%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "line 1"),
        ("start: a\na[temperature=9]: /a/", "line 2"),
        ("start: @other", "not supported"),
        ('start: %json {}\n%ignore " "', "%ignore"),
        ("start: %json {", "not valid JSON"),
        ('start: %json {"required": [' + ",".join(f'"{n}"' for n in range(1001)) + "]}", "1000"),
        ("root ::= missing", "no rule missing"),
        ('answer ::= "a"', "no rule root"),
        ("yes or no", "no first rule"),
        (r'root ::= "\ud800"', "not a character"),
        ('root ::= "a', "line 1"),
        ("root ::= " + "(" * 500 + '"a"' + ")" * 500, "deeply nested"),
        ("root ::= " + '"a"? ' * 4001, "within 4000"),
        ("".join(f'r{n} ::= "a"\n' for n in range(1000)) + "root ::= r0", "within 1000"),
        (DOUBLING, "make it a rule"),
        ("#" * 300_000, "bytes"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_grammar_is_refused_by_name(text, message):
    with pytest.raises(RequestError, match=f"^guided_grammar .*{message}"):
        COMPILER.compile(from_text(text, "guided_grammar"))


@pytest.mark.parametrize(("pattern", "message"), [("a\\", "backslash"), ("a?" * 2001, "within")])
def test_a_bad_regular_expression_is_refused(pattern, message):
    with pytest.raises(RequestError, match=message):
        Grammar.from_regex(pattern, "guided_regex")


def test_a_huge_fixed_text_is_not_spelt_out_ahead():
    for grammar in (
        from_text('root ::= "a"{1000000000}', "grammar"),
        from_text('start: a{1000000000}\na: "a"', "grammar"),
        Grammar.from_regex("(a{1000}){1000000}", "guided_regex"),
    ):
        assert next_tokens(COMPILER.compile(grammar)) == {ord("a")}


def test_only_a_grammars_own_markers_match_by_their_text():
    start = '"a[CALL]b"'
    assert allows(Grammar(start, "tools", markers=frozenset({MARKER})), [97, MARKER, 98])
    assert not allows(Grammar(start, "tools"), [97, MARKER, 98])
    assert allows(Grammar(start, "tools"), "a[CALL]b")
    anything = Grammar("/.+/", "tools", markers=frozenset({MARKER, END}))
    assert next_tokens(COMPILER.compile(anything)) & {END, MARKER, RESERVED} == {MARKER}
