"""Building blocks for models that the API server and the operator both enforce.

A rule is stated once, with its message. It becomes CEL in the CRD, so that `kubectl apply` refuses
a bad spec, and a pydantic check, for objects that were stored under an older CRD.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import pydantic
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, core_schema

from arriero_operator.objects.names import Json

VALIDATIONS = "x-kubernetes-validations"


@dataclass(frozen=True)
class Rule:
    """One condition, in CEL and in Python. Goes in `Annotated`, or in a model's `rules`."""

    cel: str
    holds: Callable[[Any], object]
    message: str
    tailored: tuple[str, Callable[[Any], str]] | None = None
    """A message made from the value, in CEL and in Python. It replaces `message`."""

    def check(self, value: object) -> object:
        if not self.holds(value):
            raise ValueError(self.tailored[1](value) if self.tailored else self.message)
        return value

    def add_to(self, schema: Json) -> Json:
        rule = {"rule": self.cel, "message": self.message}
        if self.tailored:
            rule["messageExpression"] = self.tailored[0]
        schema.setdefault(VALIDATIONS, []).append(rule)
        return schema

    def __get_pydantic_core_schema__(
        self, source: object, handler: pydantic.GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self.check, handler(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: pydantic.GetJsonSchemaHandler
    ) -> Json:
        return self.add_to(handler(schema))


# Patterns must mean the same to Python and to RE2, and hold no single quote.
def cel_matches(value: str, pattern: str) -> str:
    return f"{value}.matches(r'^(?:{pattern})$')"


def matching(pattern: str, message: str) -> Rule:
    return Rule(cel_matches("self", pattern), re.compile(pattern).fullmatch, message)


def not_matching(pattern: str, message: str) -> Rule:
    return Rule(
        f"!{cel_matches('self', pattern)}", lambda text: not re.fullmatch(pattern, text), message
    )


def keyed_by(field: str) -> Json:
    """Has server-side apply merge a list by this field, and the API server refuse duplicates."""
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [field]}


def _add_rules(schema: Json, model: type["Model"]) -> None:
    for rule in model.rules:
        rule.add_to(schema)


class Model(pydantic.BaseModel):
    """snake_case in Python, camelCase in Kubernetes. Docstrings become `kubectl explain`."""

    model_config = pydantic.ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        json_schema_extra=_add_rules,
    )

    rules: ClassVar[tuple[Rule, ...]] = ()

    @pydantic.model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            rule.check(self)
        return self

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)
