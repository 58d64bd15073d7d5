"""Reads a reply's calls in one of the syntaxes, and gives their arguments as JSON."""

import contextlib
import json
import re
import string
from collections.abc import Callable, Sequence

import pydantic_core

from arriero.chat.argument_types import Parameters
from arriero.chat.markup import words
from arriero.chat.parsing.literals import parse_literal
from arriero.chat.parsing.scanner import Reader, Scanner
from arriero.chat.parsing.tagged_arguments import TaggedArgumentsReader
from arriero.chat.parts import Part, ToolCallDelta
from arriero.chat.syntax import (
    CallSyntax,
    Envelope,
    JsonArguments,
    LiteralArguments,
    TaggedArguments,
)
from arriero.chat.tools import ToolConfig

_NAME_CHARACTERS = frozenset(string.ascii_letters + string.digits + "_.:/-")
_MAX_NAME_RUN = 256
_STRING_MEMBER = r'"\w+"\s*:\s*"[^"\\]*"\s*,\s*'


class _Nesting:
    """Follows JSON's brackets and strings, a character at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self._quoted = self._escaped = False

    def takes(self, character: str) -> bool:
        """False at the end, and at a tag outside a string: the model has left a bracket open."""
        if self._escaped:
            self._escaped = False
        elif self._quoted:
            self._quoted, self._escaped = character != '"', character == "\\"
        elif character == "<":
            return False
        elif character:
            self._quoted = character == '"'
            self.depth += (character in "{[") - (character in "}]")
        return bool(character)


class CallReader:
    """A call begins once its name is known to be a tool's. From then on it is never text."""

    def __init__(
        self, scanner: Scanner, tools: ToolConfig, constrained: bool, emit: Callable[[Part], None]
    ) -> None:
        self.count = 0
        self.has_cut_call = False
        """Whether the last call that was passed on is unfinished."""
        self.not_a_call_until = 0
        """The end of what only looked like a call. To read it again would be quadratic."""
        self._scanner = scanner
        self._schemas = {tool.name: tool.parameters for tool in tools.offered}
        self._parallel = tools.parallel_calls
        self._constrained = constrained
        self._emit_part = emit

    def read(self, syntaxes: Sequence[CallSyntax]) -> Reader[bool]:
        """Takes a run of calls and its closing markup, or else nothing."""
        for syntax in syntaxes:
            if (yield from self._call_after(syntax.opening, syntax)):
                while syntax.separator and (yield from self._call_after(syntax.separator, syntax)):
                    pass
                yield from self._scanner.skip_any_of(syntax.closing)
                if self._scanner.cut_short:
                    self._scanner.skip_rest()
                return True
        return False

    def _call_after(self, markup: str, syntax: CallSyntax) -> Reader[bool]:
        scanner, start = self._scanner, self._scanner.position
        if (yield from scanner.markup(markup)):
            yield from scanner.space()
            body = syntax.body
            reader = self._envelope(body) if isinstance(body, Envelope) else self._named(syntax)
            if (yield from reader):
                self.has_cut_call = scanner.cut_short and (self.count == 1 or self._parallel)
                return True
        scanner.position = start
        return False

    def _named(self, syntax: CallSyntax) -> Reader[bool]:
        scanner, start, body = self._scanner, self._scanner.position, syntax.body
        run = yield from scanner.span(_NAME_CHARACTERS, _MAX_NAME_RUN)
        # The markup after a name may start with a character that names have, as in "tide:0".
        for name in sorted(filter(run.startswith, self._schemas), key=len, reverse=True):
            scanner.position = start + len(name)
            if not (yield from scanner.markup(syntax.after_name)):
                continue
            if isinstance(body, JsonArguments) and (yield from scanner.sees(["{"])):
                yield from scanner.space()
                self._emit(name, "")
                yield from self._stream_json(_Nesting())
                return True
            if isinstance(body, LiteralArguments) and (yield from scanner.sees(body.brackets[0])):
                return (yield from self._literal(name, body))
            if isinstance(body, TaggedArguments) and (
                yield from scanner.sees([body.before_key, *words(syntax.closing)[:1]])
            ):
                self._emit(name, "")
                parameters = Parameters(self._schemas[name])
                yield from TaggedArgumentsReader(
                    scanner, body, syntax.closing, parameters, self._constrained, self._append
                ).read()
                return True
        return False

    def _envelope(self, envelope: Envelope) -> Reader[bool]:
        scanner, start, nesting = self._scanner, self._scanner.position, _Nesting()
        if (yield from scanner.peek()) != "{":
            return False
        seen_object = False
        while nesting.takes(character := (yield from scanner.peek())):
            if nesting.depth == 2 and character == "{" and not seen_object:
                # With the name first, as it nearly always is, the arguments can stream.
                seen_object = True
                if name := self._name_in_head(scanner.since(start), envelope):
                    self._emit(name, "")
                    yield from self._stream_json(_Nesting())
                    nesting.depth = 1
                    while nesting.depth and nesting.takes((yield from scanner.peek())):
                        scanner.position += 1
                    return True
            scanner.position += 1
            if not nesting.depth:
                break
        self.not_a_call_until = max(self.not_a_call_until, scanner.position)
        return self._whole_envelope(scanner.since(start), envelope)

    def _name_in_head(self, head: str, envelope: Envelope) -> str | None:
        found = re.fullmatch(
            rf'\{{\s*(?:{_STRING_MEMBER})?"(?:name|{envelope.name_key})"\s*:\s*"([^"\\]+)"\s*,\s*'
            rf'(?:{_STRING_MEMBER})?"(?:arguments|parameters|{envelope.arguments_key})"\s*:\s*',
            head,
        )
        return found[1] if found and found[1] in self._schemas else None

    def _whole_envelope(self, text: str, envelope: Envelope) -> bool:
        try:
            call = pydantic_core.from_json(text, allow_inf_nan=False)
        except ValueError:
            return False
        name = call.get(envelope.name_key, call.get("name"))
        given = (
            call[key] for key in (envelope.arguments_key, "arguments", "parameters") if key in call
        )
        arguments: object = next(given, {} if len(call) == 1 else None)
        if not isinstance(name, str) or name not in self._schemas or arguments is None:
            return False
        self._emit(name, arguments if isinstance(arguments, str) else _to_json(arguments))
        return True

    def _stream_json(self, nesting: _Nesting) -> Reader[None]:
        scanner = self._scanner
        while nesting.takes(character := (yield from scanner.peek())):
            scanner.position += 1
            self._append(character)
            if not nesting.depth:
                return

    def _literal(self, name: str, syntax: LiteralArguments) -> Reader[bool]:
        scanner, depth = self._scanner, 0
        yield from scanner.space()
        start, quotes = scanner.position, (syntax.quote or "'", '"')
        while character := (yield from scanner.peek()):
            for quote in quotes:
                if (yield from scanner.exactly(quote)):
                    yield from self._skip_string(quote, escapes=quote != syntax.quote)
                    break
            else:
                scanner.position += 1
                depth += (character in "{[(") - (character in "}])")
                if not depth:
                    break
        self.not_a_call_until = max(self.not_a_call_until, scanner.position)
        with contextlib.suppress(ValueError):
            if not depth:
                members = scanner.since(start)[1:-1]
                self._emit(name, _to_json(parse_literal(f"{{{members}}}", syntax.quote)))
                return True
        return False

    def _skip_string(self, quote: str, escapes: bool) -> Reader[None]:
        scanner = self._scanner
        while not (yield from scanner.exactly(quote)) and (
            character := (yield from scanner.peek())
        ):
            scanner.position += 1
            if escapes and character == "\\" and (yield from scanner.peek()):
                scanner.position += 1

    def _append(self, arguments: str) -> None:
        self._emit(None, arguments)

    def _emit(self, name: str | None, arguments: str) -> None:
        self.count += name is not None
        if self.count == 1 or self._parallel:
            self._emit_part(ToolCallDelta(self.count - 1, name, arguments))


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
