"""A key is rotated and the leading operator is lost, both at once and under traffic."""

import time

import httpx
import pytest

from arriero_operator.controller.election import RETRY_SECONDS
from arriero_operator.objects import pods
from devcluster.common import run
from devcluster.demo import OPERATOR_NAMESPACE, RELEASE
from tests.e2e.cluster import SOURCE, Namespace, eventually, manifest
from tests.e2e.traffic import client, steady_traffic
from tests.support.process import Process

SYSTEM = Namespace(OPERATOR_NAMESPACE)
OLD, NEW = "open-sesame", "open-barley"


@pytest.fixture(scope="module")
def chart_flags():
    return ["--set=gateway.enabled=true,gateway.replicas=1,operator.replicas=2"]


def get(pod, path, key=""):
    return httpx.get(f"http://{pod['status']['podIP']}:8080{path}", headers={"x-api-key": key})


def container(pod):
    return pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")


def servers(ns):
    return [pod for pod in ns.find("pods") if pods.is_server(pod) and pods.is_ready(pod)]


def holder():
    [lease] = SYSTEM.find("leases")
    return lease["spec"]["holderIdentity"]


def leader_and_standby():
    both = [pod for pod in SYSTEM.find("pods") if "-operator-" in pod["metadata"]["name"]]
    assert list(map(pods.is_ready, both)) == [True, True]
    leading = holder()
    return sorted(both, key=lambda pod: pod["metadata"]["name"] != leading)


def reports(operator):
    """Whether it says that it leads, and whether it has the services' metrics."""
    text = get(operator, "/metrics").text
    return "\narriero_operator_leader 1.0" in text, "\narriero_inferenceservice_ready{" in text


def set_keys(ns, *keys):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}}
    ns.apply(secret | {"stringData": {"token": "".join(f"{key}\n" for key in keys)}})


def test_a_rotation_and_the_loss_of_the_leader_fail_no_request(ns, tmp_path):
    tmp_path.chmod(0o777)
    ns.bind_claim("cache", tmp_path, "ReadWriteMany")
    set_keys(ns, OLD)
    spec = {"model": {"source": SOURCE}, "replicas": 2, "apiKeySecretRef": {"name": "key"}}
    spec |= {"resources": {"requests": {"cpu": "250m"}}, "limits": {"maxTotalTokens": 2048}}
    ns.apply(manifest("llm", spec | {"cache": {"claimName": "cache"}}))
    ns.wait_for("llm", "Ready", "Serving")
    replicas = eventually(lambda: len(found := servers(ns)) == 2 and found)
    leader, standby = leader_and_standby()
    assert (reports(leader), reports(standby)) == ((True, True), (False, False))

    service, gateway = client(ns, "llm"), client(SYSTEM, f"{RELEASE}-gateway")

    def use(key):
        for http in (service, gateway):
            http.headers["Authorization"] = f"Bearer {key}"

    def statuses(key):
        return {get(pod, "/info", key).status_code for pod in replicas}

    use(OLD)
    assert statuses(NEW) == {401}
    with steady_traffic(service), steady_traffic(gateway, model=f"{ns.name}/llm"):
        # Frozen, it cannot release the Lease on SIGTERM, nor take it back after a restart.
        run("ctr", "--namespace=k8s.io", "task", "kill", "--signal=STOP", container(leader))
        # Whoever reads the last renewal first wins, and the pod's replacement could be that one.
        time.sleep(RETRY_SECONDS + 1)
        SYSTEM.kubectl("delete", "pod", leader["metadata"]["name"], "--now", "--wait=false")

        set_keys(ns, OLD, NEW)
        eventually(lambda: statuses(NEW) == {200})
        use(NEW)
        set_keys(ns, NEW)
        eventually(lambda: statuses(OLD) == {401})
        assert list(map(container, servers(ns))) == list(map(container, replicas))

        ns.edit("llm", {"replicas": 1})
        eventually(lambda: ns.get("deployment", "llm")["spec"]["replicas"] == 1)
        ns.wait_for("llm", "Ready", "Serving")

    assert holder() == standby["metadata"]["name"]
    assert reports(standby) == (True, True)
    assert set(map(container, servers(ns))) <= set(map(container, replicas))
    use(OLD)
    body = {"model": f"{ns.name}/llm", "prompt": "Hello"}
    for http in (service, gateway):
        assert http.post("/v1/completions", json=body).status_code == 401

    # Stopped in good order, a leader releases the Lease.
    flags = [f"--namespace={SYSTEM.name}", "--watch", "-ojsonpath=<{.spec.holderIdentity}>{'\\n'}"]
    with Process("kubectl", "get", "leases", *flags) as watch:
        watch.wait_for(standby["metadata"]["name"])
        SYSTEM.kubectl("delete", "pod", standby["metadata"]["name"])
        watch.wait_for("<>\n<.+>", seconds=60)
