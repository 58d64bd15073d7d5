"""The keywords of numbers and strings. Each function edits a node, and yields what it gave up."""

import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from arriero.engine.schemas.patterns import as_patterns
from arriero.engine.schemas.probe import compiles

Json = dict[str, Any]

# llguidance reads a bound as a double, and then as an int64. This is the last that is both.
LARGEST_BOUND = 2**63 - 1024
_LARGEST_EXACT = 2**53
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}


def also(node: Json, *schemas: Json) -> None:
    node["allOf"] = [*node.get("allOf", ()), *schemas]


def fit_string(node: Json, strict: bool) -> Iterator[str]:
    if "pattern" in node:
        patterns, exact = as_patterns(given := node.pop("pattern"))
        if strict and not exact and given.startswith(("(?=", "(?!")):
            patterns, exact = as_patterns(f"^{given}")  # A match at the start is still a match.
        if patterns:
            node["pattern"] = patterns[-1]
        if patterns[1:]:
            also(node, *({"pattern": pattern} for pattern in patterns[:-1]))
        if not exact:
            yield "pattern"
    name = node.get("format")
    if name is None or compiles({"type": "string", "format": name}):
        return
    del node["format"]  # One that we do not know is an annotation, as JSON Schema has it.
    if re.fullmatch("uuid[1-8]", name):
        also(node, {"format": "uuid", "pattern": f"^.{{14}}{name[-1]}.{{4}}[89abAB]"})
    elif name == "ipvanyaddress":
        also(node, {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})


def fit_number(node: Json, strict: bool) -> Iterator[str]:
    if "multipleOf" in node and not compiles({"type": "number", "multipleOf": node["multipleOf"]}):
        del node["multipleOf"]
        yield "multipleOf"
    large = [key for key in _BOUNDS if abs(node.get(key, 0)) > _LARGEST_EXACT]
    if not large:
        return
    types = node.get("type", ())
    whole = "integer" in types and "number" not in types
    for key in large:
        side, bound = _BOUNDS[key], node.pop(key)
        reach = side * int(bound) - key.startswith("exclusive")  # How far out it allows.
        if reach < -LARGEST_BOUND:
            yield key
        # Any bound rules out exponents, which is too much to pay for the range of a float.
        elif reach < sys.float_info.max - 1e292 and (whole or strict or reach <= LARGEST_BOUND):
            reach = min(reach, LARGEST_BOUND)
            if float(reach) > reach:
                reach = int(math.nextafter(reach, -math.inf))
            inclusive = "maximum" if side > 0 else "minimum"
            node[inclusive] = side * min(reach, side * node.get(inclusive, side * reach))
    # A range that starts far out compiles only if it also ends.
    bounds = {key: node[key] for key in _BOUNDS if key in node}
    for ends in ({}, {"minimum": -LARGEST_BOUND, "maximum": LARGEST_BOUND}):
        if compiles({"type": "integer" if whole else "number"} | ends | bounds):
            node |= ends | bounds
            return
    for key in bounds:
        del node[key]
        yield key
