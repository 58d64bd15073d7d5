"""Asks llguidance what it compiles, as that differs between its releases."""

import functools
import json
import re
from typing import Any

import llguidance

# One step of the lexer takes time in the square of these, and no limit of llguidance's ends it.
MAX_OPERATORS = 2000

_LITTLE_WORK = llguidance.LLParserLimits(initial_lexer_fuel=20_000, verbose_errors=False)
# The real compile has more fuel, and may find a branch that can be satisfied.
_NO_VERDICT = re.compile(r"too big|fuel|too many expressions|unsatisfiable", re.I)


def operator_count(pattern: str) -> int:
    return sum(map(pattern.count, "?*{("))


def compiles(schema: dict[str, Any]) -> bool:
    """For a few keywords with no `$ref`, which could overflow this thread's stack."""
    text = json.dumps(schema)
    return _remembered(text) if len(text) < 2000 else _compiles(text)


def _compiles(schema: str) -> bool:
    error = llguidance.LLMatcher.validate_grammar(f"start: %json {schema}", limits=_LITTLE_WORK)
    return not error or bool(_NO_VERDICT.search(error.partition("\n")[0]))


_remembered = functools.lru_cache(1024)(_compiles)
