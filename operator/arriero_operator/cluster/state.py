"""The cluster as the operator sees it, so that a reconcile reads nothing from the API server."""

import json
import threading
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from arriero_operator import names, pods
from arriero_operator.cluster.kube import Kube
from arriero_operator.cluster.mirror import Mirror, key_of, version_of
from arriero_operator.groups import Clocks
from arriero_operator.names import Json, Key
from arriero_operator.placement.ledger import Ledger, Tenant
from arriero_operator.placement.nodes import Node, read_node
from arriero_operator.quantities import pod_requests

CHILD_KINDS = (
    "Deployment",
    "StatefulSet",
    "Service",
    "Job",
    "PodDisruptionBudget",
    "NetworkPolicy",
    "ControllerRevision",
)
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
        self.settled: dict[Key, datetime] = {}
        """Since when each service has had no pod that holds room without serving."""
        self.group_clocks: dict[Key, Clocks] = {}
        self._owned: defaultdict[tuple[str, Key], set[Key]] = defaultdict(set)  # By kind and owner.
        self._capacity_changed = False
        self._mirrors: dict[str, Mirror[Any]] = {
            "Node": Mirror(read_node, self._node_changed),
            "Pod": Mirror(_read_pod, self._pod_changed),
            names.KIND: Mirror(_read_object, lambda key, *_: {key}),
            **{
                kind: Mirror(_read_object, partial(self._child_changed, kind))
                for kind in CHILD_KINDS
            },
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

    def record_holder(self, owner: Key) -> Json | None:
        """The child that has copies of the model and the placement.

        During a move to or from groups there are two, and only the Service is kept up to date.
        """
        namespace, name = owner
        service = self.get("Service", (namespace, names.child_name(name + names.GROUP_SUFFIX)))
        return service or self.get("Deployment", (namespace, names.child_name(name)))

    def resources(self) -> list[Key]:
        with self.lock:
            return list(self._mirrors[names.KIND].values)

    def owned(self, kind: str, owner: Key) -> list[Json]:
        with self.lock:
            keys = sorted(self._owned.get((kind, owner), ()))
        return [body for key in keys if (body := self.get(kind, key))]

    def pods_of(self, owner: Key) -> list[Json]:
        return self.owned("Pod", owner)

    def tenants(self, of_pods: list[Json]) -> list[Tenant]:
        stored = (self._mirrors["Pod"].values.get(key_of(pod)) for pod in of_pods)
        return [each.tenant for each in stored if each and each.tenant]

    def ready_nodes(self, of_pods: list[Json]) -> set[str]:
        nodes = (self.ledger.nodes.get(pod["spec"]["nodeName"]) for pod in of_pods)
        return {node.name for node in nodes if node and node.ready}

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
            self.settled.pop(owner, None)
            self.group_clocks.pop(owner, None)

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
        return self._child_changed("Pod", key, old, new)

    def _child_changed(
        self, kind: str, key: Key, old: _Stored | None, new: _Stored | None
    ) -> set[Key]:
        if old and old.owner:
            self._owned[kind, old.owner].discard(key)
            if not self._owned[kind, old.owner]:
                del self._owned[kind, old.owner]
        if new and new.owner:
            self._owned[kind, new.owner].add(key)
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
