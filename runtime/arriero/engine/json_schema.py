"""Rewrites a JSON Schema into one that llguidance compiles.

What a grammar can enforce is put in terms that llguidance knows. The rest is left out, which only
ever allows more, or is refused if the schema is strict.
"""

import json
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from arriero.engine.schemas import containers, keywords, scalars
from arriero.engine.schemas.scalars import Json
from arriero.engine.schemas.shapes import TYPES, References, Shapes
from arriero.errors import RequestError

MAX_SCHEMA_DEPTH = 64
MAX_GRAMMAR_BYTES = 256 * 1024
_MAX_SECONDS = 2  # Of this thread's own processor time. Everyday schemas take a millisecond.

_Tags = tuple[tuple[str, tuple[str, ...]], ...]
"""The properties that tell a union's branches apart, each with its values where they are mapped."""


def levels(schema: Any) -> Iterator[list[Any]]:
    """The objects and arrays at each depth."""
    level = [schema] if isinstance(schema, dict | list) else []
    while level:
        yield level
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]


def check_shape(schema: Any, param: str, subject: str | None = None) -> Json:
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise RequestError(f"The schema of {subject or param} must be a JSON object.", param)
    if sum(1 for _ in levels(schema)) > MAX_SCHEMA_DEPTH:
        raise RequestError(
            f"The schema of {subject or param} nests over {MAX_SCHEMA_DEPTH} deep.", param
        )
    return schema


def enforceable(schema: Any, *, strict: bool, param: str, subject: str) -> Json:
    """The schema to compile. `subject` names its owner in errors: "the tool get_weather".

    The result has no annotations, and each of its `$ref`s names an entry of its `$defs`.
    """
    schema = check_shape(schema, param, subject)
    if len(json.dumps(schema)) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"The schema of {subject} is over {MAX_GRAMMAR_BYTES} bytes.", param)
    return _Rewriter(schema, strict, param, subject).run()


