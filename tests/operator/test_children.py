"""The operator writes its own children when they differ, and never anybody else's objects."""

import pytest

from arriero_operator.api.health import BlockedError, Phase
from arriero_operator.kube.children import Children
from arriero_operator.kube.client import ApiError
from arriero_operator.render.common import child
from tests.operator.fake_api import NAMESPACE, FakeApi

OWNER = {"namespace": NAMESPACE, "name": "llm", "uid": "owner"}


def service(suffix="", owner=OWNER, port=80):
    return child("v1", "Service", owner, {"ports": [{"port": port}]}, suffix)


@pytest.fixture
def api():
    return FakeApi()


@pytest.fixture
def children(api):
    return Children(api, api.state.cache, OWNER)


def test_only_a_child_that_differs_is_written(api, children):
    children.apply([service()])
    live = api.objects["Service", "llm"]
    live["spec"]["clusterIP"] = "10.0.0.1"  # The API server's default is not drift.
    api.store(live)
    children.apply([service()])
    assert len(api.writes) == 1
    live["spec"]["ports"] = [{"port": 81}]
    api.store(live)
    children.apply([service()])
    assert children.cached("Service")["spec"]["ports"] == [{"port": 80}]


def test_a_foreign_object_blocks_every_write_and_is_never_deleted(api, children):
    api.create({"kind": "Service", "metadata": {"namespace": NAMESPACE, "name": "llm"}})
    with pytest.raises(BlockedError) as raised:
        children.apply([service("-headless"), service()])
    health = raised.value.health
    assert (health.phase, health.reason) == (Phase.STALLED, "NameConflict")
    children.remove("Service", "llm")
    assert children.cached("Service") is None
    assert list(api.objects) == [("Service", "llm")]


def test_a_child_of_a_deleted_service_of_the_same_name_is_waited_for(api, children):
    api.create(service(owner=OWNER | {"uid": "earlier"}))
    with pytest.raises(BlockedError) as raised:
        children.apply([service()])
    assert raised.value.health.phase is Phase.PROGRESSING
    assert (children.all("Service"), api.writes) == ([], [])


def test_a_child_that_a_restore_orphaned_is_adopted(api, children):
    orphan = service()
    del orphan["metadata"]["ownerReferences"]
    uid = api.create(orphan)["metadata"]["uid"]
    [live] = children.apply([service()])
    assert live["metadata"]["uid"] == uid
    assert live["metadata"]["ownerReferences"][0]["uid"] == OWNER["uid"]


def test_a_dry_run_raises_a_refusal_and_changes_nothing(api, children):
    def admit(body):
        if body["spec"]["ports"] == [{"port": 0}]:
            raise ApiError(422, "Invalid value: 0")

    api.admit = admit
    children.dry_run([service()])
    with pytest.raises(ApiError, match="Invalid value"):
        children.dry_run([service(port=0)])
    assert api.objects == {}


def test_a_removed_child_leaves_the_server_and_the_cache(api, children):
    children.apply([service(), service("-headless")])
    children.remove("Service", "llm")
    assert list(api.objects) == [("Service", "llm-headless")]
    assert [each["metadata"]["name"] for each in children.all("Service")] == ["llm-headless"]
