"""The request field for structured output, in OpenAI's, TGI's and llama-server's formats."""

from typing import Any, Literal

import pydantic

from arriero.api.http.bodies import Body
from arriero.engine.grammar import Grammar
from arriero.errors import RequestError


class GrammarSpec(Body):
    type: Literal["text", "json_object", "json", "json_schema", "regex"]
    json_schema: dict[str, Any] | None = pydantic.Field(None, description="{name, schema}")
    value: Any = pydantic.Field(None, validation_alias=pydantic.AliasChoices("value", "schema"))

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
        schema = self.value
        if self.type == "json_schema":
            wrapper = self.json_schema or self.value
            if not isinstance(wrapper, dict) or "schema" not in wrapper:
                raise RequestError(f"{param}.json_schema.schema is missing; add it.", param)
            schema = wrapper["schema"]
        return Grammar.from_schema({"type": "object"} if schema is None else schema, param)
