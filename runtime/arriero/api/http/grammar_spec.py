"""The request fields for structured output: OpenAI's, TGI's, vLLM's and llama-server's."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from arriero.api.http.bodies import Body, max_items
from arriero.engine import user_grammar
from arriero.engine.grammar import Grammar
from arriero.errors import RequestError

MAX_CHOICES = 10_000

_Choices = Annotated[list[str], max_items(MAX_CHOICES), pydantic.Field(min_length=1)]
_ANY_OBJECT = {"type": "object"}


class GrammarSpec(Body):
    type: Literal["text", "json_object", "json", "json_schema", "regex"]
    json_schema: dict[str, Any] | None = pydantic.Field(None, description="{name, schema, strict}")
    value: Any = pydantic.Field(None, validation_alias=pydantic.AliasChoices("value", "schema"))

    @property
    def is_plain(self) -> bool:
        return self.type == "text" and self.json_schema is None and self.value is None

    def grammar(self, param: str) -> Grammar | None:
        if self.json_schema is not None and self.type != "json_schema":
            raise RequestError(
                f"{param}.json_schema has no effect with type {self.type}; use type json_schema.",
                param,
            )
        if self.type == "text":
            if self.value is not None:
                raise RequestError(
                    f"A schema in {param} has no effect with type text; use type json_object.",
                    param,
                )
            return None
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise RequestError(f"{param}.value must be a regular expression.", param)
            return Grammar.from_regex(self.value, param)
        schema, strict = (
            self._unwrapped(param) if self.type == "json_schema" else (self.value, False)
        )
        return Grammar.from_schema(_ANY_OBJECT if schema is None else schema, param, strict)

    def _unwrapped(self, param: str) -> tuple[Any, bool]:
        wrapper = self.value if self.json_schema is None else self.json_schema
        # The schema is optional, but one that stands in the wrapper's place must not be ignored.
        if not isinstance(wrapper, dict) or (
            "schema" not in wrapper and wrapper.keys() - {"name", "description", "strict"}
        ):
            raise RequestError(
                f"{param}.json_schema.schema is missing; put the schema there.", param
            )
        if not isinstance(strict := wrapper.get("strict"), bool | None):
            raise RequestError(f"{param}.json_schema.strict must be true or false.", param)
        return wrapper.get("schema"), bool(strict)


class StructuredOutputs(Body):
    """vLLM's field. Give one of its keys."""

    ignored_defaults: ClassVar = {
        "disable_any_whitespace": ...,  # JSON never has free whitespace here.
        "disable_fallback": ...,
        "disable_additional_properties": False,
    }

    json_schema: Any = pydantic.Field(None, alias="json", description="A JSON Schema, or its text")
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = pydantic.Field(None, description="GBNF or Lark")
    json_object: bool = False


class StructuredOptions(Body):
    """Each server's ways to constrain an answer. A request may use one."""

    ignored_defaults: ClassVar = {"guided_decoding_backend": ...}

    response_format: GrammarSpec = GrammarSpec(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Any = pydantic.Field(None, description="A JSON Schema, or its text")
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = pydantic.Field(None, description="GBNF or Lark")
    grammar: str | None = pydantic.Field(None, description="GBNF or Lark")
    json_schema: Any = pydantic.Field(None, description="A JSON Schema, or its text")

    def answer_builder(self) -> Callable[[], Grammar | None] | None:
        """What builds the answer's grammar, if one is asked for. That may take seconds."""
        outputs, spec = self.structured_outputs, self.response_format
        any_object = _ANY_OBJECT if outputs.json_object else None
        ways: dict[str, tuple[Any, Callable[[Any, str], Grammar | None]]] = {
            "response_format": (None if spec.is_plain else spec, GrammarSpec.grammar),
            "structured_outputs.json": (outputs.json_schema, Grammar.from_schema),
            "structured_outputs.regex": (outputs.regex, Grammar.from_regex),
            "structured_outputs.choice": (outputs.choice, user_grammar.from_choices),
            "structured_outputs.grammar": (outputs.grammar, user_grammar.from_text),
            "structured_outputs.json_object": (any_object, Grammar.from_schema),
            "guided_json": (self.guided_json, Grammar.from_schema),
            "guided_regex": (self.guided_regex, Grammar.from_regex),
            "guided_choice": (self.guided_choice, user_grammar.from_choices),
            "guided_grammar": (self.guided_grammar, user_grammar.from_text),
            "grammar": (self.grammar, user_grammar.from_text),
            "json_schema": (self.json_schema, Grammar.from_schema),
        }
        # Clients of llama-server send an empty text for none.
        given = [param for param, (value, _) in ways.items() if value not in (None, "")]
        if not given:
            return None
        if len(given) > 1:
            raise RequestError(
                f"{given[0]} and {given[1]} both constrain the answer; give only one.", given[1]
            )
        value, build = ways[given[0]]
        return partial(build, value, given[0])
