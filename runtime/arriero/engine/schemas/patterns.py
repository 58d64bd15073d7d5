"""Turns a schema's `pattern` into patterns that llguidance compiles."""

import functools

from arriero.engine.schemas import regex_syntax
from arriero.engine.schemas.look_ahead import without_look_aheads
from arriero.engine.schemas.probe import MAX_OPERATORS, compiles, operator_count
from arriero.engine.schemas.regex_syntax import Branches, Node

_MAX_REWRITTEN = 2000  # Characters.
_MAX_CONDITIONS = 12


def as_patterns(pattern: str) -> tuple[tuple[str, ...], bool]:
    """Patterns that a text must all match, and whether they allow no more than `pattern` does."""
    if _usable(pattern):
        return (pattern,), True
    return _split(pattern) if len(pattern) <= _MAX_REWRITTEN else ((), False)


def as_one_pattern(pattern: str) -> str | None:
    """For the names of properties, which can have only one. None if there is no exact one."""
    patterns, exact = as_patterns(pattern)
    if exact and len(patterns) > 1:
        return _exact(regex_syntax.parse(pattern))
    return patterns[0] if exact else None


def _usable(pattern: str) -> bool:
    small = operator_count(pattern) <= MAX_OPERATORS
    return small and compiles({"type": "string", "pattern": pattern})


def _exact(branches: Branches) -> str | None:
    if regex_syntax.is_plain(branches) and _usable(pattern := regex_syntax.write(branches)):
        return pattern
    found = without_look_aheads(branches)
    return found if found and _usable(found) else None


@functools.lru_cache(256)
def _split(pattern: str) -> tuple[tuple[str, ...], bool]:
    try:
        parts = _conditions(regex_syntax.parse(pattern))
    except ValueError:
        return (), False
    exact = [_exact(part) for part in parts]
    patterns = (found or regex_syntax.write(part) for found, part in zip(exact, parts, strict=True))
    return tuple(p for p in patterns if p != "^" and _usable(p)), all(exact)


def _conditions(branches: Branches) -> list[Branches]:
    """Look-aheads at the very start are conditions of their own, far smaller than their product."""
    if len(branches) > 1 or not branches[0] or branches[0][0].kind != "start":
        return [branches]
    start, *rest = branches[0]
    parts: list[Branches] = []
    while rest and rest[0].kind in ("ahead", "not ahead") and len(parts) < _MAX_CONDITIONS:
        look = rest.pop(0)
        parts.append(
            [(start, Node("group", "(?:", look.branches) if look.kind == "ahead" else look)]
        )
    return [*parts, [(start, *rest)]]
