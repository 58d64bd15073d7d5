"""The informer cache: the latest known state of each watched object, indexed by owner.

A reconcile reads watched kinds from here. It asks the API server only for claims, for the
adapters' ConfigMap, for a child that is not in the cache, and for a Deployment's managed fields.
"""

import json
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from arriero_operator.kube.client import Kube
from arriero_operator.kube.store import Store, key_of, version_of
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json, Key
from arriero_operator.objects.quantities import pod_requests
from arriero_operator.placement.capacity import BoundPod
from arriero_operator.placement.nodes import Node, read_node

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
    """The object as encoded JSON, which takes a tenth of the memory that dictionaries do."""
    bound_pod: BoundPod | None = None


class CapacityHandler(Protocol):
    """Is told, with the cache's lock held, of each change to a node or to a bound pod."""

    def node_changed(self, old: Node | None, new: Node | None) -> set[Key]:
        """Returns the InferenceServices to reconcile."""

    def pod_changed(self, old: BoundPod | None, new: BoundPod | None) -> None: ...


class InformerCache:
    def __init__(self, handler: CapacityHandler, lock: AbstractContextManager[object]) -> None:
        self._handler = handler
        self._lock = lock
        self._owned: defaultdict[tuple[str, Key], set[Key]] = defaultdict(set)  # By kind and owner.
        self._stores: dict[str, Store[Any]] = {
            "Node": Store(read_node, lambda _, old, new: handler.node_changed(old, new)),
            "Pod": Store(_read_pod, self._pod_changed),
            names.KIND: Store(_read_object, lambda key, *_: {key}),
            **{
                kind: Store(_read_object, partial(self._child_changed, kind))
                for kind in CHILD_KINDS
            },
        }

    def put(self, kind: str, body: Json) -> set[Key]:
        """This and `drop` return the InferenceServices that the change affects."""
        with self._lock:
            return self._stores[kind].put(body)

    def drop(self, kind: str, body: Json) -> set[Key]:
        with self._lock:
            return self._stores[kind].drop(key_of(body), version_of(body))

    def relist(self, kube: Kube, kind: str, namespace: str | None) -> tuple[set[Key], int]:
        """Returns the affected services, and the newest version that the watch missed, or 0."""
        store, affected, keys, missed, version = self._stores[kind], set(), set(), 0, 0
        for page in kube.pages(kind, namespace, selector_for(kind)):
            version = version_of(page)
            for body in page["items"]:
                keys.add(key_of(body))
                with self._lock:
                    missed = max(missed, version_of(body) * store.is_newer(body))
                    affected |= store.put(body)
        with self._lock:
            return affected | store.keep_only(keys, namespace, version), missed

    def get(self, kind: str, key: Key) -> Json | None:
        stored = self._stores[kind].values.get(key)
        return dict(json.loads(stored.text)) if stored and stored.text else None

    def annotated_child(self, owner: Key) -> Json | None:
        """The child whose annotations have copies of the model and the placement.

        During a move to or from groups there are two, and only the Service is kept up to date.
        """
        namespace, name = owner
        service = self.get("Service", (namespace, names.child_name(name + names.GROUP_SUFFIX)))
        return service or self.get("Deployment", (namespace, names.child_name(name)))

    def resources(self) -> list[Key]:
        with self._lock:
            return list(self._stores[names.KIND].values)

    def owned(self, kind: str, owner: Key) -> list[Json]:
        with self._lock:
            keys = sorted(self._owned.get((kind, owner), ()))
        return [body for key in keys if (body := self.get(kind, key))]

    def pods_of(self, owner: Key) -> list[Json]:
        return self.owned("Pod", owner)

    def bound_pods(self, of_pods: list[Json]) -> list[BoundPod]:
        stored = (self._stores["Pod"].values.get(key_of(pod)) for pod in of_pods)
        return [each.bound_pod for each in stored if each and each.bound_pod]

    def _pod_changed(self, key: Key, old: _Stored | None, new: _Stored | None) -> set[Key]:
        before, after = (stored.bound_pod if stored else None for stored in (old, new))
        if before != after:
            self._handler.pod_changed(before, after)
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
    bound_pod = None
    # A check's pod is tiny. Counting it could change the cores of the spec that it is checking.
    if node and not (pods.has_ended(body) or (owner and pods.is_check(body))):
        bound_pod = BoundPod(
            node, pod_requests(body["spec"]), owner if pods.is_server(body) else None
        )
    return _Stored(owner, owner and _encode(body | {"spec": {"nodeName": node}}), bound_pod)
