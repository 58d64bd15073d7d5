"""The pages for a browser. They load nothing else, so they work with no internet."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import jinja2
from starlette.responses import HTMLResponse

from arriero import __version__
from arriero.api.served_model import Served

Schema = dict[str, Any]

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
}
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "maxLength": "up to {} characters",
    "maxItems": "up to {} items",
    "maxProperties": "up to {} entries",
}


@dataclass(frozen=True)
class _Field:
    name: str
    kinds: list[tuple[str, str | None]]
    """Each type that it takes, and the name of the schema that the type links to."""
    notes: list[str]
    description: str


def home_page(model: Served, problem: str | None) -> HTMLResponse:
    """Shows only what /health and /metrics tell anyone, as it needs no key."""
    has_key = bool(model.api_keys)
    page = _render("home.html", name=model.name, task=model.task, problem=problem, has_key=has_key)
    return html(page, 503 if problem else 200)


def docs_page(document: Schema) -> str:
    groups: dict[str, list[tuple[str, str, Schema]]] = {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            tag = operation.get("tags", ["Other"])[0]
            groups.setdefault(tag, []).append((method.upper(), path, operation))
    schemas = document["components"]["schemas"]
    return _render("docs.html", groups=groups, schemas=schemas, has_key="security" in document)


def html(page: str, status: int = 200) -> HTMLResponse:
    return HTMLResponse(page, status, _HEADERS)


def _render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values, version=__version__)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True
    )
    environment.filters |= {"fields": _fields, "kinds": _kinds}
    return environment


def _fields(schema: Schema) -> list[_Field]:
    """The required ones come first."""
    required = schema.get("required", ())
    fields = []
    for name, value in schema.get("properties", {}).items():
        notes = ["required"] if name in required else []
        if isinstance(value.get("default"), str | int | float):
            notes.append(f"default {json.dumps(value['default'])}")
        for choice in _choices(value):
            notes += [text.format(choice[key]) for key, text in _BOUNDS.items() if key in choice]
        fields.append(_Field(name, _kinds(value), notes, value.get("description", "")))
    return sorted(fields, key=lambda field: field.name not in required)


def _choices(schema: Schema) -> list[Schema]:
    """The members of a union, without null, which always means "not given"."""
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return [choice for member in members for choice in _choices(member)]
    return [] if schema.get("type") == "null" else [schema]


def _kinds(schema: Schema) -> list[tuple[str, str | None]]:
    kinds: list[tuple[str, str | None]] = []
    for choice in _choices(schema):
        if "$ref" in choice:
            name = choice["$ref"].rpartition("/")[2]
            kinds.append((name, name))
        elif "enum" in choice or "const" in choice:
            kinds += [(json.dumps(each), None) for each in choice.get("enum") or [choice["const"]]]
        elif choice.get("items"):
            kinds += [(f"list of {text}", link) for text, link in _kinds(choice["items"])]
        else:
            kinds.append((choice.get("type", "any"), None))
    return list(dict.fromkeys(kinds))
