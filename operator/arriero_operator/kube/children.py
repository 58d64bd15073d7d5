"""Writes one InferenceService's children, and nobody else's objects."""

import logging

from arriero_operator.api.health import BlockedError, Health, Phase
from arriero_operator.kube import drift
from arriero_operator.kube.cache import KINDS, InformerCache
from arriero_operator.kube.client import ApiError, Kube
from arriero_operator.kube.store import key_of
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json
from arriero_operator.objects.patch import merge

logger = logging.getLogger(__name__)

_RESTARTED_KEY = "kubectl.kubernetes.io/restartedAt"


class Children:
    def __init__(self, kube: Kube, cache: InformerCache, owner: Json) -> None:
        """`owner` is the InferenceService's metadata."""
        self._kube = kube
        self._cache = cache
        self._owner = owner

    def cached(self, kind: str, suffix: str = "") -> Json | None:
        """The child of this kind, from the informer cache."""
        key = self._owner["namespace"], names.child_name(self._owner["name"] + suffix)
        live = self._cache.get(kind, key)
        return live if live and drift.is_owned(live, self._owner) else None

    def all(self, kind: str) -> list[Json]:
        labelled = self._cache.owned(kind, (self._owner["namespace"], self._owner["name"]))
        return [live for live in labelled if drift.is_owned(live, self._owner)]

    def apply(self, objects: list[Json]) -> list[Json]:
        """Applies the objects and returns the live ones. Writes none if any name is taken."""
        found = [self.find(desired["kind"], desired["metadata"]["name"]) for desired in objects]
        return [self.apply_over(*each) for each in zip(objects, found, strict=True)]

    def dry_run(self, objects: list[Json]) -> None:
        """Raises what `apply` would, and changes nothing."""
        for desired in objects:
            live = self.find(desired["kind"], desired["metadata"]["name"])
            if live and drift.is_current(live, desired):
                continue
            try:
                self._kube.apply(desired, force=live is not None, dry_run=True)
            except ApiError as error:
                if live is None or "Duplicate value" not in str(error):  # `apply` handles it.
                    raise

    def create(self, body: Json) -> None:
        logger.info("Creating %s %s/%s.", body["kind"], *key_of(body))
        self._cache.put(body["kind"], self._kube.create(body))

    def share_replicas_ownership(self, deployment: Json) -> None:
        """Gives spec.replicas a second field manager, or it would reset to 1 when we omit it."""
        metadata = {key: deployment["metadata"][key] for key in ("name", "namespace", "uid")}
        body = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata}
        body["spec"] = {"replicas": deployment["spec"]["replicas"]}
        self._kube.apply(body, force=False, manager=f"{names.OPERATOR}-handover")

    def shrink_replica_set(self, name: str, replicas: int) -> None:
        """Scales down an old revision's ReplicaSet, which a rollout never scales up again."""
        logger.info("Scaling ReplicaSet %s/%s to %d.", self._owner["namespace"], name, replicas)
        metadata = {"namespace": self._owner["namespace"], "name": name}
        self._kube.scale("ReplicaSet", metadata, replicas, names.OPERATOR)

    def remove(self, kind: str, name: str) -> None:
        key, is_watched = (self._owner["namespace"], name), kind in KINDS
        live = self._cache.get(kind, key) if is_watched else self._kube.get(kind, *key)
        if live and drift.is_owned(live, self._owner):
            logger.info("Deleting %s %s/%s.", kind, *key)
            self._kube.delete(kind, live["metadata"])
            if is_watched:
                self._cache.drop(kind, live)

    def find(self, kind: str, name: str) -> Json | None:
        """The live child. Raises `BlockedError` if the name is taken."""
        key = self._owner["namespace"], name
        # The watches show only objects with our label.
        live = (self._cache.get(kind, key) if kind in KINDS else None) or self._kube.get(kind, *key)
        if live is None or drift.is_owned(live, self._owner):
            return live
        if drift.is_left_over(live, self._owner):
            message = f'The {kind} "{key[1]}" of an earlier InferenceService is being deleted.'
            raise BlockedError(Health(Phase.PROGRESSING, "Progressing", message))
        message = (
            f'The {kind} "{key[1]}" belongs to something else: '
            "delete it, or give this InferenceService another name."
        )
        raise BlockedError(Health(Phase.STALLED, "NameConflict", message))

    def apply_over(self, desired: Json, live: Json | None) -> Json:
        """Takes what `find` returned, and returns that same object if it needs no write."""
        if live and drift.is_current(live, desired):
            return live
        logger.info("Applying %s %s/%s.", desired["kind"], *key_of(desired))
        # Somebody else's object may have appeared since we looked. The server refuses to change it,
        # as a create is not forced and an update carries the uid.
        if live:
            desired = desired | {"metadata": desired["metadata"] | {"uid": live["metadata"]["uid"]}}
        undone = live is not None and self._is_undone(live, desired)
        try:
            applied = self._kube.apply(desired, force=live is not None)
        except ApiError as error:
            if live is None or "Duplicate value" not in str(error):
                raise
            # Apply merges ports by number, so one that was renumbered by hand duplicates ours.
            self._kube.overwrite(desired)
            applied = self._kube.apply(desired, force=True)
        if undone:
            # After `kubectl rollout undo`, kubectl owns the old revision's fields, and an apply
            # would keep them. Only restartedAt should stay, as the serving pods have it.
            stamp = applied["spec"]["template"]["metadata"]["annotations"].get(_RESTARTED_KEY)
            template = {"metadata": {"annotations": {_RESTARTED_KEY: stamp}}}
            # An undo brings back annotations too, and the gateway would obey this one.
            extra = applied["metadata"]["annotations"].keys() - desired["metadata"]["annotations"]
            restored = merge(desired, {"spec": {"template": template}})
            applied = self._kube.replace_template(restored, extra & {names.AUTOSCALING_KEY})
        if desired["kind"] in KINDS:
            self._cache.put(desired["kind"], applied)
        return applied

    def _is_undone(self, live: Json, desired: Json) -> bool:
        if desired["kind"] != "Deployment":
            return False
        if pods.digest(live["spec"]["template"]) == pods.digest(desired["spec"]["template"]):
            return False
        whole = self._kube.get("Deployment", *key_of(live))  # The cache has no managedFields.
        return whole is not None and drift.is_undone(whole)
