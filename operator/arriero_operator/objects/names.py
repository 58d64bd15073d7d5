"""The names that tie an InferenceService to its objects."""

import hashlib
import itertools
import json
import re
from collections.abc import Container, Iterator
from typing import Any

# A Kubernetes object, or a part of one, as the API server sends it.
Json = dict[str, Any]
# A namespace and a name.
Key = tuple[str, str]

GROUP = "arriero.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceService"
PLURAL = "inferenceservices"
OPERATOR = "arriero-operator"

# On every child and pod. The label holds `child_name`; the annotation holds the owner's own name,
# which may be too long for a label.
OWNER_KEY = f"{GROUP}/inference-service"
# A digest of what the operator rendered, on children and on the pod template.
DIGEST_KEY = f"{GROUP}/digest"
# On pods: the id of the pool that they were made for.
POOL_KEY = f"{GROUP}/pool"
# On pods: the limits that the operator added, as their namespace demands them.
LIMITS_KEY = f"{GROUP}/limits"
# On the Deployment, or the groups' Service: copies from the status, which a restore loses.
MODEL_KEY = f"{GROUP}/model"
PLACEMENT_KEY = f"{GROUP}/placement"
# On a Deployment whose count is left to the gateway: a copy of spec.autoscaling.
AUTOSCALING_KEY = f"{GROUP}/autoscaling"
# On the pods of a replica that spans hosts: the name of its StatefulSet.
GROUP_KEY = f"{GROUP}/group"
# On the same pods: an id of the group that is unique across namespaces.
GROUP_ID_KEY = f"{GROUP}/group-id"
# On that StatefulSet: the TPU slices that had room when it was made.
SLICES_KEY = f"{GROUP}/slices"
# On pods: which list of adapters they follow. On the lists' ConfigMap: that of the present spec.
ADAPTER_LIST_KEY = f"{GROUP}/adapter-list"
# On the same pods: the claims that they mount only for adapters.
ADAPTER_CLAIMS_KEY = f"{GROUP}/adapter-claims"
# On those that run: the ConfigMap's version.
ADAPTERS_VERSION_KEY = f"{GROUP}/adapters-version"
# On that ConfigMap: a copy of the revisions in status.adapters.
ADAPTER_PINS_KEY = f"{GROUP}/adapter-pins"
POD_INDEX_KEY = "apps.kubernetes.io/pod-index"  # Kubernetes sets it.
# Users change this on an InferenceService to have it placed again.
REPLACE_KEY = f"{GROUP}/replace"
COMPONENT_KEY = "app.kubernetes.io/component"

GROUP_SUFFIX = "-group"
WANTED_GROUPS = "wantedGroups"  # The one field of the status that the gateway writes.

CONTAINER = "runtime"
ROUTER = "router"
HTTP_PORT = 8080
GRPC_PORT = 50051
PORT_BEHIND_ROUTER = 8081  # The runtime's, for probes and metrics. It is not in the Service.
COORDINATOR_PORT = 7077

_MAX_GROUP_STEM = 46  # A StatefulSet's name is at most 52 long: a label adds a hash to it.


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def child_name(name: str) -> str:
    """The resource's own name if it is valid for a Service, or else a similar, unique one."""
    if re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
        return name
    stem = name.replace(".", "-")
    if not stem[0].isalpha():
        stem = f"m-{stem}"
    return f"{stem[:54].rstrip('-')}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def pod_labels(name: str) -> dict[str, str]:
    """Selects the pods that serve. A Deployment's selector is immutable, so never change these."""
    return {OWNER_KEY: child_name(name), COMPONENT_KEY: "server"}


def group_name(name: str, number: int) -> str:
    stem = child_name(name)
    if len(stem) > _MAX_GROUP_STEM:
        stem = f"{stem[: _MAX_GROUP_STEM - 9].rstrip('-')}-{digest(name)[:8]}"
    return f"{stem}-{number}"


def leader_labels(name: str, hosts: int) -> dict[str, str]:
    """Selects the pods that take requests: one for each replica."""
    return pod_labels(name) | ({POD_INDEX_KEY: "0"} if hosts > 1 else {})


def pod_selector(name: str, hosts: int) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(leader_labels(name, hosts).items()))


def unused_group_names(name: str, taken: Container[object]) -> Iterator[str]:
    numbered = (group_name(name, number) for number in itertools.count())
    return (each for each in numbered if each not in taken)
