"""The PersistentVolumeClaims that a spec names, and what their access modes mean for its pods."""

from arriero_operator.api.health import BlockedError, Health, Phase
from arriero_operator.api.spec import InvalidSpecError, Spec
from arriero_operator.kube.client import Kube
from arriero_operator.objects.names import Json


def read_claims(kube: Kube, namespace: str, spec: Spec) -> dict[str, Json]:
    claims = {}
    for name in sorted(spec.claims):
        if not (claim := kube.get("PersistentVolumeClaim", namespace, name)):
            message = f'There is no PersistentVolumeClaim "{name}" in this namespace: create it.'
            raise BlockedError(Health(Phase.STALLED, "ClaimNotFound", message))
        if spec.most_replicas > 1 and "ReadWriteOncePod" in claim["spec"]["accessModes"]:
            field = "autoscaling.maxReplicas" if spec.autoscaling else "replicas"
            raise InvalidSpecError(f'spec.{field}: only one pod can mount the claim "{name}".')
        claims[name] = claim
    return claims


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
