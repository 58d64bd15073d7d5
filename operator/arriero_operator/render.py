"""Spec -> Kubernetes objects. Pure: the same inputs give the same objects, so nothing restarts."""

import hashlib
import json
from typing import NamedTuple

from arriero_operator import names
from arriero_operator.config import Config
from arriero_operator.names import Json
from arriero_operator.pod import render_pod_spec
from arriero_operator.spec import Spec

# Scheduling and pulling the image come before the start-up probe begins to count.
SCHEDULE_AND_PULL_SECONDS = 600


class Children(NamedTuple):
    service: Json
    deployment: Json


def render(owner: Json, spec: Spec, config: Config, claims: list[Json]) -> Children:
    """`owner` is the InferenceService's metadata; `claims` are those of its claims that exist."""
    name = owner["name"]
    pod_spec = render_pod_spec(name, spec, config)
    service = {
        "selector": names.pod_labels(name),
        "ports": [
            {"name": "http", "port": names.HTTP_PORT, "targetPort": "http", "appProtocol": "http"},
            {"name": "grpc", "port": names.GRPC_PORT, "targetPort": "grpc", "appProtocol": "grpc"},
        ],
    }
    deployment = {
        "replicas": spec.replicas,
        "selector": {"matchLabels": names.pod_labels(name)},
        "strategy": _strategy(claims),
        "progressDeadlineSeconds": config.startup_seconds + SCHEDULE_AND_PULL_SECONDS,
        "revisionHistoryLimit": 2,
        "template": {"metadata": _marks(name, pod_spec), "spec": pod_spec},
    }
    return Children(
        _child("v1", "Service", owner, service), _child("apps/v1", "Deployment", owner, deployment)
    )


def _strategy(claims: list[Json]) -> Json:
    """Starts the new pod first, unless it could wait forever for a volume that the old one has."""
    shared = all(
        {"ReadWriteMany", "ReadOnlyMany"} & set(claim["spec"]["accessModes"]) for claim in claims
    )
    surge = 1 if shared else 0
    return {
        "type": "RollingUpdate",
        "rollingUpdate": {"maxSurge": surge, "maxUnavailable": 1 - surge},
    }


def _child(api_version: str, kind: str, owner: Json, spec: Json) -> Json:
    reference = {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "name": owner["name"],
        "uid": owner["uid"],
        "controller": True,
        "blockOwnerDeletion": True,
    }
    metadata = {
        "name": names.child_name(owner["name"]),
        "namespace": owner["namespace"],
        "ownerReferences": [reference],
        **_marks(owner["name"], spec),
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def _marks(name: str, spec: Json) -> Json:
    """The owner's own labels are not copied: Argo CD would take the children for its own."""
    digest = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:16]
    return {
        "labels": {
            **names.pod_labels(name),
            "app.kubernetes.io/name": "arriero-runtime",
            "app.kubernetes.io/managed-by": names.OPERATOR,
        },
        "annotations": {names.OWNER_KEY: name, names.DIGEST_KEY: digest},
    }
