"""Builds the grammar of a whole reply: free thoughts, then valid calls or a valid answer."""

import json
import re
from collections.abc import Sequence
from typing import Any

from arriero.chat.argument_types import Parameters
from arriero.chat.markup import SLOT, words
from arriero.chat.syntax import (
    CallSyntax,
    Envelope,
    JsonArguments,
    LiteralArguments,
    ReplySyntax,
    Start,
    TaggedArguments,
)
from arriero.chat.tools import NamedTool, Tool, ToolConfig
from arriero.engine.grammar import Grammar, json_rule
from arriero.engine.json_schema import enforceable
from arriero.errors import RequestError

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY, _SPACE = "(?s:.*)", r"[ \t\r\n]*"
_BOUNDED_SPACE = r"[ \n]{0,4}"  # Or a model could pad its reply until the token limit.
_GAP = f"/{_BOUNDED_SPACE}/"
_ID = "/[A-Za-z0-9]{1,16}/"


def build_grammar(
    config: ToolConfig,
    syntax: ReplySyntax,
    answer: Grammar | None = None,
    start: Start = "undecided",
    markers: frozenset[int] = frozenset(),
) -> Grammar | None:
    """Returns None if the reply is unconstrained.

    `answer` is the grammar of a reply that calls no tool. Calls are constrained if one is forced,
    if a tool is strict, or if there is an `answer`.
    """
    tools, choice = config.offered, config.choice
    if isinstance(choice, NamedTool):
        tools = [tool for tool in tools if tool.name == choice.name]
    if config.is_forced and not tools:
        raise RequestError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    if not (answer or config.is_constrained):
        return None
    thoughts = syntax.thoughts if start in ("undecided", "thinking") else None
    if answer and not (tools or thoughts or syntax.content_openings):
        return answer

    builder = _Builder(tools, several=config.parallel_calls and not isinstance(choice, NamedTool))
    opened = _pattern(thoughts.opening) if thoughts and start == "undecided" else ""
    if config.is_forced:
        body = builder.calls(syntax.calls[0])
    elif answer:
        builder.schemas += answer.schemas
        openings = " | ".join(map(_literal, syntax.content_openings))
        body = (f"({openings})? {_GAP} " if openings else "") + builder.rule(answer.start)
        body += f" | {builder.calls(syntax.calls[0])}" if tools else ""
    else:
        body = builder.text_or_calls(syntax.calls, not_after=[opened] if opened else [])
    if thoughts:
        thought = builder.rule(f"/{opened}{_ANY}{_pattern(thoughts.closing)}/", lazy=True)
        body = f"({thought} {_GAP}){'?' if opened else ''} ({body})"
    param = "tools" if tools or not answer else answer.param
    return Grammar(body, param, tuple(builder.rules), tuple(builder.schemas), markers)


