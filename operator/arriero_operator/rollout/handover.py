"""A move between single pods and groups, which no one Deployment can roll. Pure.

The old kind keeps the Service until the new one serves as many replicas, if both have room.
"""

from collections import Counter
from collections.abc import Callable

from arriero_operator.api.spec import Spec
from arriero_operator.objects import names, pods
from arriero_operator.objects.names import Json
from arriero_operator.rollout.strategy import Headroom, lacks_capacity

_HASH_KEY = "pod-template-hash"  # Kubernetes sets it on a Deployment's pods.


def replicas_to_keep(own: list[Json], last_good_digest: object) -> list[Json]:
    """The first pod of each replica that serves, or that may only be restarting."""
    staying = (pod for pod in own if pod["spec"]["nodeName"] and not pods.is_terminating(pod))
    return [
        p
        for p in filter(_is_leader, staying)
        if pods.is_ready(p) or pods.digest(p) == last_good_digest
    ]


def is_due(spec: Spec, old: list[Json], new: list[Json]) -> bool:
    """Whether the Service should switch from the `old` replicas to the `new` kind of pods."""
    return sum(_is_leader(pod) and pods.is_serving(pod) for pod in new) >= min(
        spec.replicas, len(old)
    )


def needs_room(spec: Spec, new: list[Json], headroom: Callable[[], Headroom]) -> bool:
    """Whether the old kind must stop before the new one can go on."""
    if spec.rollout.strategy != "Auto":
        return spec.rollout.strategy == "Replace"
    pending = list(filter(pods.unschedulable_since, new))
    if pending and not any(map(lacks_capacity, pending)):
        return False
    room = headroom()
    return room.freeing_helps and not room.may_surge


def selector(name: str, to_groups: bool, own: list[Json]) -> dict[str, str]:
    """The Service's selector.

    A group's workers answer no requests, and only the template hash tells single pods from them.
    """
    labels = names.leader_labels(name, 2 if to_groups else 1)
    if to_groups or not any(pods.group_of(pod) and not pods.is_terminating(pod) for pod in own):
        return labels
    serving = (pod["metadata"]["labels"] for pod in own if pods.is_serving(pod))
    hashes = Counter(each[_HASH_KEY] for each in serving if _HASH_KEY in each)
    return labels | {_HASH_KEY: hashes.most_common(1)[0][0]} if hashes else labels


def _is_leader(pod: Json) -> bool:
    return bool(pod["metadata"]["labels"].get(names.POD_INDEX_KEY, "0") == "0")
