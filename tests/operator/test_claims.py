"""What the access modes of a spec's claims allow."""

import pytest

from arriero_operator.api.health import BlockedError, Phase
from arriero_operator.api.spec import InvalidSpecError, parse_spec
from arriero_operator.controller.claims import (
    cache_for_inspection,
    is_tied_to_one_node,
    read_claims,
)
from tests.operator.fake_api import NAMESPACE, FakeApi
from tests.operator.specs import model

CACHED = model("pvc://models/llama") | {"cache": {"claimName": "cache"}}


def claims_of(spec, phase="Bound", **modes):
    api = FakeApi()
    for name, mode in modes.items():
        body = {"metadata": {"name": name}, "spec": {"accessModes": [mode]}}
        api.create({"kind": "PersistentVolumeClaim", **body, "status": {"phase": phase}})
    return read_claims(api, NAMESPACE, parse_spec(spec))


def test_a_missing_claim_stalls_the_service_and_is_named():
    with pytest.raises(BlockedError, match='"models"') as raised:
        claims_of(CACHED, cache="ReadWriteMany")
    health = raised.value.health
    assert (health.phase, health.reason) == (Phase.STALLED, "ClaimNotFound")


@pytest.mark.parametrize(
    ("scale", "field"),
    [
        ({"replicas": 2}, "replicas"),
        ({"autoscaling": {"maxReplicas": 2}}, "autoscaling.maxReplicas"),
    ],
)
def test_a_claim_for_one_pod_allows_one_replica(scale, field):
    modes = {"models": "ReadOnlyMany", "cache": "ReadWriteOncePod"}
    assert claims_of(CACHED, **modes).keys() == modes.keys()
    with pytest.raises(InvalidSpecError, match=f'^spec.{field}: .*"cache"'):
        claims_of(CACHED | scale, **modes)


@pytest.mark.parametrize(("cache", "tied"), [("ReadWriteMany", False), ("ReadWriteOnce", True)])
def test_one_unshared_claim_ties_all_replicas_to_a_node(cache, tied):
    assert is_tied_to_one_node(claims_of(CACHED, models="ReadOnlyMany", cache=cache)) == tied


@pytest.mark.parametrize(
    ("mode", "phase", "mounted"),
    [
        ("ReadWriteMany", "Bound", "cache"),
        ("ReadWriteMany", "Pending", None),
        ("ReadWriteOnce", "Bound", None),
    ],
)
def test_the_inspect_pod_mounts_only_a_bound_and_shared_cache(mode, phase, mounted):
    claims = claims_of(CACHED, phase, models="ReadOnlyMany", cache=mode)
    assert cache_for_inspection(parse_spec(CACHED), claims) == mounted
