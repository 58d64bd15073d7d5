"""How Kubernetes objects become models. tests/e2e covers the watches and the scaling."""

import pytest

from arriero_gateway.cluster.catalog import ClusterCatalog
from arriero_gateway.errors import GatewayError
from arriero_operator.objects import names


def deploy(catalog, namespace, name, address, uid="u1", replicas=1, **resource):
    child = namespace, names.child_name(name)
    metadata = {"name": name, "namespace": namespace, "uid": "u1"}
    metadata["creationTimestamp"] = "2026-01-01T00:00:00Z"
    deployment = {
        "name": child[1],
        "namespace": namespace,
        "resourceVersion": "1",
        "annotations": {names.OWNER_KEY: name},
        "ownerReferences": [{"uid": uid, "controller": True}],
    }
    endpoints = {
        "metadata": {"labels": {"kubernetes.io/service-name": child[1]}},
        "addressType": "IPv6" if ":" in address else "IPv4",
        "ports": [{"name": "grpc", "port": 50051}, {"name": "http", "port": 8080}],
        "endpoints": [
            {"addresses": [address], "conditions": {"ready": True}},
            {"addresses": ["10.9.9.9"], "conditions": {"ready": False, "terminating": True}},
        ],
    }
    catalog.slice_changed((namespace, f"{child[1]}-x"), endpoints)
    catalog.deployment_changed(child, {"metadata": deployment, "spec": {"replicas": replicas}})
    catalog.resource_changed((namespace, name), {"metadata": metadata, "spec": {}} | resource)


@pytest.fixture
def catalog():
    return ClusterCatalog(None, None, "home")


def status_of(call, *arguments):
    with pytest.raises(GatewayError) as refusal:
        call(*arguments)
    return refusal.value.status


def test_a_bare_name_means_the_default_namespace_and_no_other(catalog):
    deploy(catalog, "rival", "llama-3.1", "fd00::1")
    assert status_of(catalog.resolve, "llama-3.1") == 404
    deploy(catalog, "home", "llama-3.1", "10.0.0.1")
    assert catalog.resolve("llama-3.1").model.replicas.up == ["http://10.0.0.1:8080"]
    assert catalog.resolve("rival/llama-3.1").model.replicas.up == ["http://[fd00::1]:8080"]
    assert [model.id for model in catalog.models()] == ["home/llama-3.1", "rival/llama-3.1"]
    assert [status_of(catalog.resolve, name) for name in (None, ["a"], "", "/")] == [400] * 3 + [
        404
    ]


def test_adapters_behind_tgis_router_are_refused_at_once(catalog):
    spec = {"tgiRouter": {"image": "tgi"}, "model": {"adapters": []}}
    deploy(catalog, "home", "llm", "10.0.0.1", spec=spec)
    assert catalog.resolve("llm").model.id == "home/llm"
    spec["model"]["adapters"].append({"name": "sql"})
    deploy(catalog, "home", "llm", "10.0.0.1", spec=spec)
    assert [status_of(catalog.resolve, name) for name in ("llm", "llm:sql")] == [400, 400]


def test_the_pods_of_a_deleted_service_with_the_same_name_get_no_requests(catalog):
    deploy(catalog, "home", "llm", "10.0.0.1", uid="earlier")
    assert not catalog.resolve("llm").model.replicas.up
    assert status_of(catalog.resolve("llm").model.check_replica_expected) == 503


def test_nothing_is_held_for_a_stopped_or_deleted_model(catalog):
    deploy(catalog, "home", "llm", "10.0.0.1")
    model = catalog.resolve("llm").model
    catalog.slice_changed(("home", "llm-x"), None)
    assert not model.replicas.up
    model.check_replica_expected()
    catalog.resource_changed(("home", "llm"), None)
    assert (status_of(model.check_replica_expected), status_of(catalog.resolve, "llm")) == (
        503,
        404,
    )
    deploy(catalog, "home", "llm", "10.0.0.1", replicas=0)
    assert status_of(catalog.resolve("llm").model.check_replica_expected) == 503


def test_a_model_that_spans_hosts_needs_no_deployment(catalog):
    deploy(catalog, "home", "llm", "10.0.0.1")
    catalog.deployment_changed(("home", "llm"), None)
    assert not catalog.resolve("llm").model.replicas.up
    metadata = {"name": "llm", "namespace": "home", "uid": "u1", "resourceVersion": "2"}
    status = {"placement": {"pool": {"hosts": 2}}}
    catalog.resource_changed(("home", "llm"), {"metadata": metadata, "spec": {}, "status": status})
    assert catalog.resolve("llm").model.replicas.up == ["http://10.0.0.1:8080"]
