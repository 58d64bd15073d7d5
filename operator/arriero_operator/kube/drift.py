"""Decides whether a live object is ours and needs a write, so that a settled cluster gets none."""

from typing import Any

from arriero_operator.objects import names
from arriero_operator.objects.names import Json
from arriero_operator.objects.quantities import amount

_WHOLE_MAPS = ("selector", "nodeSelector")  # An extra key in these changes what they mean.
_TRUE_IF_ABSENT = ("automountServiceAccountToken", "allowPrivilegeEscalation")


def is_owned(live: Json, owner: Json) -> bool:
    """A restore from a backup drops owner references, so an orphan is known by its annotation."""
    controller = _controller(live)
    return controller["uid"] == owner["uid"] if controller else _has_owner_annotation(live, owner)


def is_left_over(live: Json, owner: Json) -> bool:
    """Whether a deleted resource of the same name owns it, so it awaits garbage collection."""
    return _controller(live).get("apiVersion") == names.API_VERSION and _has_owner_annotation(
        live, owner
    )


def _controller(live: Json) -> Json:
    references: list[Json] = live["metadata"].get("ownerReferences", [])
    return next((reference for reference in references if reference.get("controller")), {})


def _has_owner_annotation(live: Json, owner: Json) -> bool:
    return bool(live["metadata"].get("annotations", {}).get(names.OWNER_KEY) == owner["name"])


def is_undone(deployment: Json) -> bool:
    """Whether somebody has put in another of our templates, as `kubectl rollout undo` does."""
    for entry in deployment["metadata"].get("managedFields", ()):
        owned = entry.get("fieldsV1", {})
        for key in ("spec", "template", "metadata", "annotations"):
            owned = owned.get(f"f:{key}", {})
        if entry["manager"] != names.OPERATOR and f"f:{names.DIGEST_KEY}" in owned:
            return True
    return False


def is_current(live: Json, desired: Json) -> bool:
    """Whether `live` has all that `desired` sets. Defaults and others' additions do not count.

    A field that we no longer set is noticed too, since the digest annotation changes.
    """
    # The items of a list come without their kind.
    parts = desired.keys() & {"metadata", "spec", "data"}
    return all(_contains(live.get(part), desired[part], part) for part in parts)


def _contains(live: Any, desired: Any, key: str) -> bool:
    if live is None and not desired:  # The API server drops most empty values.
        return key not in _TRUE_IF_ABSENT
    if isinstance(desired, dict) and key not in _WHOLE_MAPS:
        live = live if isinstance(live, dict) else {}
        if key in ("requests", "limits"):
            return all(_same_amount(live.get(name), value) for name, value in desired.items())
        return all(_contains(live.get(name), value, name) for name, value in desired.items())
    if isinstance(desired, list) and desired and isinstance(desired[0], dict):
        # Server-side apply merges lists of objects, so they may hold others' items, in any order.
        return all(any(_contains(item, wanted, key) for item in live or ()) for wanted in desired)
    return _same_amount(live, desired) if key == "sizeLimit" else bool(live == desired)


def _same_amount(live: Any, desired: Any) -> bool:
    """The API server respells quantities: "0.5" comes back as "500m"."""
    try:
        return live is not None and amount("cpu", live) == amount("cpu", desired)
    except (TypeError, ValueError):
        return False
