"""Reads JSON bodies into typed models, whatever their Content-Type says."""

import codecs
import functools
import logging
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic
import pydantic_core
from starlette.exceptions import HTTPException

from arriero.api.limits import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from arriero.errors import RequestError

log = logging.getLogger(__name__)

MAX_FIELDS = 256  # In one object.


def as_list(value: object) -> object:
    """Lets one value stand for a list of one."""
    return value if isinstance(value, list) else [value]


def max_items(limit: int) -> Any:
    """A list limit that also stops at the first bad item, so that errors stay small."""
    return pydantic.Field(max_length=limit, fail_fast=True)


def check_entries(value: object, limit: int) -> object:
    """Limits a dict's size before validation, as pydantic builds an error for every bad entry."""
    if isinstance(value, dict) and len(value) > limit:
        raise ValueError(f"An object has {len(value)} keys; keep them within {limit}")
    return value


TokenIds = Annotated[list[pydantic.StrictInt], pydantic.Field(fail_fast=True)]
StopStrings = Annotated[
    list[Annotated[str, pydantic.Field(max_length=MAX_STOP_LENGTH)]],
    max_items(MAX_STOP_STRINGS),
    pydantic.BeforeValidator(as_list),
]


@functools.cache
def note_ignored(option: str) -> None:
    """Logs it the first time. `option` must be one of a fixed set, and not the client's text."""
    log.info("A request has sent %s, which is accepted and has no effect here", option)


class Body(pydantic.BaseModel):
    """Null means "not given". An unsupported option is rejected by name."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

    ignored_defaults: ClassVar[dict[str, Any]] = {}
    """Other servers' options, each with the value, or the tuple of values, at which it is ignored.

    `...` is any value.
    """

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_ignored(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        check_entries(data, MAX_FIELDS)
        kept = {}
        for key, value in data.items():
            if value is None:
                continue
            neutral = cls.ignored_defaults.get(key)
            if neutral is ... or value in (neutral if isinstance(neutral, tuple) else (neutral,)):
                note_ignored(key)
            else:
                kept[key] = value
        for ours, theirs in _synonyms(cls):
            if ours in kept and theirs in kept and kept.pop(theirs) != kept[ours]:
                raise ValueError(f"{ours} and {theirs} are one option, and differ; give only one")
        return kept


@functools.cache
def _synonyms(body_type: type[Body]) -> list[list[Any]]:
    """The names of each field that has two. Given both, pydantic would call the second unknown."""
    aliases = (field.validation_alias for field in body_type.model_fields.values())
    return [alias.choices for alias in aliases if isinstance(alias, pydantic.AliasChoices)]


B = TypeVar("B", bound=Body)


def parse(body: bytes, body_type: type[B]) -> B:
    try:
        # This parser bounds nesting, and rejects NaN and half a surrogate pair.
        data = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise RequestError("The body must be a JSON object.")
    try:
        return body_type.model_validate(data)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        # A union adds the name of the member that it tried, which is no field.
        path = [str(part) for part in first["loc"] if "[" not in str(part)]
        param = ".".join(path)[:200]
        if first["type"] == "extra_forbidden":
            raise RequestError(f"{param} is not supported; leave it out.", param) from None
        reason = first["msg"].removeprefix("Value error, ")
        raise RequestError(
            f"{param}: {reason}." if param else f"{reason}.", param or None
        ) from None


def openapi_body(body_type: type[Body], schemas: dict[str, Any]) -> dict[str, Any]:
    """Returns an OpenAPI request body, and adds the definitions that it uses to `schemas`."""
    schema = body_type.model_json_schema(ref_template="#/components/schemas/{model}")
    schemas.update(schema.pop("$defs", {}))
    return {"required": True, "content": {"application/json": {"schema": schema}}}
