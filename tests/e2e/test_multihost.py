"""Groups of pods: real ones on the node's CPU, and others that the scheduler binds to Nodes."""

import httpx
import pytest

from arriero_operator.objects import pods
from devcluster.common import REGISTRY, TAG
from tests.e2e.cluster import eventually, manifest
from tests.e2e.test_gateway import ENABLED, GATEWAY, PATH, SYSTEM, kill, servers
from tests.e2e.test_placement import llama, plan
from tests.e2e.traffic import client
from tests.support.llamas import FACTS_8B, FACTS_70B, FACTS_405B
from tests.support.nodes import h100, l4, tpu, tpu_slice

BODY = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def chart_flags(hub):
    values = f"runtime.hubEndpoint={hub.url}", "placement.unschedulableSeconds=8"
    values += (f"runtime.tpuImage={REGISTRY}/arriero-runtime:{TAG}-jax",)  # These run on a CPU.
    return [ENABLED, "--set=gateway.replicas=1", *(f"--set={value}" for value in values)]


def groups(ns):
    return [group["metadata"]["name"] for group in ns.find("statefulsets")]


def test_a_group_serves_restarts_as_one_sleeps_and_wakes(ns):
    spec = {"model": {"source": "hf://org/tiny"}, "hardware": [{"kind": "cpu", "hosts": 2}]}
    spec |= {"limits": {"maxBatchSize": 1, "maxTotalTokens": 64}}
    spec |= {"args": ["--max-batch-prefill-tokens=1"], "resources": {"requests": {"cpu": "250m"}}}
    ns.apply(manifest("llm", spec))
    ns.wait_for("llm", "Ready", "Serving")
    status = ns.get("aisvc", "llm")["status"]
    assert (status["placement"]["hardware"], status["readyReplicas"]) == ("cpu on 2 hosts", 1)
    leader, follower = servers(ns)
    assert (leader["metadata"]["name"], follower["metadata"]["name"]) == ("llm-0-0", "llm-0-1")
    http = client(ns, "llm")
    selected = ns.kubectl("get", "endpointslices", "-lkubernetes.io/service-name=llm", "-ojson")
    assert ("llm-0-0" in selected, "llm-0-1" in selected) == (True, False)
    assert ns.get("networkpolicy", "llm-group")

    def answer(http, **more):
        return http.post(PATH, json=BODY | more).raise_for_status().json()["choices"][0]["text"]

    def restarts():
        return [pod["status"]["containerStatuses"][0]["restartCount"] for pod in servers(ns)]

    expected = answer(http)
    assert expected
    kill(follower)
    eventually(lambda: restarts() == [1, 1] and all(map(pods.is_ready, servers(ns))), restarts)
    ended = servers(ns)[0]["status"]["containerStatuses"][0]["lastState"]["terminated"]
    assert "Host 1 has ended" in ended["message"]
    assert answer(client(ns, "llm")) == expected

    ns.edit("llm", {"autoscaling": {"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 3}})
    ns.wait_for("llm", "Ready", "ScaledToZero")
    eventually(lambda: not servers(ns))
    with pytest.raises(httpx.TransportError):
        http.get("/health", timeout=2)
    assert answer(client(SYSTEM, GATEWAY), model=f"{ns.name}/llm") == expected


def test_70b_is_bound_to_one_whole_slice_and_rolls_to_another(ns, pools, hub, tmp_path):
    slices = {name: tpu_slice("v5e", "4x4", name) for name in ("a", "b", "c")}
    pools.add(tpu("v5e", 8), *(node for nodes in slices.values() for node in nodes))
    pools.fill(slices["a"][1])
    pools.fill(slices["c"][2])
    planned = plan(hub, tmp_path, manifest("llm", llama("70b"), namespace=ns.name)).stdout
    assert "4 hosts with 4 x v5e each" in planned
    assert "of each device's 15.8" in planned

    ns.apply_inspected("llm", llama("70b"), FACTS_70B)
    pools.wait_for("llm", *"bbbb")
    placement = ns.get("aisvc", "llm")["status"]["placement"]
    assert (placement["pool"]["hosts"], placement["pool"]["count"]) == (4, 16)
    assert 8e9 < placement["neededBytes"] < placement["pool"]["deviceMemoryBytes"]
    for pod in pools.pods("llm"):
        pools.report(pod, ready=True)
    ns.wait_for("llm", "Ready", "Serving")
    settled = ns.get("statefulset", "llm-0")["metadata"]["generation"]

    pools.vacate(slices["c"][2])
    ns.edit("llm", {"limits": {"maxNewTokens": 100}})
    pools.wait_for("llm", *"bbbbcccc")
    assert ns.get("statefulset", "llm-0")["metadata"]["generation"] == settled
    for pod in pools.pods("llm"):
        pools.report(pod, ready=True)
    pools.wait_for("llm", *"cccc")
    assert groups(ns) == ["llm-1"]


def test_405b_is_bound_to_two_h100_nodes_and_a_half_group_gives_its_node_back(ns, pools):
    nodes = [h100(), h100()]
    pools.add(*nodes)
    ns.apply_inspected("llm", llama("405b"), FACTS_405B)
    pools.wait_for("llm", "h100", "h100")
    bound = pools.pods("llm")
    assert len({pod["spec"]["nodeName"] for pod in bound}) == 2
    assert bound[0]["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert ns.get("aisvc", "llm")["status"]["placement"]["hardware"] == "16 x h100 on 2 hosts"

    [lost] = (node for node in nodes if node["metadata"]["name"] == bound[1]["spec"]["nodeName"])
    pools.fill(lost)
    pools.finish(bound[1])
    eventually(lambda: not groups(ns))
    pools.finish(bound[0])
    ns.wait_for("llm", "Stalled", "NoCapacity")
    assert not pools.pods("llm")
    pools.vacate(lost)
    pools.wait_for("llm", "h100", "h100")


def test_a_single_pod_keeps_the_service_until_the_group_that_follows_it_is_ready(ns, pools):
    pools.add(l4(3))
    ns.apply_inspected("llm", llama(), FACTS_8B)
    pools.wait_for("llm", "l4")
    [old] = pools.pods("llm")
    pools.report(old, ready=True)
    ns.wait_for("llm", "Ready", "Serving")

    def selected():
        labels = ns.get("service", "llm")["spec"]["selector"].items()
        found = (pod["metadata"] for pod in pools.pods("llm"))
        return [each["name"] for each in found if labels <= each["labels"].items()]

    ns.edit("llm", {"hardware": [{"kind": "gpu", "hosts": 2}]})
    pools.wait_for("llm", *["l4"] * 3)
    assert selected() == [old["metadata"]["name"]]
    for pod in filter(pods.group_of, pools.pods("llm")):
        pools.report(pod, ready=True)
    pools.wait_for("llm", "l4", "l4")
    assert selected() == ["llm-0-0"]
