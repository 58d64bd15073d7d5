"""What a schema's references lead to, and what can be said of the values that it allows."""

import contextlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urljoin

TYPES = ("null", "boolean", "number", "string", "array", "object")
_TYPE_OF = {bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_MAX_DEPTH = 12


class References:
    def __init__(self, root: dict[str, Any]) -> None:
        self._named: dict[str, Any] = {"": root}
        self._bases: dict[int, str] = {}
        pending: list[tuple[Any, str]] = [(root, "")]
        while pending:
            node, base = pending.pop()
            if isinstance(node, dict):
                if isinstance(name := node.get("$id"), str):
                    with contextlib.suppress(ValueError):
                        name = name if name.startswith("#") else urljoin(base, name)
                    if name.startswith("#"):
                        self._named.setdefault(base + name, node)
                    else:
                        self._named.setdefault(base := name.partition("#")[0], node)
                if isinstance(name := node.get("$anchor"), str):
                    self._named.setdefault(f"{base}#{name}", node)
                self._bases[id(node)] = base
            children = node.values() if isinstance(node, dict) else node
            pending += ((child, base) for child in children if isinstance(child, dict | list))

    def target(self, node: dict[str, Any]) -> Any:
        """The schema that the node's `$ref` names, or None. Nothing is ever fetched."""
        if not isinstance(node.get("$ref"), str):
            return None
        base, (address, _, fragment) = self._bases.get(id(node), ""), node["$ref"].partition("#")
        if address.startswith("/$defs/"):  # LiteLLM leaves out the # for Anthropic's API.
            address, fragment = "", address
        try:
            base, fragment = urljoin(base, address) if address else base, unquote(fragment)
            if fragment and not fragment.startswith("/"):
                return self._named[f"{base}#{fragment}"]
            found = self._named[base]
            for step in fragment.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return found if isinstance(found, dict | bool) else None


@dataclass(frozen=True)
class Shape:
    """A bound on a schema: each value that it allows has this shape, but not the other way."""

    types: frozenset[str] = frozenset(TYPES)
    values: dict[str, Any] | None = None
    """All its values by their JSON, if it lists them."""
    parts: list[dict[str, Any]] = field(default_factory=list)
    """Nodes that all apply."""
    options: list["Shape"] = field(default_factory=list)
    """If any, one of these applies as well."""

    def __and__(self, other: "Shape") -> "Shape":
        types, values = self.types & other.types, other.values
        if self.values is not None:
            values = {k: v for k, v in self.values.items() if values is None or k in values}
        if values is not None:
            values = {key: value for key, value in values.items() if _type_of(value) in types}
            types = frozenset(map(_type_of, values.values()))
        return Shape(types, values, self.parts + other.parts, self.options or other.options)

    def keyword(self, name: str, kind: Any) -> list[Any]:
        return [part[name] for part in self.parts if isinstance(part.get(name), kind)]

    @property
    def required(self) -> set[str]:
        return {n for names in self.keyword("required", list) for n in names if isinstance(n, str)}


def _type_of(value: Any) -> str:
    return "null" if value is None else _TYPE_OF.get(type(value), "object")


def _listed(values: Iterable[Any]) -> Shape:
    whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
    return Shape(values={json.dumps(value, sort_keys=True): value for value in whole})


class Shapes:
    def __init__(self, references: References, check_time: Callable[[], None]) -> None:
        self._references = references
        self._check_time = check_time

    def of(self, node: Any, depth: int = 0, without: str = "") -> Shape:
        self._check_time()
        if node is False:
            return _listed(()) & Shape()
        if not isinstance(node, dict) or depth > _MAX_DEPTH or node.get("nullable") is True:
            return Shape()
        shape = Shape(parts=[node])
        if isinstance(types := node.get("type"), str | list) and without != "type":
            names = map(str, [types] if isinstance(types, str) else types)
            shape &= Shape(frozenset(name.replace("integer", "number") for name in names))
        if "const" in node:
            shape &= _listed([node["const"]])
        if isinstance(node.get("enum"), list):
            shape &= _listed(node["enum"])
        if "$ref" in node:
            shape &= self.of(self._references.target(node), depth + 1)
        for key in ("allOf", "anyOf", "oneOf"):
            if isinstance(node.get(key), list) and key != without:
                # A union may lead back to itself, so few of them are followed in a row.
                parts = [self.of(part, depth + (1 if key == "allOf" else 3)) for part in node[key]]
                for part in parts if key == "allOf" else [_union(parts)]:
                    shape &= part
        return shape

    def of_property(self, shape: Shape, name: str) -> Shape:
        found = Shape()
        for part in shape.parts:
            properties = part.get("properties")
            if isinstance(properties, dict) and name in properties:
                found &= self.of(properties[name])
            elif "patternProperties" not in part:
                found &= self.of(part.get("additionalProperties"))
        if shape.options:
            found &= _union([self.of_property(option, name) for option in shape.options])
        return found

    def exclusive(self, shapes: list[Shape], tags: Iterable[str] = (), depth: int = 0) -> bool:
        """Whether no value can have two of them, given that an object has the properties `tags`."""
        if all(shape.values is not None for shape in shapes):
            values = [key for shape in shapes for key in shape.values or ()]
            return len(values) == len(set(values))
        if depth < 3 and all(shape.types <= {"object"} for shape in shapes):
            for name in set.intersection(*(shape.required for shape in shapes)).union(tags):
                if self.exclusive([self.of_property(shape, name) for shape in shapes], (), 3):
                    return True
        pairs = ((a, b) for index, a in enumerate(shapes) for b in shapes[:index])
        return all(self._disjoint(a, b, set(tags), depth) for a, b in pairs)

    def _disjoint(self, a: Shape, b: Shape, tags: set[str], depth: int) -> bool:
        self._check_time()
        if a.values is not None and b.values is not None:
            return a.values.keys().isdisjoint(b.values)
        for one, other in ((a, b), (b, a)):
            if one.options:
                rest = Shape(one.types, one.values, one.parts)
                return all(self._disjoint(o & rest, other, tags, depth) for o in one.options)
        return all(self._differ(kind, a, b, tags, depth) for kind in a.types & b.types)

    def _differ(self, kind: str, a: Shape, b: Shape, tags: set[str], depth: int) -> bool:
        if kind == "object":
            return depth < 3 and any(
                self._disjoint(self.of_property(a, n), self.of_property(b, n), set(), depth + 1)
                for n in a.required | b.required | tags
            )
        both = a & b
        low, high = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}.get(
            kind, ("minimum", "maximum")
        )
        lows, highs = both.keyword(low, int | float), both.keyword(high, int | float)
        return kind not in ("null", "boolean") and bool(lows and highs) and max(lows) > min(highs)


def _union(options: list[Shape]) -> Shape:
    types = frozenset(kind for option in options for kind in option.types)
    if any(option.values is None for option in options):
        return Shape(types, options=options)
    return Shape(types, {k: v for o in options for k, v in (o.values or {}).items()}, [], options)
