"""Grammars that a request spells out: GBNF, Lark, or a list of choices.

The text is taken apart and written anew, so that llguidance sees only what is known to be safe:
nothing that names a token, sets an option, or closes the grammar that it is nested in.
"""

import contextlib
import graphlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from arriero.engine.grammar import MAX_GRAMMAR_BYTES, Grammar, json_rule, nested
from arriero.engine.json_schema import enforceable
from arriero.errors import RequestError

MAX_RULES = 1000

_COUNT = r"\{ *(?:[0-9]+ *(?:, *[0-9]* *)?|, *[0-9]+ *)\}"
_GBNF = re.compile(
    rf"""(?P<skip>\s+|\#[^\n]*) | (?P<head>[\w-]+)\s*::= | (?P<name>[\w-]+)
    | "(?P<text>(?:\\.|[^"\\])*)" | \[(?P<set>(?:\\.|[^\]\\])+)\] | (?P<any>\.)
    | (?P<operator>[()|*+?]|{_COUNT.replace(" ", "[ ]")})""",
    re.VERBOSE | re.ASCII,
)
_LARK = re.compile(
    rf"""(?P<skip>[ \t]+|(?:\#|//)[^\n]*) | (?P<options>%llguidance\s*\{{\s*\}}) | (?P<json>%json\s*)
    | %(?:import|ignore)\b | "(?:\\.|[^"\\\n])*"i? | /(?:\\.|[^/\\])+/[imslux]*
    | (?P<head>(?<![^\s])[?!]{{1,2}}(?=\w)) | \w[\w-]* | ~[ ]*[0-9]+ | {_COUNT.replace(" ", "[ ]")}
    | -> | \.\. | :(?!:) | [\n()\[\]|*+?.,&]""",
    re.VERBOSE | re.ASCII,
)
_STARTS_AS_GBNF = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]++\s*::=")
_GBNF_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.S)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def from_choices(choices: Sequence[str], param: str) -> Grammar:
    # One terminal, as the parser's cost grows with the square of a rule's alternatives.
    return Grammar(nested(f"start: CHOICE\nCHOICE: {'|'.join(map(_literal, choices))}"), param)


def from_text(text: str, param: str) -> Grammar:
    """GBNF if its first rule has `::=`, and otherwise Lark."""
    if len(text) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{param} is over {MAX_GRAMMAR_BYTES} bytes.", param)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    schemas: list[Any] = []
    try:
        source = _gbnf(text) if _STARTS_AS_GBNF.match(text) else _lark(text, param, schemas)
    except ValueError as error:
        raise RequestError(f"{param} cannot be used: {error}.", param) from None
    return Grammar(nested(source), param, schemas=tuple(schemas))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _next_token(syntax: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    if token := syntax.match(text, position):
        return token
    line, rest = text.count("\n", 0, position) + 1, text[position : position + 20].split("\n")[0]
    if rest.startswith(("<", "!<")):
        raise ValueError(f"line {line} names a token, {rest!r}; write text in quotes")
    language = "GBNF" if syntax is _GBNF else "Lark"
    raise ValueError(f"line {line} has {rest!r}, which is not supported in {language}; rewrite it")


def _check_count(rules: int) -> None:
    if rules > MAX_RULES:
        raise ValueError(f"it has {rules} rules; keep them within {MAX_RULES}")


def _lark(text: str, param: str, schemas: list[Any]) -> str:
    """Adds the grammar's JSON Schemas to `schemas`."""
    parts, position = [], 0
    while position < len(text):
        token = _next_token(_LARK, text, position)
        position = token.end()
        if token.lastgroup == "json":
            try:
                schema, position = json.JSONDecoder().raw_decode(text, position)
            except (ValueError, RecursionError):
                raise ValueError("what follows %json is not valid JSON") from None
            schemas.append(enforceable(schema, strict=False, param=param, subject=param))
            parts.append(json_rule(schemas[-1], param))
        elif token.lastgroup is None:  # A rule's ? and ! only shape Lark's parse tree.
            parts.append(token[0])
    _check_count(parts.count(":"))
    if "start" not in parts:
        raise ValueError("it has no first rule; add `root ::=` in GBNF, or `start:` in Lark")
    return " ".join(parts)


def _gbnf(text: str) -> str:
    """llguidance's own converter misreads escapes, and takes quadratic time."""
    rules: dict[str, list[re.Match[str]]] = {}
    body: list[re.Match[str]] = []
    position = 0
    while position < len(text):
        token = _next_token(_GBNF, text, position)
        position = token.end()
        if token["head"]:
            body = rules[token["head"]] = []
        elif not token["skip"]:
            body.append(token)
    _check_count(len(rules))
    uses = {name: [t["name"] for t in body if t["name"]] for name, body in rules.items()}
    for name in ("root", *(name for names in uses.values() for name in names)):
        if name not in rules:
            raise ValueError(f"it has no rule {name[:40]}; define it")
    # A rule without recursion becomes a terminal, which the lexer matches far faster.
    regular = set(_without_recursion(uses))
    names = {name: f"{'R' if name in regular else 'r'}{n}" for n, name in enumerate(rules)}
    lines = (
        f"{names[name]}: {' '.join(_lark_token(token, names) for token in body)}"
        for name, body in rules.items()
    )
    return "\n".join((f"start: {names['root']}", *lines))


def _without_recursion(uses: dict[str, list[str]]) -> Iterator[str]:
    order = graphlib.TopologicalSorter(uses)
    with contextlib.suppress(graphlib.CycleError):  # It still gives what reaches no cycle.
        order.prepare()
    while ready := order.get_ready():
        yield from ready
        order.done(*ready)


def _lark_token(token: re.Match[str], names: dict[str, str]) -> str:
    match token.lastgroup:
        case "name":
            return names[token[0]]
        case "any":
            return "/(?s:.)/"
        case "text":
            return _literal("".join(map(_character, _GBNF_CHARACTER.findall(token["text"]))))
        case "set":
            return _character_set(token["set"])
    return token[0]


def _character(written: str) -> str:
    if len(written) <= 2:
        return _CONTROLS.get(written[1:], written[-1])
    code = int(written[2:], 16)
    if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise ValueError(f"{written} is not a character; give a Unicode code point")
    return chr(code)


def _character_set(body: str) -> str:
    rest, parts = _GBNF_CHARACTER.findall(body.removeprefix("^"))[::-1], []
    while rest:
        ends = [rest.pop()]
        if len(rest) > 1 and rest[-1] == "-":
            rest.pop()
            ends.append(rest.pop())
        parts.append("-".join(rf"\x{{{ord(_character(end)):x}}}" for end in ends))
    if not parts:
        return "/(?s:.)/"
    return f"/[{'^' * body.startswith('^')}{''.join(parts)}]/"
