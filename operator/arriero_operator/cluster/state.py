"""The cluster as the operator sees it, so that a reconcile reads nothing from the API server."""

import json
import threading
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from arriero_operator import names, pods
from arriero_operator.cluster.kube import Kube
from arriero_operator.cluster.mirror import Mirror, key_of, version_of
from arriero_operator.names import Json, Key
from arriero_operator.placement.ledger import Ledger, Tenant
from arriero_operator.placement.nodes import Node, read_node
from arriero_operator.quantities import pod_requests

CHILD_KINDS = ("Deployment", "Service", "Job", "PodDisruptionBudget")
KINDS = ("Node", "Pod", *CHILD_KINDS, names.KIND)


def selector_for(kind: str) -> str:
    """Every pod counts against a node, but only our own children matter."""
    return names.OWNER_KEY if kind in CHILD_KINDS else ""


@dataclass(frozen=True, slots=True)
class _Stored:
    owner: Key | None
    text: bytes | None
    """JSON, which takes a tenth of the memory that dictionaries do."""
    tenant: Tenant | None = None


class ClusterState:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Hold it from reading the ledger until the room that was found is promised."""
        self.ledger = Ledger()
        self.hungry: set[Key] = set()
        """Services that lack room, and so hear of each change in capacity."""
        self.homeless: dict[Key, datetime] = {}
        """Since when each service has had no node. A restart gives them all their time again."""
        self._pods_of: defaultdict[Key, set[Key]] = defaultdict(set)
        self._capacity_changed = False
        self._mirrors: dict[str, Mirror[Any]] = {
            "Node": Mirror(read_node, self._node_changed),
            "Pod": Mirror(_read_pod, self._pod_changed),
            names.KIND: Mirror(_read_object, lambda key, *_: {key}),
            **{kind: Mirror(_read_object, _owners) for kind in CHILD_KINDS},
        }

    def put(self, kind: str, body: Json) -> set[Key]:
        """This and `drop` return the InferenceServices that the change concerns."""
        with self.lock:
            return self._mirrors[kind].put(body)

    def drop(self, kind: str, body: Json) -> set[Key]:
        with self.lock:
            return self._mirrors[kind].drop(key_of(body), version_of(body))

    def relist(self, kube: Kube, kind: str, namespace: str | None) -> tuple[set[Key], int]:
        """Also returns the latest version that only this list has shown us, or 0."""
        mirror, concerned, keys, missed, version = self._mirrors[kind], set(), set(), 0, 0
        for page in kube.pages(kind, namespace, selector_for(kind)):
            version = version_of(page)
            for body in page["items"]:
                keys.add(key_of(body))
                with self.lock:
                    missed = max(missed, version_of(body) * mirror.is_news(body))
                    concerned |= mirror.put(body)
        with self.lock:
            return concerned | mirror.keep_only(keys, namespace, version), missed

    def get(self, kind: str, key: Key) -> Json | None:
        stored = self._mirrors[kind].values.get(key)
        return dict(json.loads(stored.text)) if stored and stored.text else None

    def resources(self) -> list[Key]:
        with self.lock:
            return list(self._mirrors[names.KIND].values)

    def pods_of(self, owner: Key) -> list[Json]:
        with self.lock:
            keys = sorted(self._pods_of.get(owner, ()))
        return [pod for key in keys if (pod := self.get("Pod", key))]

    def take_hungry(self) -> set[Key]:
        """Those to wake, if capacity has changed since the last call."""
        with self.lock:
            changed, self._capacity_changed = self._capacity_changed, False
            return set(self.hungry) if changed else set()

    def release(self, owner: Key) -> None:
        """For a service that will have no new pods for now."""
        with self.lock:
            self._capacity_changed |= self.ledger.promised(owner) > 0
            self.ledger.release(owner)
            self.hungry.discard(owner)
            self.homeless.pop(owner, None)

    def note_freed(self) -> None:
        self._capacity_changed = True

    def _node_changed(self, key: Key, old: Node | None, new: Node | None) -> set[Key]:
        self._capacity_changed = True
        # What was promised on a node that has changed may no longer be there.
        concerned = self.ledger.remove_node(key[1]) if old else set()
        if new:
            self.ledger.nodes[new.name] = new
        return concerned

    def _pod_changed(self, key: Key, old: _Stored | None, new: _Stored | None) -> set[Key]:
        before, after = (stored.tenant if stored else None for stored in (old, new))
        if before != after:
            if before:
                self.ledger.remove(before)
                self._capacity_changed = True
            if after:
                self.ledger.add(after)
        if old and old.owner:
            self._pods_of[old.owner].discard(key)
            if not self._pods_of[old.owner]:
                del self._pods_of[old.owner]
        if new and new.owner:
            self._pods_of[new.owner].add(key)
        return _owners(key, old, new)


def _owners(key: Key, old: _Stored | None, new: _Stored | None) -> set[Key]:
    return {stored.owner for stored in (old, new) if stored and stored.owner}


def _owner(metadata: Json) -> Key | None:
    references = [r["name"] for r in metadata.get("ownerReferences", ()) if r["kind"] == names.KIND]
    name = metadata.get("annotations", {}).get(names.OWNER_KEY) or next(iter(references), None)
    return (metadata["namespace"], name) if name else None


def _encode(body: Json) -> bytes:
    metadata = {key: value for key, value in body["metadata"].items() if key != "managedFields"}
    return json.dumps(body | {"metadata": metadata}, separators=(",", ":")).encode()


def _read_object(body: Json) -> _Stored:
    return _Stored(_owner(body["metadata"]), _encode(body))


def _read_pod(body: Json) -> _Stored:
    owner, node = _owner(body["metadata"]), body["spec"].get("nodeName")
    tenant = None
    if node and not pods.has_ended(body):
        tenant = Tenant(node, pod_requests(body["spec"]), owner if pods.is_server(body) else None)
    return _Stored(owner, owner and _encode(body | {"spec": {"nodeName": node}}), tenant)
