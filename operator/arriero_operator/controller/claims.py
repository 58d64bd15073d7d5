"""The PersistentVolumeClaims that a spec names, and what their access modes mean for its pods."""

from collections.abc import Collection

from arriero_operator.api.health import BlockedError, Health, Phase
from arriero_operator.api.spec import InvalidSpecError, Spec
from arriero_operator.kube.client import Kube
from arriero_operator.objects.names import Json

ADAPTER_REASONS = "ClaimNotFound", "ClaimNotBound", "ClaimNotShared"


def read_claims(kube: Kube, namespace: str, spec: Spec) -> dict[str, Json]:
    claims = {}
    for name in sorted(spec.claims):
        if not (claim := kube.get("PersistentVolumeClaim", namespace, name)):
            raise BlockedError(_not_found(name))
        if _is_too_exclusive(claim, spec):
            field = "autoscaling.maxReplicas" if spec.autoscaling else "replicas"
            raise InvalidSpecError(f'spec.{field}: only one pod can mount the claim "{name}".')
        claims[name] = claim
    return claims


def problems_for_adapters(
    kube: Kube, namespace: str, spec: Spec, hosts: int, mounted: Collection[str]
) -> dict[str, Health]:
    """The adapters' claims that would keep pods from starting, or crowd them onto one node.

    Pods have those in `mounted` already, so they are on one node if these demand it.
    """
    if not spec.adapter_claims:
        return {}
    found = {name: kube.get("PersistentVolumeClaim", namespace, name) for name in spec.claims}
    held = {n: c for n, c in found.items() if c and (n in mounted or n not in spec.adapter_claims)}
    is_spread = hosts > 1 or (spec.most_replicas > 1 and not is_tied_to_one_node(held))
    problems = {}
    for name in spec.adapter_claims:
        if not (claim := found[name]) or "deletionTimestamp" in claim["metadata"]:
            problems[name] = _not_found(name)
        elif claim.get("status", {}).get("phase") in ("Pending", "Lost"):
            message = f'The claim "{name}" has no volume: mount it in a pod that fills it.'
            problems[name] = Health(Phase.STALLED, "ClaimNotBound", message)
        elif (is_spread and not _is_shared(claim)) or _is_too_exclusive(claim, spec):
            message = f'Not every pod can mount the claim "{name}": use one that is ReadOnlyMany.'
            problems[name] = Health(Phase.STALLED, "ClaimNotShared", message)
    return problems


def _is_too_exclusive(claim: Json, spec: Spec) -> bool:
    return spec.most_replicas > 1 and "ReadWriteOncePod" in claim["spec"]["accessModes"]


def _not_found(name: str) -> Health:
    message = f'There is no PersistentVolumeClaim "{name}" in this namespace: create it.'
    return Health(Phase.STALLED, "ClaimNotFound", message)


def _is_shared(claim: Json) -> bool:
    return bool({"ReadWriteMany", "ReadOnlyMany"} & set(claim["spec"]["accessModes"]))


def is_tied_to_one_node(claims: dict[str, Json]) -> bool:
    return not all(map(_is_shared, claims.values()))


def cache_for_inspection(spec: Spec, claims: dict[str, Json]) -> str | None:
    """The cache claim for the inspect pod to mount, which lets a cluster work offline.

    A claim's first pod decides its zone, and the inspect pod runs anywhere. So it mounts only a
    claim that is already bound and that all nodes share.
    """
    claim = claims[spec.cache.claim_name] if spec.cache else None
    if claim and _is_shared(claim) and claim.get("status", {}).get("phase") == "Bound":
        return str(claim["metadata"]["name"])
    return None
