"""Gives pods their adapters through a ConfigMap, so that editing the list changes no template.

The ConfigMap has one list for each base model that pods run, as an adapter fits only its base.
"""

import contextlib
import json
import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from arriero.planning.adapters import MAX_ADAPTERS, AdapterEntry, decode_entries, encode_entries
from arriero.planning.errors import OptionError
from arriero_operator.api.adapters import Adapter
from arriero_operator.api.sources import OBJECT_NAME, claim_and_path
from arriero_operator.api.spec import ModelSpec, Spec
from arriero_operator.api.wording import ADAPTER_CLAIMS_PATH
from arriero_operator.objects import names
from arriero_operator.objects.names import Json
from arriero_operator.render.common import child

SUFFIX = "-adapters"
LISTS_PATH = "/mnt/adapter-list"


def list_for(model: ModelSpec) -> str:
    """The key of this base model's list in the ConfigMap."""
    return names.digest([model.source, model.revision]) + ".json"


def mount_adapters(pod: Json, name: str, spec: Spec) -> None:
    """Mounts the lists and the adapters' claims, in the spec of a pod that has its own claims."""
    volumes, mounts = pod["volumes"], pod["containers"][0]["volumeMounts"]
    # Not optional, so that pods keep their list if the ConfigMap is deleted.
    volumes.append({"name": "adapter-list", "configMap": {"name": names.child_name(name + SUFFIX)}})
    mounts.append({"name": "adapter-list", "mountPath": LISTS_PATH, "readOnly": True})
    for claim in sorted(spec.adapter_claims):
        source = {"claimName": claim, "readOnly": True}
        volumes.append({"name": f"adapters-{names.digest(claim)}", "persistentVolumeClaim": source})
    # The model's and the cache's claims too, so that an adapter on them needs no new pod.
    for volume in volumes:
        if held := volume.get("persistentVolumeClaim"):
            path = f"{ADAPTER_CLAIMS_PATH}/{held['claimName']}"
            mounts.append({"name": volume["name"], "mountPath": path, "readOnly": True})


def pod_annotations(spec: Spec) -> dict[str, str]:
    """What `list_of` and `claims_of` read, as the informer cache keeps no pod's spec."""
    claims = ",".join(sorted(spec.adapter_claims))
    given = {names.ADAPTER_LIST_KEY: list_for(spec.model), names.ADAPTER_CLAIMS_KEY: claims}
    return {key: value for key, value in given.items() if value}


def list_of(pod: Json) -> str | None:
    """The list that a pod or a template follows. A podTemplate may have put anything there."""
    key = str(pod["metadata"].get("annotations", {}).get(names.ADAPTER_LIST_KEY))
    return key if re.fullmatch(r"[0-9a-f]{16}\.json", key) else None


def claims_of(pod: Json) -> set[str]:
    """The claims that a pod or a template mounts only for adapters."""
    claims = str(pod["metadata"].get("annotations", {}).get(names.ADAPTER_CLAIMS_KEY, ""))
    return {claim for claim in claims.split(",") if re.fullmatch(OBJECT_NAME, claim)}


def entry_id(owner: Json, adapter: Adapter, replace_digest: str) -> str:
    """The uid keeps it from those who may not read the resource. `_edit_of` reads one half."""
    return "".join(
        names.digest([owner["uid"], part]) for part in (adapter.to_json(), replace_digest)
    )


def _edit_of(entry: AdapterEntry) -> str:
    """What the user wrote in model.adapters, whatever has been pinned or replaced since."""
    return (entry.id or "")[:16]


def entry_of(adapter: Adapter, id_: str, pin: str | None) -> AdapterEntry:
    parts = claim_and_path(adapter.source)
    source = str(PurePosixPath(ADAPTER_CLAIMS_PATH, *parts)) if parts else adapter.source
    return AdapterEntry(adapter.name, source, pin or adapter.revision, id_)


def render_config_map(
    owner: Json,
    model: ModelSpec,
    entries: list[AdapterEntry],
    pins: Mapping[str, str],
    in_use: Collection[str],
    live: Json | None,
) -> Json:
    """`in_use` has the lists that pods follow, or would after a rollback.

    The pods of an earlier base get every edit but the one that came with the change of base. So
    they serve their own adapters until they stop, and not those made for their successors.
    """
    current = list_for(model)
    recorded = (live or {}).get("metadata", {}).get("annotations", {})
    before = entries
    if recorded.get(names.ADAPTER_LIST_KEY) == current:
        before = _stored(live, current, entries)
    data = {
        key: encode_entries(_edited(_stored(live, key, entries), before, entries))
        for key in sorted(in_use)
    }
    data[current] = encode_entries(entries)
    config_map = child("v1", "ConfigMap", owner, data, SUFFIX)
    config_map["data"] = config_map.pop("spec")
    config_map["metadata"]["annotations"] |= {
        names.ADAPTER_LIST_KEY: current,
        names.ADAPTER_PINS_KEY: json.dumps(pins, sort_keys=True),
    }
    return config_map


def _stored(live: Json | None, key: str, default: list[AdapterEntry]) -> list[AdapterEntry]:
    with contextlib.suppress(KeyError, OptionError):
        return decode_entries((live or {})["data"][key].encode())
    return default


def _edited(
    own: list[AdapterEntry], before: list[AdapterEntry], after: list[AdapterEntry]
) -> list[AdapterEntry]:
    """`own`, with the edit that made `after` out of `before`."""
    removed = {entry.name for entry in before} - {entry.name for entry in after}
    withheld = set(map(_edit_of, before)) - set(map(_edit_of, own))
    by_name = {entry.name: entry for entry in own if entry.name not in removed}
    by_name |= {entry.name: entry for entry in after if _edit_of(entry) not in withheld}
    return list(by_name.values())[:MAX_ADAPTERS]
