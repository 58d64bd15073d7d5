"""Two gateway pods in front of real models: waking, scaling, and requests that outlive pods."""

import contextlib
import itertools
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from arriero_operator.objects import names, pods
from devcluster.common import run
from devcluster.demo import OPERATOR_NAMESPACE, RELEASE
from tests.e2e.cluster import SOURCE, Namespace, allowed, eventually, install_chart, manifest
from tests.e2e.traffic import PROMPT, client, complete
from tests.support.streams import answers_of, events_of

SYSTEM = Namespace(OPERATOR_NAMESPACE)
GATEWAY = f"{RELEASE}-gateway"
ENABLED = "--set=gateway.enabled=true"
PATH = "/v1/completions"


@pytest.fixture(scope="module")
def chart_flags():
    return [ENABLED]


@pytest.fixture
def gateway(ns):
    yield client(SYSTEM, GATEWAY)
    print(log := gateway_log())
    assert "Traceback" not in log
    assert "sesame" not in log


@pytest.fixture
def cached(ns, tmp_path):
    """A spec whose pods share a cache, and of which four fit on the node."""
    tmp_path.chmod(0o777)
    ns.bind_claim("cache", tmp_path, "ReadWriteMany")
    small = {"resources": {"requests": {"cpu": "250m"}}, "limits": {"maxTotalTokens": 2048}}
    return {"model": {"source": SOURCE}, "cache": {"claimName": "cache"}, **small}


def gateway_log():
    log = SYSTEM.kubectl("logs", f"-lapp.kubernetes.io/name={GATEWAY}", "--tail=-1")
    return "\n".join(line for line in log.splitlines() if " 200 in " not in line)


def total(pod_list, series):
    texts = (httpx.get(f"http://{pod['status']['podIP']}:8080/metrics").text for pod in pod_list)
    return sum(float(n) for text in texts for n in re.findall(rf"^{series}\S* (\S+)", text, re.M))


def retries():
    gateways = [pod for pod in SYSTEM.find("pods") if GATEWAY in pod["metadata"]["name"]]
    return total(
        [pod for pod in gateways if not pods.is_terminating(pod)], "arriero_gateway_retries"
    )


def servers(ns):
    return [pod for pod in ns.find("pods") if pods.is_server(pod)]


def count(ns):
    return ns.get("deployment", "llm")["spec"]["replicas"]


def settle(ns, replicas):
    ns.wait_for("llm", "Ready", "Serving")
    eventually(lambda: list(map(pods.is_ready, servers(ns))) == [True] * replicas)


def kill(pod):
    """Kills the process as the kernel would, with no SIGTERM first."""
    container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    run("ctr", "--namespace=k8s.io", "task", "kill", "--signal=KILL", container)


@contextlib.contextmanager
def clients(number, ask):
    """Clients that send requests while the block runs. Yields the list of their answers."""
    answers, stop = [], threading.Event()

    def keep_asking():
        while not stop.wait(0.1):
            answers.append(ask())

    with ThreadPoolExecutor(number) as pool:
        running = [pool.submit(keep_asking) for _ in range(number)]
        try:
            yield answers, lambda: any(each.done() for each in running)
        finally:
            stop.set()
        for each in running:
            each.result()


def test_a_model_sleeps_wakes_for_its_key_scales_up_and_sleeps_again(ns, gateway, cached, show):
    ns.kubectl("create", "secret", "generic", "key", "--from-literal=token=sesame\n")
    scaling = {"minReplicas": 0, "maxReplicas": 2, "targetConcurrency": 6, "idleSeconds": 5}
    ns.apply(manifest("llm", cached | {"autoscaling": scaling, "apiKeySecretRef": {"name": "key"}}))
    ns.wait_for("llm", "Ready", "Serving")
    ready_since = pods.condition(ns.get("aisvc", "llm"), "Ready")["lastTransitionTime"]
    body = {"model": f"{ns.name}/llm", "prompt": PROMPT, "max_tokens": 6, "temperature": 0}
    right, wrong = ({"Authorization": f"Bearer {key}"} for key in ("sesame", "barley"))
    assert [model["id"] for model in gateway.get("/v1/models").json()["data"]] == [body["model"]]
    assert gateway.post(PATH, json=body | {"model": "llm"}, headers=right).status_code == 404

    eventually(lambda: "its model stays awake" in gateway_log())
    assert count(ns) == 1
    assert gateway.post(PATH, json=body, headers=right).status_code == 200
    install_chart(ENABLED, f"--set=gateway.apiKeySecrets.{ns.name}={{key}}")
    account = f"system:serviceaccount:{OPERATOR_NAMESPACE}:{GATEWAY}"
    tries = [("get", "secret/key"), ("get", "secret/other"), ("list", "secrets")]
    assert [allowed(account, *each, ns.name) for each in tries] == [True, False, False]

    def intrude():
        return gateway.post(PATH, json=body, headers=wrong).status_code

    def first_token(_):
        with gateway.stream("POST", PATH, json=body | {"stream": True}, headers=right) as response:
            pieces = [(time.monotonic(), data) for data in response.raise_for_status().iter_bytes()]
        events = events_of(b"".join(data for _, data in pieces))
        assert "Paris" in "".join(event["choices"][0]["text"] for event in events)
        return pieces[0][0]

    ns.wait_for("llm", "Ready", "ScaledToZero")
    eventually(lambda: not servers(ns))
    eventually(lambda: {intrude() for _ in range(10)} == {401})  # Both have read the Secret.
    assert gateway.post(PATH, json=body).status_code == 401
    assert count(ns) == 0

    with ThreadPoolExecutor(20) as pool:
        asked = time.monotonic()
        times = [at - asked for at in pool.map(first_token, range(20))]
    show(f"From zero to a first token: {min(times):.1f} s; for the last of 20: {max(times):.1f} s")

    # Its own Service is seen too.
    direct, long = client(ns, "llm"), body | {"max_tokens": 64, "ignore_eos": True}
    eventually(lambda: count(ns) < 2 and direct.post(PATH, json=body, headers=right).is_success)
    with clients(12, lambda: direct.post(PATH, json=long, headers=right).raise_for_status()):
        eventually(lambda: ns.get("aisvc", "llm")["status"]["readyReplicas"] == 2)
    with clients(2, intrude) as (statuses, _):
        ns.wait_for("llm", "Ready", "ScaledToZero")
        eventually(lambda: not servers(ns))
    assert (set(statuses), count(ns)) == ({401}, 0)
    assert pods.condition(ns.get("aisvc", "llm"), "Ready")["lastTransitionTime"] == ready_since


