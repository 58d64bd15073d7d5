"""Builds the grammar of a whole reply: free thoughts, then valid calls or a valid answer."""

import json
from collections.abc import Sequence

from arriero.chat.argument_grammar import ArgumentGrammar
from arriero.chat.lark import ANY, BOUNDED_SPACE, GAP, Rules, escaped, literal, pattern
from arriero.chat.markup import words
from arriero.chat.syntax import (
    CallSyntax,
    Envelope,
    JsonArguments,
    ReplySyntax,
    Start,
)
from arriero.chat.tools import NamedTool, Tool, ToolConfig
from arriero.engine.grammar import Grammar
from arriero.errors import RequestError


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
    # Before free text, a model may open again the thoughts that the prompt has closed.
    past_thoughts = start == "continuing" or (start == "answering" and (answer or config.is_forced))
    thoughts = None if past_thoughts else syntax.thoughts
    if answer and not (tools or thoughts or syntax.content_openings):
        return answer

    rules, several = Rules(), config.parallel_calls and not isinstance(choice, NamedTool)
    builder = _Builder(rules, tools, several)
    opening = thoughts.opening if thoughts and start != "thinking" else ""
    if config.is_forced:
        body = builder.calls(syntax.calls[0])
    elif answer:
        rules.schemas += answer.schemas
        openings = " | ".join(map(literal, syntax.content_openings))
        body = (f"({openings})? {GAP} " if openings else "") + rules.add(answer.start)
        body += f" | {builder.calls(syntax.calls[0])}" if tools else ""
    else:
        body = builder.text_or_calls(syntax.calls, not_after=[pattern(opening)] if opening else [])
    if thoughts:
        opened = pattern(opening, BOUNDED_SPACE)
        thought = rules.add(f"/{opened}{ANY}{pattern(thoughts.closing)}/", lazy=True)
        body = f"({thought} {GAP}){'?' if opened else ''} ({body})"
    param = "tools" if tools or not answer else answer.param
    return Grammar(body, param, tuple(rules.lines), tuple(rules.schemas), markers)


class _Builder:
    """Each method returns a Lark expression, and adds the rules that it needs."""

    def __init__(self, rules: Rules, tools: Sequence[Tool], several: bool) -> None:
        self._rules = rules
        self._tools = tools
        self._several = several
        self._arguments: dict[object, str] = {}

    def calls(self, syntax: CallSyntax) -> str:
        return f"{literal(syntax.opening)} {self._after_opening([syntax])}"

    def text_or_calls(self, syntaxes: Sequence[CallSyntax], not_after: list[str]) -> str:
        """Any text, but whatever the parser would take for a call's opening starts a valid call.

        The text may not begin with a pattern in `not_after`.
        """
        by_opening: dict[str, list[CallSyntax]] = {}
        for syntax in syntaxes:
            by_opening.setdefault(syntax.opening, []).append(syntax)
        leads = [self._lead_pattern(syntax) for syntax in syntaxes if syntax.leads]
        limit = "".join(f" & ~/{lead}{ANY}/" for lead in dict.fromkeys(not_after + leads))
        alternatives = ["TEXT?"]
        self._rules.lines.append(f"TEXT: /(?s:.+)/{limit}")
        for opening, group in by_opening.items():
            if group[0].leads:  # One lexeme, or TEXT would take the space and go on.
                head = f"/{BOUNDED_SPACE}{escaped(opening.lstrip())}/" if words(opening) else GAP
            else:
                head = self._rules.add(f"/{ANY}{pattern(opening)}/{limit}", lazy=True)
                head += f" {literal(opening[len(opening.rstrip()) :])}"
            alternatives.append(f"{head} {self._after_opening(group)}")
        return " | ".join(alternatives)

    def _lead_pattern(self, syntax: CallSyntax) -> str:
        if words(syntax.opening):
            return pattern(syntax.opening)
        if isinstance(syntax.body, Envelope):
            return pattern("{")
        heads = (pattern(f"{tool.name}{syntax.after_name}{{") for tool in self._tools)
        return f"({'|'.join(heads)})"

    def _after_opening(self, syntaxes: Sequence[CallSyntax]) -> str:
        alternatives = []
        for syntax in syntaxes:
            call = self._rules.add(" | ".join(self._call(syntax, tool) for tool in self._tools))
            separator = syntax.separator if self._several else None
            more = f" ({literal(separator)} {call})*" if separator else ""
            closings = dict.fromkeys(map(literal, (syntax.closing, syntax.closing.rstrip())))
            alternatives.append(f"{call}{more} ({' | '.join(closings)})")
        return f"({' | '.join(alternatives)})"

    def _call(self, syntax: CallSyntax, tool: Tool) -> str:
        body = syntax.body
        key = (tool.name, JsonArguments() if isinstance(body, Envelope) else body)
        if key not in self._arguments:
            self._arguments[key] = ArgumentGrammar(self._rules).of(tool, body)
        arguments = self._arguments[key]
        if not isinstance(body, Envelope):
            return f"{literal(tool.name + syntax.after_name)} {arguments}"
        # These match JSON's own lexemes. With one long literal, the lexer would commit to a call
        # at the first brace, and a JSON answer would be impossible.
        name_key, name, arguments_key = map(
            json.dumps, (body.name_key, tool.name, body.arguments_key)
        )
        head = " ".join(map(literal, ("{", name_key, ": ", name, ", ", arguments_key, ": ")))
        return f'{head} {arguments} "}}"'