class _Builder:
    """Each method returns a Lark expression, and adds the rules that it needs."""

    def __init__(self, tools: Sequence[Tool], several: bool) -> None:
        self.rules: list[str] = []
        self.schemas: list[Any] = []
        self._tools = tools
        self._several = several
        self._names: dict[str, str] = {}
        self._arguments: dict[object, str] = {}

    def rule(self, expression: str, lazy: bool = False) -> str:
        """A lazy rule is one lexeme, which ends as soon as it matches."""
        definition = f"{'[lazy]' * lazy}: {expression}"
        if definition not in self._names:
            self._names[definition] = name = f"rule_{len(self._names)}"
            self.rules.append(name + definition)
        return self._names[definition]

    def calls(self, syntax: CallSyntax) -> str:
        return f"{_literal(syntax.opening)} {self._after_opening([syntax])}"

    def text_or_calls(self, syntaxes: Sequence[CallSyntax], not_after: list[str]) -> str:
        """Any text, but whatever the parser would take for a call's opening starts a valid call.

        The text may not begin with a pattern in `not_after`.
        """
        by_opening: dict[str, list[CallSyntax]] = {}
        for syntax in syntaxes:
            by_opening.setdefault(syntax.opening, []).append(syntax)
        leads = [self._lead_pattern(syntax) for syntax in syntaxes if syntax.leads]
        limit = "".join(f" & ~/{pattern}{_ANY}/" for pattern in dict.fromkeys(not_after + leads))
        alternatives = ["TEXT?"]
        self.rules.append(f"TEXT: /(?s:.+)/{limit}")
        for opening, group in by_opening.items():
            if group[0].leads:  # One lexeme, or TEXT would take the space and go on.
                head = f"/{_BOUNDED_SPACE}{_escaped(opening.lstrip())}/" if words(opening) else _GAP
            else:
                head = self.rule(f"/{_ANY}{_pattern(opening)}/{limit}", lazy=True)
                head += f" {_literal(opening[len(opening.rstrip()) :])}"
            alternatives.append(f"{head} {self._after_opening(group)}")
        return " | ".join(alternatives)

    def _lead_pattern(self, syntax: CallSyntax) -> str:
        if words(syntax.opening):
            return _pattern(syntax.opening)
        if isinstance(syntax.body, Envelope):
            return _pattern("{")
        heads = (_pattern(f"{tool.name}{syntax.after_name}{{") for tool in self._tools)
        return f"({'|'.join(heads)})"

    def _after_opening(self, syntaxes: Sequence[CallSyntax]) -> str:
        alternatives = []
        for syntax in syntaxes:
            call = self.rule(" | ".join(self._call(syntax, tool) for tool in self._tools))
            separator = syntax.separator if self._several else None
            more = f" ({_literal(separator)} {call})*" if separator else ""
            closings = dict.fromkeys(map(_literal, (syntax.closing, syntax.closing.rstrip())))
            alternatives.append(f"{call}{more} ({' | '.join(closings)})")
        return f"({' | '.join(alternatives)})"

    def _call(self, syntax: CallSyntax, tool: Tool) -> str:
        body = syntax.body
        key = (tool.name, JsonArguments() if isinstance(body, Envelope) else body)
        if key not in self._arguments:
            self._arguments[key] = self._arguments_of(tool, body)
        arguments = self._arguments[key]
        if not isinstance(body, Envelope):
            return f"{_literal(tool.name + syntax.after_name)} {arguments}"
        # These match JSON's own lexemes. With one long literal, the lexer would commit to a call
        # at the first brace, and a JSON answer would be impossible.
        name_key, name, arguments_key = map(
            json.dumps, (body.name_key, tool.name, body.arguments_key)
        )
        head = " ".join(map(_literal, ("{", name_key, ": ", name, ", ", arguments_key, ": ")))
        return f'{head} {arguments} "}}"'

    def _arguments_of(self, tool: Tool, body: object) -> str:
        given = {"type": "object"} | (tool.parameters or _NO_PARAMETERS)
        schema = enforceable(
            given, strict=tool.strict, param="tools", subject=f"the tool {tool.name}"
        )
        if not isinstance(body, TaggedArguments | LiteralArguments):
            self.schemas.append(schema)
            return self.rule(json_rule(schema, "tools"))
        parameters = Parameters(schema)
        if tool.strict and parameters.is_union:
            raise RequestError(
                f"The tool {tool.name} has anyOf or oneOf at its top, which this model's call "
                "format cannot be held to; move it into a property, or leave out strict.",
                "tools",
            )
        # The parser reads the schema as it was given, so that one decides how a value is written.
        return self._members(body, Parameters(given), parameters)

    def _members(
        self, body: TaggedArguments | LiteralArguments, given: Parameters, enforced: Parameters
    ) -> str:
        """The properties in their order, as llguidance has them in JSON."""
        comma = _literal(body.comma if isinstance(body, LiteralArguments) else "")
        required = enforced.required
        allowed = (key for key, schema in enforced.properties.items() if schema is not False)
        keys = list(dict.fromkeys([*allowed, *required]))
        self.schemas.append({"required": keys})  # So that they count towards the limits.
        first = later = '""'  # The members from here on, with no comma before them and with one.
        if not keys and not enforced.is_closed:
            member = self.rule(self._member(body, None, given, enforced))
            first = f"({member} ({comma} {member})*)?"
        for key in reversed(keys):
            member = self.rule(self._member(body, key, given, enforced))
            if key in required:
                first, later = f"{member} {later}", self.rule(f"{comma} {member} {later}")
            else:
                first = self.rule(f"{member} {later} | {first}")
                later = self.rule(f"({comma} {member})? {later}")
        brackets = body.brackets if isinstance(body, LiteralArguments) else ("", "")
        return self.rule(f"{_literal(brackets[0])} {first} {_literal(brackets[1])}")

    def _member(
        self,
        body: TaggedArguments | LiteralArguments,
        key: str | None,
        given: Parameters,
        enforced: Parameters,
    ) -> str:
        """One argument. With no `key`, it is any argument."""
        if isinstance(body, TaggedArguments):
            before_key, quote = body.before_key, ""
            before_string, before_value, after = (
                body.before_string,
                body.before_value,
                body.after_value,
            )
        else:
            before_key, quote, after = "", body.quote or "", ""
            before_string, before_value = body.assignment + quote, body.assignment

        def head(before: str) -> str:
            if key is None:
                return f"{_literal(before_key)} /[A-Za-z_][A-Za-z0-9_]{{0,63}}/ {_literal(before)}"
            return _literal(before_key + key + before)

        key_or_any, end = key or "", quote + after
        null = f"{head(before_value)} {_literal('null' + after)}"
        choices = given.choices(key_or_any)
        if end and choices:
            return " | ".join(
                null if value is None else f"{head(before_string)} {_literal(value + end)}"
                for value in choices
            )
        if end and given.is_free_text(key_or_any):
            text = self.rule(f"/{_ANY}{_escaped(end.strip())}/", lazy=True)
            written = f"{head(before_string)} {text} {_literal(end[len(end.rstrip()) :])}"
            is_distinct = before_string != before_value and "null" in given.types(key_or_any)
            return f"{written} | {null}" if is_distinct else written
        return (
            f"{head(before_value)} {self._json(enforced.schema_of(key_or_any))} {_literal(after)}"
        )

    def _json(self, schema: Any) -> str:
        """Many arguments have the same schema, which is compiled and counted once."""
        count, name = len(self.rules), self.rule(json_rule(schema, "tools"))
        if len(self.rules) > count:
            self.schemas.append(schema)
        return name


def _literal(markup: str) -> str:
    return f" {_ID} ".join(json.dumps(text, ensure_ascii=False) for text in markup.split(SLOT))


def _pattern(markup: str) -> str:
    """A regular expression for whatever the parser takes for this markup."""
    return "".join(_SPACE + _escaped(word) for word in words(markup))


def _escaped(text: str) -> str:
    return re.sub(r"[^\w]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)