def test_no_request_fails_while_pods_roll_leave_and_die(ns, gateway, cached, show):
    ns.apply(manifest("llm", cached | {"replicas": 3}))
    settle(ns, 3)
    model, numbers = f"{ns.name}/llm", itertools.count()

    def ask():
        number = next(numbers)
        body = {"model": model, "prompt": f"{number}.", "max_tokens": 12, "ignore_eos": True}
        if number % 2:
            return gateway.post(PATH, json=body).raise_for_status().json()["usage"]
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return answers_of(gateway.post(PATH, json=body).raise_for_status().content)["usage"][0]

    def scale_operator(replicas):
        SYSTEM.kubectl("scale", f"deployment/{RELEASE}-operator", f"--replicas={replicas}")

    with clients(4, ask) as (usages, failed):
        old = {pod["metadata"]["name"] for pod in servers(ns)}
        ns.edit("llm", {"limits": {"maxBatchSize": 16}})
        SYSTEM.kubectl("rollout", "restart", f"deployment/{GATEWAY}")
        settle(ns, 3)
        assert not old & {pod["metadata"]["name"] for pod in servers(ns)}
        ns.kubectl("scale", "aisvc/llm", "--replicas=2")
        settle(ns, 2)
        scale_operator(0)
        try:
            eventually(lambda: "operator" not in SYSTEM.kubectl("get", "pods", "-oname"))
            kill(servers(ns)[0])
            eventually(lambda: servers(ns)[0]["status"]["containerStatuses"][0]["restartCount"])
            eventually(lambda: failed() or len(usages) >= 500)
        finally:
            scale_operator(1)
    assert {usage["completion_tokens"] for usage in usages} == {12}
    show(f"{len(usages)} requests, none failed")

    settle(ns, 2)
    sentence = "The mule carries salt over the pass, and brings wool back to the coast. "
    body = {"model": model, "prompt": sentence * 8 + "The", "max_tokens": 600, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    scored = answers_of(gateway.post(PATH, json=body | {"logprobs": 2}).content)[0]
    tops = [sorted(top.values()) for chunk in scored for top in chunk["logprobs"]["top_logprobs"]]
    assert min(top[-1] - top[-2] for top in tops) > 0.3, "the prompt has a near tie"
    replicas, before = servers(ns), retries()
    with gateway.stream("POST", PATH, json=body) as response:
        pieces = response.iter_bytes()
        received = b"".join(itertools.islice(pieces, 3))
        kill(next(pod for pod in replicas if total([pod], "tgi_batch_current_size")))
        moved = answers_of(received + b"".join(pieces))
    assert retries() == before + 1
    assert "".join(chunk["text"] for chunk in moved[0]) == "".join(c["text"] for c in scored)
    assert moved["usage"][0]["completion_tokens"] == 600

    # The count passes to the gateway and back, and no pod goes in between.
    settle(ns, 2)
    ns.edit("llm", {"autoscaling": {"maxReplicas": 3}, "replicas": 0})
    settle(ns, 2)
    assert names.AUTOSCALING_KEY in ns.get("deployment", "llm")["metadata"]["annotations"]
    assert [pod["metadata"]["uid"] for pod in servers(ns)] == [
        p["metadata"]["uid"] for p in replicas
    ]
    ns.edit("llm", {"autoscaling": {"maxReplicas": 1}})
    eventually(lambda: count(ns) == 1)
    assert "Paris" in complete(client(ns, "llm"))
    ns.edit("llm", {"autoscaling": None})
    ns.wait_for("llm", "Ready", "ScaledToZero")
    assert "is stopped" in gateway.post(PATH, json=body).json()["error"]["message"]
