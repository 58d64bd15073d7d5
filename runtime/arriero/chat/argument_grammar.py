"""Builds the grammar of one call's arguments, in the form that the model writes them."""

from typing import Any

from arriero.chat.argument_types import Parameters
from arriero.chat.lark import ANY, Rules, escaped, literal
from arriero.chat.syntax import LiteralArguments, TaggedArguments
from arriero.chat.tools import Tool
from arriero.engine.grammar import json_rule
from arriero.engine.json_schema import enforceable
from arriero.errors import RequestError

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_TEXTS = {"type": "array", "items": {"type": "string"}}


class ArgumentGrammar:
    """Each method returns a Lark expression, and adds the rules that it needs."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def of(self, tool: Tool, body: object) -> str:
        given = {"type": "object"} | (tool.parameters or _NO_PARAMETERS)
        schema = enforceable(
            given, strict=tool.strict, param="tools", subject=f"the tool {tool.name}"
        )
        if not isinstance(body, TaggedArguments | LiteralArguments):
            self._rules.schemas.append(schema)
            return self._rules.add(json_rule(schema, "tools"))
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
        """The properties in a fixed order, as llguidance has them in JSON."""
        comma = literal(body.comma if isinstance(body, LiteralArguments) else "")
        required = enforced.required
        allowed = (key for key, schema in enforced.properties.items() if schema is not False)
        keys = list(dict.fromkeys([*allowed, *required]))
        self._rules.schemas.append({"required": keys})  # So that they count towards the limits.
        if not keys and not enforced.is_closed:
            member = self._rules.add(self._member(body, None, given, enforced))
            listing = f"({member} ({comma} {member})*)?"
        else:
            members = {
                key: self._rules.add(self._member(body, key, given, enforced)) for key in keys
            }
            # Gemma's template sorts them, so the model has learned that order.
            sorts = isinstance(body, LiteralArguments) and body.quote
            orders = [keys, sorted(keys, key=str.lower)] if sorts else [keys]
            listings = (
                self._in_order([(members[key], key in required) for key in order], comma)
                for order in orders
            )
            listing = " | ".join(dict.fromkeys(listings))
        brackets = body.brackets if isinstance(body, LiteralArguments) else ("", "")
        return self._rules.add(f"{literal(brackets[0])} ({listing}) {literal(brackets[1])}")

    def _in_order(self, members: list[tuple[str, bool]], comma: str) -> str:
        """Each member comes with whether it is required."""
        first = later = '""'  # The members from here on, with no comma before them and with one.
        for member, is_required in reversed(members):
            if is_required:
                first, later = f"{member} {later}", self._rules.add(f"{comma} {member} {later}")
            else:
                first = self._rules.add(f"{member} {later} | {first}")
                later = self._rules.add(f"({comma} {member})? {later}")
        return first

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
                return f"{literal(before_key)} /[A-Za-z_][A-Za-z0-9_]{{0,63}}/ {literal(before)}"
            return literal(before_key + key + before)

        key_or_any, end = key or "", quote + after
        null = f"{head(before_value)} {literal('null' + after)}"
        choices = given.choices(key_or_any)
        if end and choices:
            return " | ".join(
                null if value is None else f"{head(before_string)} {literal(value + end)}"
                for value in choices
            )
        if end and given.is_free_text(key_or_any):
            text = self._rules.add(f"/{ANY}{escaped(end.strip())}/", lazy=True)
            written = f"{head(before_string)} {text} {literal(end[len(end.rstrip()) :])}"
            is_distinct = before_string != before_value and "null" in given.types(key_or_any)
            return f"{written} | {null}" if is_distinct else written
        schema = enforced.schema_of(key_or_any)
        value = self._json(schema)
        if quote and schema == _TEXTS:  # Its strings may have the model's own quotes too.
            text = f"{literal(quote)} {self._rules.add(f'/{ANY}{escaped(quote)}/', lazy=True)}"
            value = f'({value} | "[" {text} ("," {text})* "]")'
        return f"{head(before_value)} {value} {literal(after)}"

    def _json(self, schema: Any) -> str:
        """Many arguments have the same schema, which is compiled and counted once."""
        count, name = len(self._rules.lines), self._rules.add(json_rule(schema, "tools"))
        if len(self._rules.lines) > count:
            self._rules.schemas.append(schema)
        return name
