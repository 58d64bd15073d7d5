"""An embedder, a reranker and a model with adapters, as a RAG application uses them."""

import json
import os
import shutil

import httpx
import pytest

from arriero_operator.objects import pods
from devcluster import common
from devcluster.demo import OPERATOR_NAMESPACE, RELEASE
from tests.clients import notes
from tests.e2e.cluster import Namespace, eventually, manifest
from tests.e2e.traffic import client, complete, steady_traffic
from tests.support.adapters import make_adapter
from tests.support.checkpoints import edit_json
from tests.support.hub_stub import HubStub

SYSTEM = Namespace(OPERATOR_NAMESPACE)
GATEWAY = f"{RELEASE}-gateway"
SMALL = {"resources": {"requests": {"cpu": "250m"}}}  # So that four pods fit on the node.
GOOD, BAD = ({"name": name, "source": f"hf://team/{name}"} for name in ("good", "bad"))


@pytest.fixture(scope="module")
def own_hub():
    repos = json.loads(os.environ[common.POOLING_VARIABLE])
    repos[common.MODEL] = os.environ[common.MODEL_VARIABLE]
    with HubStub(repos, common.NODE_ADDRESS) as stub:
        yield stub


@pytest.fixture(scope="module")
def chart_flags(own_hub):
    return [f"--set=gateway.enabled=true,gateway.replicas=1,runtime.hubEndpoint={own_hub.url}"]


def publish_adapters(hub, folder):
    good = make_adapter(folder / "good", hub.repos[common.MODEL], strength=3)
    bad = shutil.copytree(good, folder / "bad")
    edit_json(bad / "adapter_config.json", use_dora=True)
    hub.repos |= {"team/good": good, "team/bad": bad}


def ready_pods(ns, name):
    servers = (pod for pod in ns.find("pods") if pods.is_server(pod) and pods.is_ready(pod))
    running = (pod for pod in servers if not pods.is_terminating(pod))
    return [pod for pod in running if pod["metadata"]["name"].startswith(f"{name}-")]


def two_replicas(ns):
    return eventually(lambda: len(found := ready_pods(ns, "llm")) == 2 and found)


def processes(pod_list):
    return {pod["status"]["containerStatuses"][0]["containerID"] for pod in pod_list}


def answer_of(pod, model):
    with httpx.Client(base_url=f"http://{pod['status']['podIP']}:8080", timeout=120) as http:
        return complete(http, model)


def wait_for_adapter(ns, name, **wanted):
    def statuses():
        return ns.get("aisvc", "llm")["status"].get("adapters", [])

    def probe():
        return next((s for s in statuses() if s == s | wanted | {"name": name}), None)

    return eventually(probe, statuses)


def test_a_rag_chain_and_adapters_that_are_added_under_traffic(ns, own_hub, tmp_path, show):
    models = {
        "embedder": {"source": f"hf://{common.EMBEDDER}"},
        "reranker": {"source": f"hf://{common.RERANKER}"},
        "llm": {"source": f"hf://{common.MODEL}", "adapters": []},
    }
    for name, model in models.items():
        ns.apply(manifest(name, {"model": model, **SMALL}))
    publish_adapters(own_hub, tmp_path)
    for name in models:
        ns.wait_for(name, "Ready", "Serving")
    gateway, ids = client(SYSTEM, GATEWAY), [f"{ns.name}/{name}" for name in models]
    chain = (common.ROOT / ".venv-clients/bin/python", "-m", "tests.clients.rag")
    where = {"PYTHONPATH": str(common.ROOT), "LANGSMITH_TRACING": "false"}
    state = json.loads(common.run(*chain, str(gateway.base_url).rstrip("/"), *ids, env=where))
    assert state["found"][0] == notes.NEAREST
    assert state["context"] == notes.ANSWER
    assert "Canela" in state["answer"]

    ns.edit("embedder", {"autoscaling": {"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 5}})
    ns.edit("llm", {"replicas": 2})
    llm, good = f"{ns.name}/llm", f"{ns.name}/llm:good"
    with steady_traffic(gateway, model=llm) as base_answers:
        replicas = two_replicas(ns)
        ns.edit("llm", {"model": {"adapters": [GOOD]}})
        listed = eventually(lambda: gateway.get(f"/v1/models/{good}").json().get("parent"))
        assert listed == llm
        tuned = complete(gateway, good)  # The gateway holds this until a replica has loaded it.
        with steady_traffic(gateway, model=f"{ns.name}/good") as tuned_answers:
            wait_for_adapter(ns, "good", state="Ready", readyReplicas=2)
            assert [answer_of(pod, "good") for pod in replicas] == [tuned] * 2

            ns.edit("llm", {"model": {"adapters": [GOOD, BAD]}})
            assert "use_dora" in wait_for_adapter(ns, "bad", state="Failed")["message"]
            refusal = gateway.post("/v1/completions", json={"model": f"{llm}:bad", "prompt": "A"})
            assert refusal.json()["error"]["code"] == "adapter_failed"
            assert processes(ready_pods(ns, "llm")) == processes(replicas)

            ns.kubectl("delete", "pod", replicas[0]["metadata"]["name"], "--wait=false")
            (new,) = (p for p in two_replicas(ns) if not processes([p]) <= processes(replicas))
            wait_for_adapter(ns, "good", state="Ready", readyReplicas=2)
            assert answer_of(new, "good") == tuned
    assert all("Paris" in answer for answer in base_answers)
    assert set(tuned_answers) == {tuned}
    assert tuned not in base_answers
    show(f"{len(base_answers)} requests for the base and {len(tuned_answers)} for the adapter")

    ns.wait_for("embedder", "Ready", "ScaledToZero")
    eventually(lambda: not ready_pods(ns, "embedder"))
    woken = gateway.post(f"/models/{ns.name}/embedder/embed", json={"inputs": notes.QUESTION})
    assert [len(vector) for vector in woken.raise_for_status().json()] == [384]
    assert "Traceback" not in SYSTEM.kubectl("logs", f"deployment/{GATEWAY}")
