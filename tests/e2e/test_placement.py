"""The operator's choices, judged by where the real scheduler binds the pods."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.e2e.cluster import eventually, manifest
from tests.support.hub_stub import COMMIT
from tests.support.llamas import FACTS_8B, FACTS_70B
from tests.support.nodes import cpu, h100, l4, t4, tpu

# The real node could hold 8B too, and would then download it.
ALL_THREE = [{"kind": "tpu"}, {"kind": "gpu"}, {"kind": "cpu", "nodeSelector": {"pool": "cpu"}}]
GPU = [{"kind": "gpu"}]


@pytest.fixture(scope="module")
def chart_flags(hub):
    limits = ["placement.unschedulableSeconds=5", "placement.provisionSeconds=10"]
    return [f"--set={value}" for value in (f"runtime.hubEndpoint={hub.url}", *limits)]


def llama(size="8b", **spec):
    return {"model": {"source": f"hf://llama/{size}"}, **spec}


def plan(hub, tmp_path, *manifests, flags=()):
    """Runs the kubectl plugin on a file that is encoded as a Windows editor would."""
    path = tmp_path / "models.yaml"
    path.write_text(yaml.safe_dump_all(manifests), encoding="utf-8-sig", newline="\r\n")
    # The host's own Hub settings must not lead anywhere but to the stub.
    env = os.environ | {"HF_ENDPOINT": hub.url, "ARRIERO_CACHE_DIR": str(tmp_path)}
    env["PATH"] += f":{Path(sys.executable).parent}"
    command = ["kubectl", "arriero", "plan", "-f", path, *flags]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_each_model_is_inspected_planned_and_bound_to_its_smallest_fit(ns, pools, hub, tmp_path):
    pools.add(*(tpu(generation, chips) for generation in ("v5e", "v6e") for chips in (1, 4, 8)))
    pools.add(t4(), l4(), h100(), cpu())
    hub.transfers.clear()  # Other tests download whole models from it.
    wanted = {
        "8b": (llama(), "1 x v6e", "v6e-1"),
        "8b-v5e": (llama(hardware=[{"kind": "tpu", "type": "v5e"}]), "4 x v5e", "v5e-4"),
        "8b-gpu": (llama(hardware=GPU), "1 x l4", "l4"),
        "70b": (llama("70b"), "8 x v6e", "v6e-8"),
        "70b-gpu": (llama("70b", hardware=GPU), "2 x h100", "h100"),
        "q4": (llama("8b-gguf:Q4_K_M", hardware=GPU), "1 x t4", "t4"),
        "q4-cpu": (llama("8b-gguf:Q4_K_M", hardware=ALL_THREE[2:]), "cpu", "cpu"),
    }
    manifests = [manifest(f"m{name}", case[0], namespace=ns.name) for name, case in wanted.items()]
    planned = plan(hub, tmp_path, *manifests, flags=["-ojson"])
    assert planned.returncode == 0, planned.stderr
    assert not ns.find("aisvc")

    for body in manifests:
        ns.apply(body)
    for (name, (_, hardware, pool)), ahead in zip(
        wanted.items(), json.loads(planned.stdout), strict=True
    ):
        pools.wait_for(f"m{name}", pool)
        ns.wait_for(f"m{name}", "Reconciling", "Progressing")
        status = ns.get("aisvc", f"m{name}")["status"]
        assert status["placement"]["hardware"] == hardware
        assert status["model"]["revision"] == COMMIT
        for field in ("pool", "requests", "backend", "kvCacheTokens"):
            assert status["placement"][field] == ahead["placement"][field]
    passed = ns.get("aisvc", "m8b")["status"]["placement"]["passedOver"]
    assert [each["option"] for each in passed] == ["1 x v5e"]
    assert hub.bytes_sent("model.safetensors") < 50e6

    table = plan(hub, tmp_path, manifest("another", llama("70b", hardware=ALL_THREE[:1])))
    assert table.returncode == 1
    assert "1 node is without 8 google.com/tpu free" in table.stdout


def test_quantized_llamas_are_planned_in_the_size_that_they_are_stored_in(pools, hub, tmp_path):
    pools.add(h100())
    for size, hardware in (("70b-fp8", 2), ("70b-awq", 1), ("405b-fp8", 8)):
        planned = plan(hub, tmp_path, manifest("llm", llama(size)), flags=["-ojson"])
        assert planned.returncode == 0, planned.stderr
        placement = json.loads(planned.stdout)[0]["placement"]
        assert placement["hardware"] == f"{hardware} x h100"
        assert (placement["backend"], placement["weightType"]) == ("torch", size[-3:].upper())


def test_the_status_says_where_a_multimodal_hybrid_can_run(ns, pools):
    pools.add(tpu("v5e", 4), l4())
    ns.apply(manifest("llm", {"model": {"source": "hf://org/hybrid"}}, namespace=ns.name))
    pools.wait_for("llm", "l4")
    ns.wait_for("llm", "Reconciling", "Progressing")
    status = ns.get("aisvc", "llm")["status"]
    assert status["model"]["runsOn"] == {"cpu": ["torch"], "gpu": ["torch"]}
    assert status["model"]["stateBytes"] > 0
    assert [group["layers"] for group in status["model"]["kvGroups"]] == [1]
    [resolved] = [each for each in status["conditions"] if each["type"] == "ModelResolved"]
    assert "text only" in resolved["message"]
    assert "recurrent" in status["placement"]["passedOver"][0]["reason"]


def test_new_services_go_down_the_list_as_pools_fill(ns, pools):
    pools.add(tpu("v5e", 4), l4(), cpu(memory="20Gi"))
    for name, pool in (("a", "v5e-4"), ("b", "l4"), ("c", "cpu")):
        ns.apply_inspected(name, llama(hardware=ALL_THREE), FACTS_8B)
        pools.wait_for(name, pool)

    ns.apply_inspected("d", llama(hardware=ALL_THREE), FACTS_8B)
    assert "free or add such a node" in ns.wait_for("d", "Stalled", "NoCapacity")
    [pod] = pools.pods("b")
    ns.kubectl("delete", "aisvc/b")
    eventually(lambda: not pools.pods("b"))
    pools.finish(pod)
    pools.wait_for("d", "l4")


def test_a_service_moves_as_its_pool_fills_or_vanishes_and_back_only_when_asked(ns, pools):
    pools.add(first := tpu("v6e", 1), second := l4(), cpu())
    ns.apply_inspected("llm", llama(hardware=ALL_THREE), FACTS_8B)
    pools.wait_for("llm", "v6e-1")

    pools.fill(first)
    pools.finish(*pools.pods("llm"))
    pools.wait_for("llm", "l4")
    eventually(lambda: "stayed unschedulable" in json.dumps(ns.get("aisvc", "llm")["status"]))
    pools.remove(second)
    pools.wait_for("llm", "cpu")
    eventually(lambda: ns.get("aisvc", "llm")["status"]["placement"]["hardware"] == "cpu")

    [pod] = pools.pods("llm")
    pools.report(pod, ready=True)
    pools.vacate(first)
    ns.edit("llm", {"limits": {"maxNewTokens": 5}})
    pools.wait_for("llm", "cpu", "cpu")  # There is room to surge.
    ns.kubectl("annotate", "aisvc/llm", "arriero.dev/replace=1")
    pools.wait_for("llm", "cpu", "v6e-1")
    assert pod["metadata"]["name"] in [each["metadata"]["name"] for each in pools.pods("llm")]


def test_a_long_context_is_bound_to_the_one_h100_that_the_image_runs_on(ns, pools):
    others = [h100(2), h100(2)]
    for other, system in zip(others, ({"os": "windows"}, {"arch": "arm64"}), strict=True):
        labels = {f"kubernetes.io/{key}": value for key, value in system.items()}
        other["metadata"]["labels"] |= labels | {"pool": "other"}
    pools.add(*others, h100(1))
    ns.apply_inspected("llm", llama(limits={"maxTotalTokens": 131072}), FACTS_8B)
    pools.wait_for("llm", "h100")
    assert pools.pods("llm")[0]["spec"]["nodeSelector"]["kubernetes.io/arch"] == "amd64"


def test_a_new_node_wakes_a_stalled_service(ns, pools):
    pools.add(tpu("v5e", 8), t4(4))
    ns.apply_inspected("llm", llama("70b"), FACTS_70B)
    message = ns.wait_for("llm", "Stalled", "NothingFits")
    assert all(words in message for words in ("131.4 GiB", "8 x v5e", "4 x t4", "add a node"))
    assert not ns.find("deployments")
    pools.add(h100())
    pools.wait_for("llm", "h100")
    ns.wait_for("llm", "Reconciling", "Progressing")


def test_pools_that_are_scaled_to_zero_are_tried_in_turn(ns, pools):
    declared = [
        {"kind": "tpu", "type": "v5e", "count": 4},
        {"kind": "gpu", "type": "l4", "count": 1},
    ]
    ns.apply_inspected("llm", llama(hardware=declared), FACTS_8B)
    ns.wait_for("llm", "Reconciling", "Unschedulable")
    assert "google.com/tpu" in json.dumps(pools.pods("llm"))
    eventually(lambda: "nvidia.com/gpu" in json.dumps(pools.pods("llm")))
    pools.add(l4())  # As an autoscaler would.
    pools.wait_for("llm", "l4")


def test_a_rollout_finishes_without_a_spare_gpu_and_surges_with_one(ns, pools):
    pools.add(l4())
    ns.apply_inspected("llm", llama(), FACTS_8B)

    def serve():
        pools.wait_for("llm", "l4")
        [pod] = pools.pods("llm")
        pools.report(pod, ready=True)
        ns.wait_for("llm", "Ready", "Serving")
        return pod

    old = serve()
    ns.edit("llm", {"limits": {"maxNewTokens": 5}})
    pools.wait_for("llm", None)
    pools.finish(old)
    old = serve()

    pools.add(l4())
    ns.edit("llm", {"limits": {"maxNewTokens": 6}})
    pools.wait_for("llm", "l4", "l4")
    [new] = (pod for pod in pools.pods("llm") if pod["metadata"]["uid"] != old["metadata"]["uid"])
    pools.report(new, ready=True)
    assert serve()["metadata"]["uid"] == new["metadata"]["uid"]


def test_a_rollout_stops_the_pod_in_its_way_and_not_an_older_one_elsewhere(ns, pools):
    pools.add(l4(2), h100(1))

    def on(pool):
        return {"hardware": [{"kind": "gpu", "nodeSelector": {"pool": pool}}]}

    def bound_to(pool):
        return [p for p in pools.pods("llm") if p["spec"].get("nodeName", "").startswith(pool)]

    ns.apply_inspected("llm", llama(replicas=2, **on("l4")), FACTS_8B)
    pools.wait_for("llm", "l4", "l4")
    for pod in (first := pools.pods("llm")):
        pools.report(pod, ready=True)
    ns.wait_for("llm", "Ready", "Serving")
    ns.edit("llm", on("h100"))
    pools.wait_for("llm", "l4", "l4", "h100")
    [in_the_way] = bound_to("h100")
    pools.report(in_the_way, ready=True)
    pools.wait_for("llm", "l4", "h100", None)
    [stays] = bound_to("l4")
    pools.finish(next(pod for pod in first if pod["metadata"]["uid"] != stays["metadata"]["uid"]))

    ns.edit("llm", {"limits": {"maxNewTokens": 5}})
    pools.wait_for("llm", "l4", None, None)
    pools.finish(in_the_way)
    pools.wait_for("llm", "l4", "h100", None)

    # An undo brings back that revision's annotations, and the gateway would obey this one.
    ns.kubectl("annotate", "replicasets", "--all", 'arriero.dev/autoscaling={"maxReplicas":4}')
    ns.kubectl("rollout", "undo", "deployment/llm")
    eventually(lambda: "autoscaling" not in json.dumps(ns.get("deployment", "llm")["metadata"]))
    assert [pod["metadata"]["uid"] for pod in bound_to("l4")] == [stays["metadata"]["uid"]]


def test_ready_turns_false_with_the_pods_own_cause_and_recovers(ns, pools):
    pools.add(node := t4(2))
    ns.apply_inspected("llm", llama(), FACTS_8B)
    pools.wait_for("llm", "t4")
    [pod] = pools.pods("llm")
    assert {"medium": "Memory", "sizeLimit": "2Gi"} in [
        v.get("emptyDir") for v in pod["spec"]["volumes"]
    ]

    messages = {}
    looping = {"restartCount": 3, "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
    for reason, state in {
        "ImagePullFailed": {"state": {"waiting": {"reason": "ImagePullBackOff"}}},
        "RuntimeFailed": looping | {"lastState": {"terminated": {"exitCode": 1, "message": "No."}}},
        "OutOfMemory": looping
        | {"lastState": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}},
    }.items():
        pools.report(pod, ready=True)
        ns.wait_for("llm", "Ready", "Serving")
        pools.report(pod, ready=False, **state)
        messages[reason] = ns.wait_for("llm", "Stalled", reason)
    assert "make images VARIANTS=cuda " in messages["ImagePullFailed"]

    ns.kubectl("cordon", node["metadata"]["name"])
    pools.finish(pod)
    ns.wait_for("llm", "Reconciling", "Unschedulable")
    assert "cordoned" in ns.wait_for("llm", "Stalled", "NoCapacity")
    ns.kubectl("uncordon", node["metadata"]["name"])
    pools.wait_for("llm", "t4")
    pools.report(*pools.pods("llm"), ready=True)
    ns.wait_for("llm", "Ready", "Serving")


def test_an_autoscalers_count_and_annotation_survive_a_reconcile(ns, pools):
    pools.add(l4(8))
    ns.apply_inspected("llm", llama(), FACTS_8B)
    pools.wait_for("llm", "l4")
    scale = ["--subresource=scale", "--type=merge", '--patch={"spec": {"replicas": 3}}']
    ns.kubectl("patch", "aisvc/llm", *scale, "--field-manager=autoscaler")
    ns.kubectl("annotate", "deployment/llm", "scaled-by=hpa", "--field-manager=autoscaler")
    ns.apply(manifest("llm", llama(limits={"maxNewTokens": 5})))
    ns.wait_for("llm", "Reconciling", "Progressing")
    deployment = ns.get("deployment", "llm")
    assert deployment["spec"]["replicas"] == 3
    assert deployment["metadata"]["annotations"]["scaled-by"] == "hpa"
    assert ns.get("pdb", "llm")
    ns.kubectl("scale", "aisvc/llm", "--replicas=1")
    eventually(lambda: not ns.get("pdb", "llm"))