class _Rewriter:
    def __init__(self, root: Json, strict: bool, param: str, subject: str) -> None:
        self._root, self._strict, self._param, self._subject = root, strict, param, subject
        self._deadline = time.thread_time() + _MAX_SECONDS
        self._references = References(root)
        self._shapes = Shapes(self._references, self._check_time)
        self._enclosing: list[tuple[str, Json]] = []  # With their paths.
        self._names: dict[tuple[int, _Tags], str] = {}
        # A queue, as a chain of references may be longer than Python's stack is deep.
        self._pending: deque[tuple[str, Any, str, _Tags]] = deque()

    def run(self) -> Json:
        result = self._rewrite(self._root, "")
        result = result if isinstance(result, dict) else {"allOf": [result]}
        while self._pending:
            name, target, path, tags = self._pending.popleft()
            result.setdefault("$defs", {})[name] = self._rewrite(target, path, tags)
        return result

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise RequestError(
                f"The schema of {self._subject} is too complex; use fewer unions and patterns.",
                self._param,
            )

    def _refusal(self, fault: str, path: str, remedy: str) -> RequestError:
        place = f"the property {path.removeprefix('.')[-200:]}" if path else "its top level"
        message = f"The schema of {self._subject} has {fault} at {place}; {remedy}."
        return RequestError(message, self._param)

    def _give_up(self, lost: Iterable[str], path: str) -> None:
        for keyword in lost:
            if self._strict:
                fault = f"a constraint that cannot be enforced, {keyword},"
                raise self._refusal(fault, path, "remove it, or set strict to false")

    def _reference(self, target: Any, path: str, tags: _Tags = ()) -> str:
        """Targets move to `$defs`, since a pointer may lead through a keyword that is rewritten."""
        if tags:  # A copy is needed only if they add something.
            shape = self._shapes.of(target)
            tags = tuple(
                (name, values)
                for name, values in tags
                if name not in shape.required
                or (values and self._shapes.of_property(shape, name).values is None)
            )
        if (key := (id(target), tags)) not in self._names:
            self._names[key] = str(len(self._names))
            self._pending.append((self._names[key], target, path, tags))
        return f"#/$defs/{self._names[key]}"

    def _rewrite(self, given: Any, path: str, tags: _Tags = ()) -> Any:
        self._check_time()
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise self._refusal("a value that is no schema", path, "give a JSON object")
        types = TYPES if given.get("type") is None else given["type"]
        types = list(types) if isinstance(types, list | tuple) else [types]
        if any(name not in (*TYPES, "integer") for name in types):
            raise self._refusal("an unknown type", path, f"use {', '.join(TYPES)} or integer")
        node, malformed = keywords.constraints(given, types)
        for key in malformed if self._strict else ():
            raise self._refusal(f"a malformed {key}", path, "correct it, or set strict to false")
        if "not" in node and not _fit_not(node, types):
            return False
        for name, plain in (("Properties", "additionalProperties"), ("Items", "items")):
            if f"unevaluated{name}" in node and not keywords.APPLICATORS & node.keys():
                node.setdefault(plain, node.pop(f"unevaluated{name}"))
        self._give_up([key for key in keywords.UNSUPPORTED if key in node], path)
        node = {key: value for key, value in node.items() if key not in keywords.UNSUPPORTED}
        self._enclosing.append((path, given))
        self._rewrite_children(given, node, path, tags)
        self._give_up(self._fit(given, node, path), path)
        self._enclosing.pop()
        if "properties" in node:
            self._require(node, given, tags)
        # llguidance cannot follow a recursive $ref that has a keyword beside it.
        beside = len(node) == 2 and "type" in node and node.keys() & {"$ref", "anyOf"}
        if beside and self._shapes.of(given, without="type").types <= set(types):
            del node["type"]
        return {"anyOf": [node, {"type": "null"}]} if given.get("nullable") is True else node

    def _rewrite_children(self, given: Json, node: Json, path: str, tags: _Tags) -> None:
        for key, value in list(node.items()):
            if key == "$ref":
                if (target := self._references.target(given)) is None:
                    raise self._refusal("a $ref to nothing in it", path, "define that in $defs")
                node[key] = self._reference(target, path, tags)
            elif key == "properties":
                node[key] = {n: self._rewrite(v, f"{path}.{n}") for n, v in value.items()}
            elif key == "patternProperties":
                node[key] = {n: self._rewrite(v, f"{path}.*") for n, v in value.items()}
            elif key in ("allOf", "anyOf"):
                node[key] = [self._rewrite(part, path, tags) for part in value]
            elif key in ("items", "prefixItems") and isinstance(value, list):
                node[key] = [self._rewrite(v, f"{path}[{n}]") for n, v in enumerate(value)]
            elif key in ("items", "additionalItems", "additionalProperties"):
                node[key] = self._rewrite(value, path + ("[]" if key.endswith("tems") else ".*"))
        if "oneOf" in node:
            branches = self._one_of(given, node.pop("oneOf"), path, tags)
            if "anyOf" in node:
                scalars.also(node, {"anyOf": branches})
            else:
                node["anyOf"] = branches

    def _one_of(self, given: Json, branches: list[Any], path: str, tags: _Tags) -> list[Any]:
        """A grammar can only allow any branch, which is the same where no value fits two."""
        declared = given.get("discriminator")
        declared = declared if isinstance(declared, dict) else {"propertyName": declared}
        tag, mapping = declared.get("propertyName"), declared.get("mapping")
        if not isinstance(tag, str):
            tag = self._find_tag(given, branches, path) if self._strict else None
        rewritten = []
        for branch in branches:
            self._check_time()
            target = branch.get("$ref") if isinstance(branch, dict) else None
            pairs = mapping.items() if target and isinstance(mapping, dict) else ()
            own = {} if tag is None else {tag: tuple(v for v, to in pairs if to == target)}
            rewritten.append(self._rewrite(branch, path, tuple((dict(tags) | own).items())))
        return rewritten

    def _find_tag(self, given: Json, branches: list[Any], path: str) -> str | None:
        """The optional property that keeps the branches apart once it is required, if one must."""
        shared = self._shapes.of(given, without="oneOf")
        shapes = [self._shapes.of(branch) & shared for branch in branches]
        if self._shapes.exclusive(shapes):
            return None
        for properties in shapes[0].keyword("properties", dict):
            for name in properties:
                listed = all(any(name in p for p in s.keyword("properties", dict)) for s in shapes)
                if listed and self._shapes.exclusive(shapes, [name]):
                    return str(name)
        self._give_up(["oneOf with branches that may overlap"], path)
        return None

    def _require(self, node: Json, given: Json, tags: _Tags) -> None:
        """A tag with a default is optional in its branch, but the union needs it."""
        for name, values in tags:
            if name in node["properties"]:
                node["required"] = list(dict.fromkeys((*node.get("required", ()), name)))
                own = self._shapes.of_property(self._shapes.of(given), name)
                if values and own.values is None and "string" in own.types:
                    mapped = [node["properties"][name], {"enum": list(values)}]
                    node["properties"][name] = {"allOf": mapped}

    def _fit(self, given: Json, node: Json, path: str) -> Iterator[str]:
        yield from scalars.fit_string(node, self._strict)
        yield from scalars.fit_number(node, self._strict)
        if node.pop("uniqueItems", False):
            items = self._shapes.of(given.get("items"))
            yield from containers.fit_unique_items(node, items, self._strict)
        if "propertyNames" in node:
            names = self._shapes.of(node.pop("propertyNames"))
            value = node.get("additionalProperties", True)
            if len(names.values or ()) > 1 and sum(1 for _ in levels(value)) > 1:
                # Each name gets this schema, and copies of copies would multiply.
                source = given.get("additionalProperties") or given["unevaluatedProperties"]
                value = {"$ref": self._reference(source, f"{path}.*")}
            yield from containers.fit_property_names(node, names, value)
        if "patternProperties" in node:
            yield from containers.fit_pattern_properties(node)
        if node.keys() & {"minProperties", "maxProperties"}:
            whole = self._shapes.of({"allOf": [n for at, n in self._enclosing if at == path]})
            yield from containers.fit_property_counts(node, whole)


def _fit_not(node: Json, types: list[str]) -> bool:
    """Enforces a `not` that rules out whole types. False if that leaves none."""
    denied = {} if node["not"] is True else node["not"]
    rules, malformed = keywords.constraints(denied, list(TYPES))
    names = rules.pop("type", list(TYPES))
    names = names if isinstance(names, list) else [names]
    if rules or malformed or any(name not in TYPES for name in names):
        return True
    del node["not"]
    node["type"] = [name for name in types if name.replace("integer", "number") not in names]
    return bool(node["type"])
