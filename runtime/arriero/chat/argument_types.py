"""Reads from a tool's schema what a format with unquoted values needs: each argument's types."""

import json
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_MAX_BRANCHES = 256  # References may form a loop, or multiply.
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_STRING_LIMITS = ("enum", "const", "pattern", "format", "minLength", "maxLength", "allOf")


def json_type(value: object) -> str:
    return _JSON_TYPES[type(value)]


class Parameters:
    """A tool's schema, which may be malformed in any way."""

    def __init__(self, schema: Schema | None) -> None:
        self._root = schema or {}
        self._nodes = list(self._branches(self._root))
        self.properties: Schema = {}
        for node in self._nodes:
            if isinstance(properties := node.get("properties"), dict):
                self.properties = properties | self.properties
        others = (node.get("additionalProperties") for node in self._nodes)
        self._additional = next((schema for schema in others if isinstance(schema, dict)), {})

    @property
    def is_union(self) -> bool:
        return any("anyOf" in node or "oneOf" in node for node in self._nodes)

    @property
    def is_closed(self) -> bool:
        """Whether some keys that it does not list are forbidden, or have rules of their own."""
        return any(
            node.get("additionalProperties") is False or "patternProperties" in node
            for node in self._nodes
        )

    @property
    def required(self) -> list[str]:
        lists = (node.get("required") for node in self._nodes if not self.is_union)
        return [k for keys in lists if isinstance(keys, list) for k in keys if isinstance(k, str)]

    def types(self, key: str) -> set[str]:
        """The JSON types that an argument may have. Empty if the schema does not say."""
        found: set[str] = set()
        for node in self._branches(self._schema(key)):
            named = node.get("type")
            names = named if isinstance(named, list) else [named]
            found.update(name for name in names if isinstance(name, str))
            found.update(map(json_type, _listed_values(node)))
        return found | {"integer"} if "number" in found else found

    def is_free_text(self, key: str) -> bool:
        """Whether it takes any string, and nothing else but null."""
        nodes = self._branches(self._schema(key))
        limited = any(limit in node for node in nodes for limit in _STRING_LIMITS)
        return self.types(key) - {"null"} == {"string"} and not limited

    def choices(self, key: str) -> list[str | None]:
        """Its only values, if it lists them and each is a string or null. Otherwise empty."""
        values: list[Any] = []
        for node in self._branches(self._schema(key)):
            listed = [None] if node.get("type") == "null" else _listed_values(node)
            if not listed and "type" in node:
                return []
            values += listed
        return values if all(v is None or isinstance(v, str) for v in values) else []

    def schema_of(self, key: str) -> Any:
        """An argument's schema, standing alone. The tool's must refer only to its `$defs`."""
        schema = self._schema(key)
        if '"$ref"' not in json.dumps(schema):
            return schema
        return schema | {"$defs": self._root.get("$defs", {})}

    def _schema(self, key: str) -> Any:
        return self.properties.get(key, self._additional)

    def _branches(self, schema: object) -> Iterator[Schema]:
        """The schema, and those that it refers to or combines."""
        pending = [schema]
        for node in pending:
            if isinstance(node, dict):
                yield node
                groups = (node.get(key) for key in ("anyOf", "oneOf", "allOf"))
                more = [item for group in groups if isinstance(group, list) for item in group]
                pending += [self._target(node.get("$ref")), *more][: _MAX_BRANCHES - len(pending)]

    def _target(self, reference: object) -> object:
        if not isinstance(reference, str) or not reference.startswith(("#", "/")):
            return None
        node: object = self._root
        for step in reference.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            node = node.get(key) if isinstance(node, dict) else None
        return node


def _listed_values(node: Schema) -> list[Any]:
    if "const" in node:
        return [node["const"]]
    return node["enum"] if isinstance(node.get("enum"), list) else []
