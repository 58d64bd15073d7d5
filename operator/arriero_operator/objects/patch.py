"""Kubernetes' strategic merge, for pod templates. The Python client has none."""

from typing import Any

from arriero_operator.objects.names import Json

# Lists that are merged item by item, and the key that identifies an item. Others are replaced.
MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes"), "name"),
    **dict.fromkeys(("imagePullSecrets", "resourceClaims", "schedulingGates"), "name"),
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
_ONE_SOURCE = ("env", "volumes")  # An item has one source, so a new source replaces the old.


def merge(base: Json, patch: Json) -> Json:
    """Returns a merged copy. null and `$patch: delete` remove, and `$patch: replace` replaces."""
    merged = {} if patch.get("$patch") == "replace" else dict(base)
    for key, value in patch.items():
        old = merged.get(key)
        if key == "$patch":
            continue
        if value is None or (isinstance(value, dict) and value.get("$patch") == "delete"):
            merged.pop(key, None)
        elif key in MERGE_KEYS and isinstance(value, list):
            merged[key] = _merge_items(key, old or [], value)
        elif isinstance(value, dict):
            merged[key] = merge(old if isinstance(old, dict) else {}, value)
        else:
            merged[key] = value
    return merged


def _merge_items(field: str, base: list[Json], patch: list[Any]) -> list[Json]:
    key, replace_all = MERGE_KEYS[field], {"$patch": "replace"}
    items = {} if replace_all in patch else {item[key]: item for item in base}
    for item in patch:
        if item == replace_all:
            continue
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise ValueError(f"give each item of {field} its {key}")
        old = items.get(item[key], {})
        if item.get("$patch") == "delete":
            items.pop(item[key], None)
        elif field in _ONE_SOURCE and item.keys() - old.keys():
            items[item[key]] = merge({}, item)
        else:
            items[item[key]] = merge(old, item)
    return list(items.values())
