"""JSON Schema's keywords that constrain a value. Any other key is an annotation."""

from typing import Any

_COUNT = "count"
_BY_TYPE: dict[str | None, dict[str, Any]] = {
    None: {
        "type": object,
        "const": object,
        "$ref": object,
        **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf"), list),
        **dict.fromkeys(("not", "then", "else"), dict | bool),
        **dict.fromkeys(("$dynamicRef", "$recursiveRef"), str),
    },
    "number": dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), int | float
    ),
    "string": {"pattern": str, "format": str, "minLength": _COUNT, "maxLength": _COUNT},
    "array": {
        "items": dict | bool | list,
        "prefixItems": list,
        "uniqueItems": bool,
        **dict.fromkeys(("additionalItems", "unevaluatedItems", "contains"), dict | bool),
        **dict.fromkeys(("minItems", "maxItems"), _COUNT),
    },
    "object": {
        "required": list,
        **dict.fromkeys(("properties", "patternProperties"), dict),
        **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), dict),
        **dict.fromkeys(("additionalProperties", "unevaluatedProperties"), dict | bool),
        "propertyNames": dict | bool,
        **dict.fromkeys(("minProperties", "maxProperties"), _COUNT),
    },
}
_KEYWORDS = {key: (kind, form) for kind, keys in _BY_TYPE.items() for key, form in keys.items()}
_UNREACHABLE_COUNT = 2**31  # No reply is so long.

UNSUPPORTED = (
    *("not", "then", "else", "contains", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedProperties", "unevaluatedItems"),
)
APPLICATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "then", "else", "dependentSchemas"})


def constraints(node: dict[str, Any], types: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The keywords that can rule out a value of those types, and the names of malformed ones."""
    kept, malformed = {}, []
    kinds = {None, *(kind.replace("integer", "number") for kind in types)}
    for key, value in node.items():
        kind, form = _KEYWORDS.get(key, ("", None))
        if kind not in kinds or _says_nothing(node, key, value):
            continue
        if form is _COUNT:
            whole = type(value) is int or (type(value) is float and value.is_integer())
            if not whole or value < 0 or (value >= _UNREACHABLE_COUNT and key.startswith("min")):
                malformed.append(key)
            elif value < _UNREACHABLE_COUNT:
                kept[key] = int(value)
        elif isinstance(value, form) and _well_formed(key, value):
            kept[key] = value
        elif key != "format":
            malformed.append(key)
    return kept, malformed


def _well_formed(key: str, value: Any) -> bool:
    if key == "required":
        return all(isinstance(name, str) for name in value)
    if key in _BY_TYPE["number"]:  # Draft 4 has true and false for the exclusive ones.
        return value - value == 0 and (key.startswith("exclusive") or not isinstance(value, bool))
    return True


def _says_nothing(node: dict[str, Any], key: str, value: Any) -> bool:
    if value is None:
        return key != "const"
    if key in ("not", "uniqueItems"):
        return value is False
    if key in ("then", "else") and "if" not in node:
        return True
    if key == "contains":
        return node.get("minContains") == 0 and "maxContains" not in node
    return key in UNSUPPORTED and (value is True or value == {})
