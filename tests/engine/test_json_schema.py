"""What is relaxed, what is refused, and that a rewritten schema keeps its meaning."""

import copy
import itertools
import random
import re

import pytest

from arriero.engine import json_schema
from arriero.engine.json_schema import enforceable
from arriero.engine.schemas.patterns import as_patterns
from arriero.errors import RequestError
from tests.support.grammars import allowed_values

INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
OBJECT = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
OVERLAPPING = {"patternProperties": {"^a": INTEGER, "b$": INTEGER}, "additionalProperties": False}


def for_tool(schema, strict):
    return enforceable(schema, strict=strict, param="tools", subject="the tool pack")


@pytest.mark.parametrize(
    ("keyword", "schema", "valid", "still_invalid"),
    [
        ("uniqueItems", {"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], ["a"]),
        ("contains", {"type": "array", "contains": INTEGER, "maxItems": 1}, [1], [1, 2]),
        ("pattern", TEXT | {"pattern": r"^(\w)-\1$"}, "a-a", "a+a"),
        ("pattern", TEXT | {"pattern": r"^(?=.*a)[a-z-]+(?<!-)$"}, "b-a", "b-b"),
        ("pattern", TEXT | {"pattern": "(", "maxLength": 1}, "a", "ab"),
        ("not", INTEGER | {"not": {"const": 3}, "maximum": 5}, 4, 6),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 0.5, "a"),
        ("then", OBJECT | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {}, []),
        ("dependentRequired", OBJECT | {"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"b": ""}),
        ("minProperties", OBJECT | {"minProperties": 1}, {"b": 1}, {"b": ""}),
        ("minProperties", OBJECT | {"anyOf": [{"minProperties": 1}]}, {"b": 1}, {"b": ""}),
        ("maxProperties", {"allOf": [OBJECT], "maxProperties": 1}, {"b": 1}, {"b": ""}),
        ("propertyNames", OBJECT | {"propertyNames": {"maxLength": 1}}, {"c": ""}, {"a": ""}),
        ("patternProperties", OVERLAPPING, {"ab": 1}, {"ab": ""}),
        ("multipleOf", INTEGER | {"multipleOf": 10**12, "minimum": 1}, 10**12, 0),
        ("minimum", INTEGER | {"minimum": 10**30}, 10**31, 0.5),
        ("required", TEXT | {"type": ["string", "object"], "required": True}, "a", 1),
    ],
)
def test_what_cannot_be_enforced_is_relaxed_unless_strict(keyword, schema, valid, still_invalid):
    assert allowed_values(schema, [valid, still_invalid]) == [valid]
    loads = {"type": "array", "items": {"$ref": "#/$defs/Load"}}
    outer = {"properties": {"loads": loads}, "$defs": {"Load": {"properties": {"tag": schema}}}}
    place = rf"the tool pack has .*{keyword}.* at the property loads\[\]\.tag;"
    with pytest.raises(RequestError, match=place) as raised:
        for_tool(outer, strict=True)
    assert raised.value.param == "tools"


def tagged(tag, **more):
    return {"properties": {"k": {"const": tag}}, **more}


PETS = {"cat": {"properties": {"k": TEXT, "a": INTEGER}}, "dog": {"properties": {"k": TEXT}}}
MAPPED = {
    "oneOf": [{"$ref": f"#/$defs/{name}"} for name in PETS],
    "discriminator": {"propertyName": "k", "mapping": {n: f"#/$defs/{n}" for n in PETS}},
    "$defs": PETS,
}
TREE = {
    "type": "object",
    "oneOf": [tagged(1), {"properties": {"k": {"const": 2}, "in": {"$ref": "#"}}}],
}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "object", "oneOf": [tagged(1), tagged(2)], "required": ["k"]}, {"k": 2}, {}),
        (TREE, {"k": 2, "in": {"k": 1}}, {"k": 2, "in": {}}),
        (MAPPED, {"k": "cat", "a": 1}, {"k": "cat", "a": "x"}),
        ({"oneOf": [{"const": n, "title": "t"} for n in range(400)]}, 399, 400),
        ({"oneOf": [INTEGER | {"maximum": 1}, INTEGER | {"minimum": 3}]}, 3, 2),
        ({"oneOf": [INTEGER, TEXT], "anyOf": [{"const": 1}, {"const": None}]}, 1, None),
        ({"type": "array", "items": {"enum": [*"abcdefg"]}, "uniqueItems": True}, [*"ag"], [*"aa"]),
        ({"type": "array", "uniqueItems": True, "maxItems": 1}, [1], [1, 1]),
        (TEXT | {"pattern": r"(?=.*\d)(?=.*[a-z]).{8,}"}, "abcdefg1", "abcdefgh"),
        (TEXT | {"pattern": r"\A[[{]\ud83e\udd99{a}\Z"}, "[🦙{a}", "[🦙"),
        ({"not": {"type": "null"}}, 1, None),
        (OBJECT | {"unevaluatedProperties": False}, {"a": 1}, {"c": 1}),
        ({"type": "number", "maximum": 1e30}, 5, 10**31),
        (TEXT | {"maxLength": 2**53, "minLength": 2.0}, "ab", "a"),
        ({"$ref": "#/x/y~1z", "x": {"y/z": TEXT | {"format": "path"}}}, "a", 1),
        ({"$ref": "#n", "$defs": {"a": INTEGER | {"$anchor": "n"}}}, 1, "a"),
        ({"$id": "http://a.test/b", "$ref": "c", "$defs": {"a": INTEGER | {"$id": "c"}}}, 1, "a"),
        ({"oneOf": [INTEGER, {"type": "array", "items": {"$ref": "#/oneOf/0"}}]}, [1], ["a"]),
    ],
)
def test_a_strict_schema_is_enforced_where_a_grammar_can(schema, valid, invalid):
    before = copy.deepcopy(schema)
    assert allowed_values(schema, [valid, invalid], strict=True) == [valid]
    assert schema == before


