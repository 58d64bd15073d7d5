"""Reads arguments that are each in their own tags, and types their values by the tool's schema."""

import contextlib
import json
from collections.abc import Callable

from arriero.chat.argument_types import Parameters, json_type
from arriero.chat.markup import SPACE, words
from arriero.chat.parsing.literals import parse_literal
from arriero.chat.parsing.scanner import Reader, Scanner
from arriero.chat.syntax import TaggedArguments

_MAX_KEY = 256  # Characters.


class TaggedArgumentsReader:
    def __init__(
        self,
        scanner: Scanner,
        syntax: TaggedArguments,
        closing: str,
        parameters: Parameters,
        constrained: bool,
        emit: Callable[[str], None],
    ) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._closing = closing
        self._parameters = parameters
        self._constrained = constrained
        self._emit = emit

    def read(self) -> Reader[None]:
        """Emits a JSON object, which stays open if the reply is cut in it."""
        scanner, syntax, comma = self._scanner, self._syntax, ""
        self._emit("{")
        while key := (yield from self._key()):
            marked_string = yield from scanner.markup(syntax.before_string)
            if not (marked_string or (yield from scanner.markup(syntax.before_value))):
                return  # Left open, so that the client cannot take it for a whole call.
            if syntax.before_string.endswith("\n"):
                yield from scanner.exactly("\n")
            self._emit(f"{comma}{_to_json(key)}: ")
            comma = ", "
            types = self._parameters.types(key)
            says_string = marked_string and syntax.before_string != syntax.before_value
            if says_string and (not types or "string" in types):
                types = {"string"}
            if not (yield from self._value(key, types)):
                return
        if not scanner.cut_short:
            self._emit("}")

    def _key(self) -> Reader[str]:
        scanner = self._scanner
        if not (yield from scanner.markup(self._syntax.before_key)):
            return ""
        start, ends = scanner.position, ("", words(self._syntax.before_string)[0][0])
        while scanner.position - start < _MAX_KEY and (yield from scanner.peek()) not in ends:
            scanner.position += 1
        return scanner.since(start).strip()

    def _value(self, key: str, types: set[str]) -> Reader[bool]:
        parameters = self._parameters
        # A grammar can hold other values to their schemas only as JSON, strings included.
        quoted = self._constrained and not (parameters.is_free_text(key) or parameters.choices(key))
        if types == {"string"} and not quoted:
            self._emit('"')
            whole = yield from self._text(lambda text: self._emit(_to_json(text)[1:-1]))
            if whole:
                self._emit('"')
            return whole
        runs: list[str] = []
        whole = yield from self._text(runs.append)
        if whole:
            text = "".join(runs)
            is_listed = text in parameters.choices(key)
            self._emit(_to_json(text if is_listed else _typed(text, types, quoted)))
        return whole

    def _text(self, take: Callable[[str], None]) -> Reader[bool]:
        """Passes on a value's text, and takes the markup after it. False if it is cut short."""
        scanner, after = self._scanner, self._syntax.after_value
        newline = "\n" if after.startswith("\n") else ""
        stops = {"\n", words(after)[0][0]}
        while character := (yield from scanner.peek()):
            start = scanner.position
            if character in stops:
                yield from scanner.exactly(newline)
                if (yield from self._ends_value(on_new_line=scanner.position > start)):
                    return True
                if scanner.cut_short:
                    break
                scanner.position = start
            take(scanner.run(stops))
        return not scanner.cut

    def _ends_value(self, on_new_line: bool) -> Reader[bool]:
        scanner, syntax = self._scanner, self._syntax
        if (character := (yield from scanner.peek())) and character in SPACE:
            return False
        if (yield from scanner.markup(syntax.after_value)):
            # A value may itself hold that tag, as in a file that documents the format.
            followers = [syntax.before_key, *words(self._closing)]
            return (yield from scanner.sees(followers)) or (yield from scanner.at_end())
        if self._constrained or not on_new_line:
            return False
        # Models forget the tag now and then.
        if not (yield from scanner.sees([syntax.before_key])):
            return (yield from scanner.sees([self._closing]))
        keys = (syntax.before_key + k + syntax.before_string for k in self._parameters.properties)
        return (yield from scanner.sees(keys))


def _typed(text: str, types: set[str], quoted: bool) -> object:
    with contextlib.suppress(ValueError):
        value = parse_literal(text)
        if isinstance(value, str):
            return value if quoted else text
        if quoted or json_type(value) in types or "string" not in types:
            return value
    return text


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
