"""What the pinned transformers has, for a process that lacks it or cannot wait for its import.

`python -m tests.support.transformers_table` writes the file, and a test compares the two.
"""

import functools
import json
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_suffix(".json")


@functools.cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(FILE.read_text())
    return table


def is_causal(family: str) -> bool:
    """Whether torch can build a causal language model of it."""
    return family in _table()["causal"]


def is_known(family: str) -> bool:
    return is_causal(family) or family in _table()["others"]


def has_fixed_attention(family: str) -> bool:
    """Whether its causal model says that its attention cannot be replaced."""
    return family in _table()["fixed_attention"]


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A causal model's config, with its sizes under their usual names and none left out."""
    known = _table()["causal"].get(str(config.get("model_type")))
    if not known:
        return config
    renamed = {key: config[own] for own, key in known["aliases"].items() if own in config}
    return {**known["defaults"], **renamed, **config}
