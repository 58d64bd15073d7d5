"""Grammars that a request spells out: GBNF, Lark, or a list of choices.

The text is taken apart and written anew, so that llguidance sees only what is known to be safe:
nothing that names a token, sets an option, or closes the grammar that it is nested in.
"""

import contextlib
import graphlib
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from arriero.engine.grammar import Grammar, json_rule, nested
from arriero.engine.json_schema import MAX_GRAMMAR_BYTES, enforceable
from arriero.engine.schemas.probe import MAX_OPERATORS, operator_count
from arriero.errors import RequestError

MAX_RULES = 1000
MAX_PARTS = 4000  # Names, groups and repeats. One step of the parser may take their square.

_COUNT = r"\{ *(?:[0-9]+ *(?:, *[0-9]* *)?|, *[0-9]+ *)\}"
_GBNF = re.compile(
    rf"""(?P<skip>\s+|\#[^\n]*) | (?P<head>[\w-]+)\s*::= | (?P<name>[\w-]+)
    | "(?P<text>(?:\\.|[^"\\])*)" | \[(?P<set>(?:\\.|[^\]\\])+)\] | (?P<any>\.)
    | (?P<operator>[()|*+?]|{_COUNT.replace(" ", "[ ]")})""",
    re.VERBOSE | re.ASCII,
)
_LARK = re.compile(
    rf"""(?P<skip>[ \t]+|(?:\#|//)[^\n]*) | (?P<options>%llguidance\s*\{{\s*\}})
    | (?P<json>%json\s*) | %(?:import|ignore)\b | "(?:\\.|[^"\\\n])*"i? | /(?:\\.|[^/\\])+/[imslux]*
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


def _check_size(rules: int, parts: Iterable[str]) -> None:
    if rules > MAX_RULES:
        raise ValueError(f"it has {rules} rules; keep them within {MAX_RULES}")
    count = sum(part[0].isalnum() or part[0] in "_-[" or _own_size(part) for part in parts)
    if count > MAX_PARTS:
        raise ValueError(f"it has {count} names, groups and repeats; keep them within {MAX_PARTS}")


def _lark(text: str, param: str, schemas: list[Any]) -> str:
    """Adds the grammar's JSON Schemas to `schemas`."""
    parts, position = [], 0
    while position < len(text):
        token = _next_token(_LARK, text, position)
        position = token.end()
        if token.lastgroup == "json":
            try:
                schema, position = json.JSONDecoder().raw_decode(text, position)
                json.dumps(schema, ensure_ascii=False).encode()  # Fails on half a surrogate pair.
            except (ValueError, RecursionError):
                raise ValueError("what follows %json is not valid JSON") from None
            schemas.append(enforceable(schema, strict=False, param=param, subject=param))
            parts.append(json_rule(schemas[-1], param))
        elif token.lastgroup is None:  # A rule's ? and ! only shape Lark's parse tree.
            parts.append(token[0])
    _check_size(parts.count(":"), parts)
    _check_terminals(parts)
    if schemas and "%ignore" in parts:  # llguidance loses its place between the two.
        raise ValueError("%ignore does not work beside %json; write the spaces into the rules")
    if "start" not in parts:
        raise ValueError("it has no first rule; add `root ::=` in GBNF, or `start:` in Lark")
    return " ".join(parts)


def _check_terminals(parts: list[str]) -> None:
    rules: dict[str, list[str]] = {}
    body: list[str] = []
    for part, following in itertools.pairwise([*parts, ""]):
        if following == ":" or part == "%ignore":
            body = rules.setdefault(part, [])
        else:
            body.append(part)
    sizes = _sizes(rules)
    for name, body in rules.items():
        lexemes = map(_own_size, body)
        whole = sizes.get(name, 0) if name.isupper() or name in ("]", "%ignore") else 0
        if max(whole, *lexemes, 0) > MAX_OPERATORS:
            raise ValueError(
                f"a terminal has over {MAX_OPERATORS} groups, repeats and names once it is "
                "written out; make it a rule, with a name in lower case"
            )


def _own_size(part: str) -> int:
    return part == '""' if part.startswith(('"', "%")) else operator_count(part)


def _sizes(rules: dict[str, list[str]]) -> dict[str, int]:
    """For each rule that reaches no recursion, its operators and names once it is written out."""
    order = graphlib.TopologicalSorter({n: rules.keys() & body for n, body in rules.items()})
    with contextlib.suppress(graphlib.CycleError):  # It still gives what reaches no cycle.
        order.prepare()
    sizes: dict[str, int] = {}
    while ready := order.get_ready():
        for name in ready:
            sizes[name] = sum(1 + sizes[p] if p in sizes else _own_size(p) for p in rules[name])
        order.done(*ready)
    return sizes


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
    for name in ("root", *(token["name"] for body in rules.values() for token in body)):
        if name and name not in rules:
            raise ValueError(f"it has no rule {name[:40]}; define it")
    written = {name: list(map(_lark_token, body)) for name, body in rules.items()}
    _check_size(len(written), itertools.chain(*written.values()))
    terminals = _choose_terminals(written)
    names = {name: f"{'R' if name in terminals else 'r'}{n}" for n, name in enumerate(written)}
    lines = (
        f"{names[n]}: {' '.join(names.get(p, p) for p in body)}" for n, body in written.items()
    )
    return "\n".join((f"start: {names['root']}", *lines))


def _choose_terminals(rules: dict[str, list[str]]) -> set[str]:
    """The rules for the lexer, which is far faster than the parser. It may add some to `rules`.

    The lexer never gives text back. So below a recursive rule, a terminal must end plainly:
    one that ends in optional white space would swallow the line break that is to follow it.
    """
    regular = [name for name, size in _sizes(rules).items() if size <= MAX_OPERATORS]
    if "root" in regular:
        return set(regular)
    terminals: set[str] = set()
    for name in regular:  # Each comes after those that it uses.
        body, depth, end = rules[name], 0, 0
        for index, (part, following) in enumerate(itertools.pairwise([*body, ""])):
            depth += (part == "(") - (part == ")")
            if part in rules and part not in terminals:
                break
            if part == "|" and depth == 0:
                end = len(body) * all(p[0] in '"/|' or p in terminals for p in body)
                break
            if part[0] in '"/' and depth == 0 and not following.startswith(tuple("?*+{")):
                end = index + 1
        if end == len(body):
            terminals.add(name)
        elif end:
            head = f"{name} head"  # No name of the user's has a space.
            rules[head], rules[name] = body[:end], [head, *body[end:]]
            terminals.add(head)
    return terminals


def _lark_token(token: re.Match[str]) -> str:
    match token.lastgroup:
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
        parts.append("-".join(rf"\U{ord(_character(end)):08x}" for end in ends))
    if not parts:
        return "/(?s:.)/"
    return f"/[{'^' * body.startswith('^')}{''.join(parts)}]/"
