"""From `kubectl apply` to tokens, with a real model in real pods."""

import contextlib
import json
import os
import shutil
import threading

import grpc
import httpx
import pytest
import yaml

from arriero.api.shard.proto import generate_v2_pb2, generate_v3_pb2
from devcluster.common import MODEL_VARIABLE, ROOT, run
from tests.e2e.cluster import eventually, manifest

# In the model's chat format, where its first tokens are far from any tie.
PROMPT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
NEW_TOKENS = 6


def client(ns, name, **options):
    """Opens a connection for each request, so that each goes through the Service afresh."""
    base_url = f"http://{ns.address(name)}:8080"
    http = httpx.Client(base_url=base_url, timeout=120, headers={"Connection": "close"}, **options)

    def routed():
        with contextlib.suppress(httpx.TransportError):
            return http.get("/health").is_success

    # The node's proxy learns of a ready pod a moment after the operator does.
    eventually(routed)
    return http


def complete(http, **options):
    body = {"prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0}
    response = http.post("/v1/completions", json=body, **options)
    return response.raise_for_status().json()["choices"][0]["text"]


def served_name(http):
    return http.get("/v1/models").raise_for_status().json()["data"][0]["id"]


def complete_over_grpc(address, pb):
    with grpc.insecure_channel(f"{address}:50051") as channel:

        def call(rpc, **fields):
            request = getattr(pb, f"{rpc}Request")(**fields)
            path = f"/{pb.DESCRIPTOR.package}.TextGenerationService/{rpc}"
            reply = channel.unary_unary(path)(request.SerializeToString(), timeout=120)
            return getattr(pb, f"{rpc}Response").FromString(reply)

        greedy = {"temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1}
        request = {
            "id": 1,
            "inputs": PROMPT,
            "truncate": 64,
            "parameters": greedy,
            "stopping_parameters": {"max_new_tokens": NEW_TOKENS},
        }
        reply = call("Prefill", batch={"id": 1, "requests": [request], "size": 1, "max_tokens": 72})
        while reply.HasField("batch"):
            reply = call("Decode", batches=[reply.batch])
        return reply.generations[0].generated_text.text


def first_token_by_grpcurl(address):
    """It knows the messages only through reflection."""
    request = {"inputs": PROMPT, "stopping_parameters": {"max_new_tokens": 1}}
    body = json.dumps({"batch": {"id": 2, "requests": [request]}})
    method = "generate.v3.TextGenerationService/Prefill"
    reply = json.loads(run("grpcurl", "-plaintext", "-d", body, f"{address}:50051", method))
    return reply["generations"][0]["generatedText"]["text"]


@contextlib.contextmanager
def steady_traffic(http):
    """Fails if any request does while the block runs."""
    answers, failures, stop = [], [], threading.Event()

    def send():
        while not stop.wait(0.5):
            try:
                answers.append(complete(http))
            except httpx.HTTPError as error:
                failures.append(error)

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert answers
    assert not failures


def pod_names(ns):
    return {pod["metadata"]["name"] for pod in ns.find("pods")}


def test_a_hub_model_is_served_edited_scaled_and_deleted(ns):
    ns.apply(yaml.safe_load((ROOT / "examples/smollm2.yaml").read_text()))
    ns.wait_for("smollm2", "Ready", "Serving")
    http = client(ns, "smollm2")
    answer = complete(http)
    assert "Paris" in answer
    assert served_name(http) == "smollm2"
    for pb in (generate_v2_pb2, generate_v3_pb2):
        assert complete_over_grpc(ns.address("smollm2"), pb) == answer
    assert first_token_by_grpcurl(ns.address("smollm2")) == answer.split()[0]
    assert {("Normal", "Progressing"), ("Normal", "Serving")} <= ns.events("smollm2")

    # An edit replaces the pod without dropping a request. The name is text, not a variable.
    name, old_pods = "Smol $(HOME) 🦙", pod_names(ns)
    with steady_traffic(http):
        ns.edit("smollm2", {"model": {"servedName": name}})
        ns.wait_for("smollm2", "Ready", "Serving")
        eventually(lambda: not old_pods & pod_names(ns))
    assert served_name(http) == name

    first_pods = pod_names(ns)
    ns.kubectl("scale", "aisvc/smollm2", "--replicas=2")
    assert ns.wait_for("smollm2", "Ready", "Serving").startswith("2 of 2")
    assert first_pods < pod_names(ns)
    scale = json.loads(ns.kubectl("get", "aisvc/smollm2", "--subresource=scale", "-ojson"))
    assert scale["status"]["replicas"] == 2
    assert len(ns.kubectl("get", "pods", "-oname", "-l", scale["status"]["selector"]).split()) == 2

    ns.kubectl("delete", "aisvc/smollm2")
    eventually(lambda: not ns.find("deployments,replicasets,pods,services"))


def bind_claim(ns, name, folder):
    """The restricted level forbids hostPath in a pod, but not behind a claim."""
    volume = f"{ns.name}-{name}"
    common = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    size = {"storage": "1Gi"}
    specs = {
        ("PersistentVolume", volume): {"capacity": size, "hostPath": {"path": str(folder)}},
        ("PersistentVolumeClaim", name): {"resources": {"requests": size}, "volumeName": volume},
    }
    for (kind, title), spec in specs.items():
        body = {"kind": kind, "metadata": {"name": title}, "spec": common | spec}
        ns.apply({"apiVersion": "v1", **body})


def test_a_model_on_a_claim_is_served_behind_a_key_and_converted_once(ns, tmp_path):
    models, cache = tmp_path / "models", tmp_path / "cache"
    shutil.copytree(os.environ[MODEL_VARIABLE], models / "smol")
    cache.mkdir()
    cache.chmod(0o777)  # The kubelet does not apply fsGroup to a hostPath.
    for path in [models, *models.rglob("*")]:
        path.chmod(0o777)
    ns.kubectl("create", "secret", "generic", "key", "--from-literal=token=open-sesame")
    spec = {
        "model": {"source": "pvc://models/smol", "quantization": "f16"},
        "cache": {"claimName": "cache"},
        "apiKeySecretRef": {"name": "key"},
    }
    ns.apply(manifest("llm", spec))
    ns.wait_for("llm", "Stalled", "ClaimNotFound")
    bind_claim(ns, "models", models)
    bind_claim(ns, "cache", cache)
    ns.wait_for("llm", "Ready", "Serving")

    http = client(ns, "llm")
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        complete(http)
    assert "Paris" in complete(http, headers={"Authorization": "Bearer open-sesame"})
    assert "open-sesame" not in ns.kubectl("logs", "deployment/llm")
    mounts = ns.kubectl("exec", "deployment/llm", "--", "cat", "/proc/mounts").splitlines()
    modes = {line.split()[1]: line.split()[3][:2] for line in mounts}
    assert (modes["/"], modes["/mnt/model"]) == ("ro", "ro")

    (converted,) = cache.rglob("*.gguf")
    assert converted.stat().st_size > 2 * 134e6  # F16: two bytes for each of the weights.
    inode = converted.stat().st_ino
    ns.edit("llm", {"limits": {"maxBatchSize": 2}})
    ns.wait_for("llm", "Ready", "Serving")
    assert [file.stat().st_ino for file in cache.rglob("*.gguf")] == [inode]
