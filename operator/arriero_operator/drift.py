"""Decides whether a live object needs a write, so that a settled cluster gets none."""

from typing import Any

from kubernetes.utils.quantity import parse_quantity

from arriero_operator.names import Json


def is_owned(live: Json, owner_uid: str) -> bool:
    references = live["metadata"].get("ownerReferences", [])
    return any(ref["uid"] == owner_uid and ref.get("controller") for ref in references)


def is_current(live: Json, desired: Json) -> bool:
    """Whether `live` has all that `desired` sets. Defaults and others' additions do not count.

    A field that we no longer set is noticed too, since the digest annotation changes.
    """
    return _contains(live, desired, key="")


def _contains(live: Any, desired: Any, key: str) -> bool:
    if isinstance(desired, dict):
        if not isinstance(live, dict):
            return False
        if key in ("requests", "limits"):
            # The API server respells quantities: "0.5" comes back as "500m".
            return all(
                name in live and _amount(live[name]) == _amount(amount)
                for name, amount in desired.items()
            )
        return all(_contains(live.get(name), value, name) for name, value in desired.items())
    if isinstance(desired, list) and desired and isinstance(desired[0], dict):
        # Server-side apply merges lists of objects, so they may hold others' items, in any order.
        return all(any(_contains(item, wanted, key) for item in live or ()) for wanted in desired)
    return bool(live == desired)


def _amount(quantity: int | str) -> object:
    return parse_quantity(quantity)  # type: ignore[no-untyped-call]
