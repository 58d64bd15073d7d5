"""The list of adapters that a server follows, and the state that it reports for each.

The operator writes the first and reads the second. Readers ignore unknown keys.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, cast, get_args

from arriero.errors import OptionError

MAX_ADAPTERS = 64
MAX_LIST_BYTES = 1 << 20
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._/:-]{0,127}"
NAME_RULE = "1 to 128 letters, digits and . _ / : -, with a letter or a digit first"
STATES_PATH = "/health/adapters"
"""Takes ?id=... for each adapter, and reports only those. So it needs no API key."""

Phase = Literal["Loading", "Ready", "Failed"]


@dataclass(frozen=True)
class AdapterEntry:
    name: str
    source: str
    revision: str | None = None
    id: str | None = None
    """A token that others cannot guess, under which the server reports the adapter's state."""


@dataclass(frozen=True)
class AdapterState:
    id: str
    phase: Phase
    revision: str | None = None
    rank: int | None = None
    error: str | None = None
    """Why it failed, from `reports.encode_error`."""


def check_entries(entries: list[AdapterEntry]) -> None:
    if len(entries) > MAX_ADAPTERS:
        raise OptionError(f"There are {len(entries)} adapters; give at most {MAX_ADAPTERS}.")
    names = [entry.name for entry in entries]
    for name in names:
        if not re.fullmatch(NAME_PATTERN, name):
            raise OptionError(f"{name[:140]!r} is no name for an adapter; use {NAME_RULE}.")
        if names.count(name) > 1:
            raise OptionError(f"Two adapters are named {name!r}; rename one.")


def encode_entries(entries: Iterable[AdapterEntry]) -> str:
    return _encode(entries)


def decode_entries(data: bytes) -> list[AdapterEntry]:
    try:
        items = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _not_a_list(str(error)) from None
    if not isinstance(items, list):
        raise _not_a_list("it does not start with [")
    entries = [_entry(item, number) for number, item in enumerate(items, 1)]
    check_entries(entries)
    return entries


def _entry(item: object, number: int) -> AdapterEntry:
    given = item if isinstance(item, dict) else {}
    values = {field.name: given.get(field.name) for field in dataclasses.fields(AdapterEntry)}
    for key, value in values.items():
        is_left_out = value is None and key not in ("name", "source")
        if not (is_left_out or (isinstance(value, str) and value)):
            raise _not_a_list(f"entry {number} has no text as its {key}")
    return AdapterEntry(**cast(dict[str, str], values))


def _not_a_list(why: str) -> OptionError:
    shape = '{"name": ..., "source": ...}'
    return OptionError(f"The adapters are not a JSON list of {shape} ({why}); correct the file.")


def encode_states(states: Iterable[AdapterState]) -> str:
    return _encode(states)


def decode_states(body: bytes) -> list[AdapterState] | None:
    """None if the body is no such report, as from an older runtime."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        states = [
            AdapterState(
                str(item["id"]),
                item["phase"],
                item.get("revision") and str(item["revision"]),
                item["rank"] if type(item.get("rank")) is int else None,
                item.get("error") and str(item["error"]),
            )
            for item in json.loads(body)
        ]
        return [state for state in states if state.phase in get_args(Phase)]
    return None


def _encode(records: Iterable[AdapterEntry | AdapterState]) -> str:
    fields = map(dataclasses.asdict, records)
    return json.dumps([{k: v for k, v in each.items() if v is not None} for each in fields])
