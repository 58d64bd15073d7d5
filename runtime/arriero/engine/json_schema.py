"""Rewrites a JSON Schema into one that llguidance compiles."""

from collections.abc import Iterator
from typing import Any

from arriero.errors import RequestError

MAX_SCHEMA_DEPTH = 64


def levels(schema: Any) -> Iterator[list[Any]]:
    """The objects and arrays at each depth."""
    level = [schema] if isinstance(schema, dict | list) else []
    while level:
        yield level
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]


def check_shape(schema: Any, param: str, subject: str | None = None) -> dict[str, Any]:
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise RequestError(f"The schema of {subject or param} must be a JSON object.", param)
    if sum(1 for _ in levels(schema)) > MAX_SCHEMA_DEPTH:
        raise RequestError(
            f"The schema of {subject or param} nests over {MAX_SCHEMA_DEPTH} deep.", param
        )
    return schema


def enforceable(schema: Any, *, strict: bool, param: str, subject: str) -> dict[str, Any]:
    """The schema to compile. `subject` names its owner in errors: "the tool get_weather"."""
    return check_shape(schema, param, subject)