def test_what_constrains_nothing_is_never_refused():
    idle = {"$schema": "mine", "$id": "a b", "format": 3, "x-guidance": 1, "default": {"not": 1}}
    idle |= {"uniqueItems": True, "if": TEXT, "enum": None, "$defs": {"unused": {"not": TEXT}}}
    assert for_tool(INTEGER | idle, strict=True) == INTEGER


def test_names_and_values_that_look_like_keywords_are_untouched():
    names = ("uniqueItems", "format", "pattern", "not", "oneOf", "title", "$ref", "properties")
    properties = dict.fromkeys(names, INTEGER) | {"c": {"const": {"format": "path", "not": {}}}}
    schema = {"type": "object", "properties": properties, "required": list(names)}
    assert for_tool(schema, strict=True) == schema


@pytest.mark.parametrize("fault", [{"type": "llama"}, {"$ref": "#/nowhere"}, "string"])
def test_a_broken_schema_is_refused_with_its_place(fault):
    with pytest.raises(RequestError, match=r"the tool pack has .* at the property a\.b;"):
        for_tool({"properties": {"a": {"properties": {"b": fault}}}}, strict=False)


def test_the_work_on_a_schema_is_bounded(monkeypatch):
    monkeypatch.setattr(json_schema, "_MAX_SECONDS", 0.02)
    schema = {"uniqueItems": True, "items": {"$ref": "#"}, "allOf": [{"$ref": "#"}] * 50}
    with pytest.raises(RequestError, match="too complex"):
        for_tool(schema, strict=False)


def random_pattern(rng, depth=0):
    def item():
        if depth < 2 and rng.random() < 0.4:
            opening = rng.choice(["(?=", "(?!", "(?:", "("])
            group = f"{opening}{random_pattern(rng, depth + 1)})"
            return group + (rng.choice(["", "*", "?"]) if opening[-1] in ":(" else "")
        return rng.choice(["a", "b", ".", "[^a]"]) + rng.choice(["", "", "*", "+", "?", "{1,2}"])

    def branch():
        items = "".join(item() for _ in range(rng.randint(1, 3)))
        return "^" * (depth == 0 and rng.random() < 0.7) + items + "$" * (rng.random() < 0.4)

    return "|".join(branch() for _ in range(rng.choice([1, 1, 1, 2])))


def test_a_rewritten_pattern_agrees_with_pythons():
    rng, exactly = random.Random(0), 0
    texts = ["".join(t) for size in range(5) for t in itertools.product("abé", repeat=size)]
    for _ in range(80):
        pattern = random_pattern(rng)
        parts, exact = as_patterns(pattern)
        wanted = {text for text in texts if re.search(pattern, text)}
        found = {text for text in texts if all(re.search(part, text) for part in parts)}
        assert found == wanted if exact else found >= wanted, pattern
        exactly += exact and parts != (pattern,)
    assert exactly > 25
