"""The check before a pod is stopped: the Job that the operator renders, run by the real command."""

import dataclasses
import json
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from arriero.cli.main import app
from arriero_operator.api.records import InspectedModel
from arriero_operator.controller.checking import check
from arriero_operator.kube.children import Children
from arriero_operator.objects import names
from arriero_operator.render.check_job import render_check_job
from arriero_operator.render.pod import render_pod
from tests.operator.controllers import sync_jobs
from tests.operator.fake_api import FakeApi
from tests.operator.test_render import OWNER
from tests.operator.world import CONFIG, World, request_of
from tests.support.llamas import FACTS_8B
from tests.support.nodes import cpu, discovered, gpu, l4, tpu

LIMITED = {"resources": {"limits": {"memory": "12Gi"}}}
OWN_ARGUMENTS = {"name": "runtime", "args": ["serve", "another/model"]}
SHARED = gpu("h100", 2, discovered("NVIDIA-H100-80GB-HBM3-SHARED", 81559, replicas=2))


def job_for(node, window=None, **spec):
    request, pool = request_of(**spec), World(node).place(**spec).placement.pool
    model = InspectedModel(**dataclasses.asdict(FACTS_8B), served_context_length=window)
    return render_check_job(OWNER, render_pod("llm", request, pool, CONFIG), model, pool)


def refusal(tmp_path, job, env=None):
    [container] = job["spec"]["template"]["spec"]["containers"]
    report = tmp_path / "report"
    arguments = [each.replace("/dev/termination-log", str(report)) for each in container["args"]]
    variables = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    result = CliRunner().invoke(app, arguments, env=variables | (env or {}))
    assert bool(result.exit_code) == report.exists(), result.output
    return json.loads(report.read_text())["error"] if result.exit_code else None


@pytest.fixture(autouse=True)
def _logging_stays(monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)


@pytest.mark.parametrize(
    ("node", "spec"),
    [
        (cpu(), LIMITED),
        (cpu(), {"backend": "jax"}),
        (cpu(), {"hardware": [{"kind": "cpu", "hosts": 2}], "resources": {"requests": {"cpu": 1}}}),
        (cpu(), {"tgiRouter": {"image": "tgi"}, "args": ["--type-k", "q8_0"]}),
        (
            cpu(),
            {
                "args": [
                    "--rope-factor=2",
                    "--max-total-tokens=200000",
                    "--max-batch-total-tokens=200000",
                ]
            },
        ),
        (cpu(), {"args": ["--device=auto"]}),
        (cpu(), {"podTemplate": {"spec": {"containers": [OWN_ARGUMENTS]}}}),
        (l4(), {}),
        (l4(), {"window": 8192, "args": ["--max-total-tokens=16384"]}),
        (l4(), {"window": 4096, "args": ["--quantize=Q4_K_M"]}),  # It departs, and is resized.
        (SHARED, {"args": ["--max-batch-total-tokens=300000"]}),
        (l4(), {"backend": "llamacpp", "args": ["--n-gpu-layers=9"]}),
        (cpu(), {"args": ["-ngl", "99", "-c", "0", "-tp=1", "--jinja", "--dtype", "auto"]}),
        (cpu(), {"args": ["--chat-template-file", "/mnt/model/on-a-claim.jinja"]}),
        (tpu("v5e", 4), {"args": ["--tensor-parallel-size=4"]}),
        (tpu("v5e", 4), {}),
        (tpu("v6e", 1), {"backend": "torch-xla"}),
    ],
)
def test_what_would_start_passes(tmp_path, node, spec):
    assert refusal(tmp_path, job_for(node, **spec)) is None


@pytest.mark.parametrize(
    ("node", "spec", "words"),
    [
        (cpu(), {"args": ["--max-model-length=1024"]}, "No such option: --max-model-length"),
        (cpu(), {"args": ["--help"]}, "No such option: --help"),
        (cpu(), {"args": ["--max-batch-size=many"]}, "--max-batch-size"),
        (cpu(), {"args": ["stray"]}, "extra argument"),
        (cpu(), {"args": ["--log-level=loud"]}, "no log level loud"),
        (cpu(), {"args": ["--type-k=q9"]}, "--type-k q9"),
        (cpu(), {"args": ["--rope-scaling=long"]}, "RoPE scaling"),
        (cpu(), {"args": ["--max-input-tokens=9000"]}, "must be below"),
        (cpu(), {"args": ["--max-total-tokens=200000"]}, "the model's is 131072"),
        (cpu(), {"window": 8192, "args": ["--max-total-tokens=16384"]}, "the model's is 8192"),
        (cpu(), {"args": ["--max-batch-total-tokens=512"]}, "cannot hold one context"),
        (cpu(), LIMITED | {"args": ["--max-batch-total-tokens=99999"]}, "12.0 GiB is available"),
        (cpu(), {"args": ["--max-model-len=200k"]}, "the model's is 131072"),
        (tpu("v5e", 4), {"args": ["-tp", "2"]}, "the jax backend uses 4 TPUs"),
        (l4(), {"args": ["--use-mlock"]}, "is for llamacpp"),
        (l4(), {"args": ["--max-batch-total-tokens=99999"]}, "is available"),
        (
            tpu("v5e", 4),
            {"args": ["--dtype=float16"]},
            "float16 is not supported by the jax backend on a TPU",
        ),
    ],
)
def test_flags_and_sizes_that_would_not_are_refused(tmp_path, node, spec, words):
    assert words in refusal(tmp_path, job_for(node, **spec))


def test_the_environment_is_checked_too(tmp_path):
    assert "key is empty" in refusal(tmp_path, job_for(cpu()), {"ARRIERO_API_KEY": ""})
    assert "--speculate" in refusal(tmp_path, job_for(cpu()), {"ARRIERO_SPECULATE": "yes"})


def test_its_pod_takes_no_device_no_claim_and_no_traffic():
    spec = {"cache": {"claimName": "cache"}, "apiKeySecretRef": {"name": "key"}, "one_node": True}
    template = job_for(l4(), **spec)["spec"]["template"]
    text, [container] = json.dumps(template), template["spec"]["containers"]
    assert container["image"] == "runtime:1-cuda"
    assert "secretKeyRef" in text
    assert "nvidia.com/gpu" not in json.dumps(container["resources"])
    assert "persistentVolumeClaim" not in text
    assert "podAffinity" not in text
    assert not names.pod_labels("llm").items() <= template["metadata"]["labels"].items()


def test_a_command_of_the_users_own_is_not_checked():
    runtime = {"name": "runtime", "command": ["mine"]}
    assert job_for(cpu(), podTemplate={"spec": {"containers": [runtime]}}) is None


@pytest.mark.parametrize(
    ("state", "later"),
    [
        (None, None),
        ({"running": {"startedAt": "2026-01-01T00:00:00Z"}}, None),
        ({"waiting": {"reason": "ContainerCreating"}}, "ProgressDeadlineExceeded"),
    ],
    ids=["no node", "never ends", "never starts"],
)
def test_no_check_is_waited_for_in_silence_for_ever(state, later):
    api, job = FakeApi(), job_for(cpu())

    def reason(seconds):
        children, now = Children(api, api.state.cache, OWNER), api.now + timedelta(seconds=seconds)
        health = check(children, job, api.list("Pod"), "cpu", CONFIG, now)
        return health and health.reason

    assert reason(0) == "Checking"
    sync_jobs(api)
    if state:
        api.list("Pod")[0]["status"]["containerStatuses"] = [{"name": "runtime", "state": state}]
    assert reason(10) == "Checking"
    assert reason(CONFIG.progress_deadline_seconds) == later
