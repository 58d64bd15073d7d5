"""Kubernetes quantities as whole numbers: millicores of CPU, and units of everything else."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from kubernetes.utils.quantity import parse_quantity

from arriero_operator.objects.names import Json

MIB, GIB = 1 << 20, 1 << 30
DISK = "ephemeral-storage"

Amounts = dict[str, int]


@lru_cache(maxsize=4096)
def amount(resource: str, quantity: float | str) -> int:
    """Parses a quantity. Raises ValueError if it is invalid."""
    value = parse_quantity(str(quantity))  # type: ignore[no-untyped-call]
    if not value.is_finite():
        raise ValueError(f"{quantity} is not a quantity")
    whole: int = math.ceil(value * 1000 if resource == "cpu" else value)
    return whole


def amounts(quantities: Mapping[str, float | str]) -> Amounts:
    return {resource: amount(resource, quantity) for resource, quantity in quantities.items()}


def to_quantity(resource: str, number: int) -> str:
    if resource == "cpu":
        return f"{number}m" if number % 1000 else str(number // 1000)
    for suffix, unit in (("Gi", GIB), ("Mi", MIB)):
        if number and not number % unit:
            return f"{number // unit}{suffix}"
    return str(number)


def humanize(resource: str, number: int) -> str:
    if resource == "cpu":
        return f"{number / 1000:g} cores"
    if resource in ("memory", DISK):
        return f"{number / GIB:.1f} GiB of {'disk' if resource == DISK else resource}"
    return f"{number} {resource}"


def pod_requests(spec: Json) -> Amounts:
    """A pod's effective requests, as kube-scheduler counts them."""
    running: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in spec.get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            running += _requests(container)
        else:
            starting |= running + _requests(container)
    for container in spec.get("containers", ()):
        running += _requests(container)
    whole_pod = amounts(spec.get("resources", {}).get("requests", {}))
    total = Counter(dict(running | starting) | whole_pod)
    return dict(total + Counter(amounts(spec.get("overhead", {}))), pods=1)


def _requests(container: Json) -> Counter[str]:
    resources = container.get("resources", {})
    return Counter(amounts(resources.get("limits", {}) | resources.get("requests", {})))
