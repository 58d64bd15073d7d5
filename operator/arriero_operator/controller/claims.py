"""The PersistentVolumeClaims that a spec names, and what their access modes mean for its pods."""

from arriero_operator.api.health import BlockedError, Health, Phase
from arriero_operator.api.spec import InvalidSpecError, Spec
from arriero_operator.kube.client import Kube
from arriero_operator.objects.names import Json


def read_claims(kube: Kube, namespace: str, spec: Spec) -> dict[str, Json]:
    claims = {}
    for name in sorted(spec.claims):
        if not (claim := kube.get("PersistentVolumeClaim", namespace, name)):
            raise BlockedError(_not_found(name))
        if spec.most_replicas > 1 and "ReadWriteOncePod" in claim["spec"]["accessModes"]:
            field = "autoscaling.maxReplicas" if spec.autoscaling else "replicas"
            raise InvalidSpecError(f'spec.{field}: only one pod can mount the claim "{name}".')
        claims[name] = claim
    return claims


def problem_for_adapters(name: str, claim: Json | None, spec: Spec, hosts: int) -> Health | None:
    """Why the spec's pods could not start with this claim mounted."""
    if not claim or "deletionTimestamp" in claim["metadata"]:
        return _not_found(name)
    is_for_one_pod = "ReadWriteOncePod" in claim["spec"]["accessModes"]
    if (is_for_one_pod and spec.most_replicas > 1) or (hosts > 1 and not _is_shared(claim)):
        message = f'Not every pod can mount the claim "{name}": use one that is ReadOnlyMany.'
        return Health(Phase.STALLED, "ClaimNotShared", message)
    return None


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
