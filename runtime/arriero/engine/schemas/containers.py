"""The keywords of arrays and objects. Each function edits a node, and yields what it gave up."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from arriero.engine.schemas.patterns import as_one_pattern
from arriero.engine.schemas.probe import compiles
from arriero.engine.schemas.regex_syntax import ANY
from arriero.engine.schemas.scalars import Json
from arriero.engine.schemas.shapes import Shape

_MAX_ORDERINGS = 65  # Those of four values.
_MAX_SUBSETS = 256  # Those of eight.
_MAX_LISTED_NAMES = 200
_MAX_CHECKED_PATTERNS = 16
_NAME_FORMATS = {
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
}
_BEYOND_PATTERNS = {"anyOf", "oneOf", "not", "if"}


def fit_unique_items(node: Json, items: Shape, strict: bool) -> Iterator[str]:
    """A grammar cannot remember the items so far, but it can list all arrays of a few values."""
    if node.get("maxItems", 2) < 2:
        return
    tuple_like = "prefixItems" in node or isinstance(node.get("items"), list)
    values = [False, True] if items.types == {"boolean"} else None
    values = values if items.values is None else list(items.values.values())
    if values is not None and not tuple_like and node.get("type") == "array" and "enum" not in node:
        sizes = range(node.get("minItems", 0), min(node.get("maxItems", 8), 8, len(values)) + 1)
        complete = min(node.get("maxItems", len(values)), len(values)) <= 8
        # To keep the enum's order loses no set, and is better than a refusal.
        ways: list[Any] = [(itertools.permutations, _MAX_ORDERINGS)]
        for choose, most in ways + [(itertools.combinations, _MAX_SUBSETS)] * strict:
            arrays = (list(array) for size in sizes for array in choose(values, size))
            if complete and len(listed := list(itertools.islice(arrays, most + 1))) <= most:
                node["enum"] = listed
                return
    yield "uniqueItems"


def fit_property_names(node: Json, names: Shape, any_value: Any) -> Iterator[str]:
    """`any_value` is the schema of a property that is not listed."""
    listed = node.get("properties", {})
    beyond = any(_BEYOND_PATTERNS & part.keys() for part in names.parts)
    beyond = beyond or "string" not in names.types
    patterns = names.keyword("pattern", str) or [
        _NAME_FORMATS[name] for name in names.keyword("format", str) if name in _NAME_FORMATS
    ]
    least = max(names.keyword("minLength", int), default=0)
    most = min(names.keyword("maxLength", int), default="")
    if least or most != "":
        patterns.append(f"^{ANY}{{{least},{most}}}$")
    if "patternProperties" in node:
        if names.values is None and not (patterns or beyond):
            return
    elif names.values is not None:
        # pydantic lists the keys of an IntEnum as numbers, and reads them from their text.
        allowed = [v if isinstance(v, str) else json.dumps(v) for v in names.values.values()]
        if len(allowed) <= _MAX_LISTED_NAMES:
            kept = {name: value for name, value in listed.items() if name in allowed}
            node["properties"] = kept | {name: any_value for name in allowed if name not in kept}
            node["additionalProperties"] = False
            if not patterns:
                return
    elif not (patterns or beyond):
        return
    elif patterns and not listed:
        conditions = (f"(?={ANY}*(?:{pattern}))" for pattern in patterns)
        if one := as_one_pattern(f"^{''.join(conditions)}" if patterns[1:] else patterns[0]):
            node |= {"patternProperties": {one: any_value}, "additionalProperties": False}
            if not beyond:
                return
    yield "propertyNames"


def fit_pattern_properties(node: Json) -> Iterator[str]:
    given = node["patternProperties"]
    fitted = {as_one_pattern(pattern): value for pattern, value in given.items()}
    # llguidance wants patterns that share no name.
    bare = {"type": "object", "patternProperties": dict.fromkeys(fitted, True)}
    sound = None not in fitted and len(fitted) == len(given)
    if sound and (not 1 < len(given) <= _MAX_CHECKED_PATTERNS or compiles(bare)):
        node["patternProperties"] = fitted
        return
    del node["patternProperties"]
    node["additionalProperties"] = {
        "anyOf": [*given.values(), node.get("additionalProperties", True)]
    }
    yield "patternProperties"


def fit_property_counts(node: Json, whole: Shape) -> Iterator[str]:
    """`whole` includes what applies beside the node, which llguidance merges before it counts."""
    listed, required = node.get("properties", {}), node.get("required", [])
    closed = node.get("additionalProperties") is False and "patternProperties" not in node
    groups = [listed, *whole.keyword("properties", dict)]
    possible = {name: value is not False for group in groups for name, value in group.items()}
    bare = {"type": "object", "properties": possible, "required": [*{*required, *whole.required}]}
    for key, always_met in (
        ("minProperties", node.get("minProperties", 0) <= len(set(required))),
        ("maxProperties", closed and node.get("maxProperties", 0) >= len(listed)),
    ):
        if key in node and (always_met or not compiles(bare | {key: node[key]})):
            del node[key]
            if not always_met:
                yield key
