"""model.draft: its inspection, its pods, and the commands that preview them."""

import dataclasses
import json

import pytest

from arriero.cli.main import app
from arriero.errors import OptionError
from arriero_operator.api.records import InspectedModel, Pool
from arriero_operator.objects import names, pods
from arriero_operator.render.check_job import render_check_job
from arriero_operator.render.pod import render_pod
from tests.operator.specs import model
from tests.operator.test_children import OWNER
from tests.operator.test_inspection import REPORT, finish_job
from tests.operator.test_kubectl_plugin import cluster, manifest, plan  # noqa: F401
from tests.operator.test_reconcile import inspected, overall, run
from tests.operator.world import CONFIG, request_of
from tests.support.llamas import FACTS_1B
from tests.support.nodes import l4
from tests.support.plans import serve_options_of

DRAFT_REPORT = dataclasses.asdict(FACTS_1B)
DRAFT = {"source": "hf://org/small"}
SHORT = {"limits": {"maxTotalTokens": 1024}}
CPU = Pool(kind="cpu", millicores=2000)


def resource(api):
    return api.objects[names.KIND, "llm"]


def container(api, kind):
    [body] = api.list(kind)
    return body["spec"]["template"]["spec"]["containers"][0]


def edit(api, **fields):
    body = resource(api)
    body["spec"] |= model(**fields)
    body["metadata"]["generation"] += 1
    api.store(body)
    run(api)


def with_drafts_job(**fields):
    api = inspected([l4()], **SHORT, **model(draft=DRAFT, **fields))
    assert run(api) == 0
    run(api)
    return api


def request_with(**spec):
    return dataclasses.replace(request_of(**spec), draft_facts=FACTS_1B)


def test_the_draft_is_inspected_after_the_model_and_pinned():
    api = with_drafts_job(revision="v1", tokenSecretRef={"name": "hf"})
    job = container(api, "Job")
    assert job["args"] == ["inspect", "--output=/dev/termination-log", "--", "hf://org/small"]
    assert "HF_TOKEN" in [variable["name"] for variable in job["env"]]
    assert pods.condition(resource(api), "ModelResolved")["status"] == "False"
    finish_job(api, DRAFT_REPORT)
    run(api)
    run(api)
    assert api.list("Job") == []
    assert resource(api)["status"]["model"]["draft"]["revision"] == "decade"
    options = serve_options_of({"containers": [container(api, "Deployment")]})
    assert (options.draft_model, options.draft_revision) == ("hf://org/small", "decade")
    assert options.revision == "c0ffee"

    del resource(api)["status"]  # As after a restore from a backup.
    api.store(resource(api))
    run(api)
    assert api.list("Job") == []


def test_adding_a_draft_keeps_the_models_pin_and_removing_it_leaves_no_trace():
    api = inspected([l4()], **SHORT)
    run(api)
    before = json.dumps([container(api, "Deployment"), resource(api)["status"]["model"]])
    assert "draft" not in json.dumps([api.list("Deployment"), resource(api)["status"]])
    edit(api, draft=DRAFT)
    assert container(api, "Job")["args"][-1] == "hf://org/small"
    finish_job(api, DRAFT_REPORT)
    run(api)
    assert "--draft-model=hf://org/small" in container(api, "Deployment")["args"]
    edit(api)
    assert json.dumps([container(api, "Deployment"), resource(api)["status"]["model"]]) == before


@pytest.mark.parametrize(
    ("report", "exit_code", "reason", "message"),
    [
        ({"reason": "ModelNotFound", "error": "No."}, 1, "ModelNotFound", "model.draft: No."),
        (DRAFT_REPORT | {"vocab_size": 32000}, 0, "InvalidSpec", "of model.draft has 32000 tokens"),
    ],
)
def test_a_bad_draft_is_named_in_the_status(report, exit_code, reason, message):
    api = with_drafts_job()
    finish_job(api, report, exit_code)
    run(api)
    assert (overall(api), api.list("Deployment")) == (("Stalled", reason), [])
    assert message in pods.condition(resource(api), "Stalled")["message"]


def test_the_pod_requests_memory_and_disk_for_the_draft():
    alone, both = request_of().size(CPU), request_with(**model(draft=DRAFT)).size(CPU)
    assert both.needed_bytes == alone.needed_bytes + both.plan.draft.total_bytes()
    assert both.kv_tokens == alone.kv_tokens
    for name in ("memory", "ephemeral-storage"):
        assert both.requests[name] > alone.requests[name] + both.plan.draft.served.weight_bytes


@pytest.mark.parametrize(
    ("claim", "volume"), [("models", "model"), ("kept", "cache"), ("small", "draft")]
)
def test_the_drafts_claim_is_mounted_and_no_claim_is_listed_twice(claim, volume):
    spec = model("pvc://models/big", draft={"source": f"pvc://{claim}/a $b"})
    request = request_with(**spec, cache={"claimName": "kept"})
    pod = render_pod("llm", request, CPU, CONFIG)["spec"]
    claims = [v["persistentVolumeClaim"]["claimName"] for v in pod["volumes"][1:]]
    assert sorted(claims) == sorted(request.spec.claims) == sorted({"models", "kept", claim})
    [runtime] = pod["containers"]
    assert {"name": volume, "mountPath": "/mnt/draft", "readOnly": True} in runtime["volumeMounts"]
    assert "--draft-model=/mnt/draft/a $$b" in runtime["args"]


def test_the_check_counts_the_draft(tmp_path):
    request = request_with(**model(draft=DRAFT))
    template = render_pod("llm", request, CPU, CONFIG)
    record = InspectedModel(**REPORT, draft=DRAFT_REPORT)
    job = render_check_job(OWNER, template, record, CPU)
    _, *arguments = job["spec"]["template"]["spec"]["containers"][0]["args"]
    arguments[arguments.index("--output=/dev/termination-log")] = f"--output={tmp_path / 'log'}"

    def check(memory):
        app(["check", f"--memory={memory}", *arguments], standalone_mode=False)

    check(request.size(CPU).needed_bytes)
    with pytest.raises(OptionError, match="of memory"):
        check(request_of().size(CPU).needed_bytes)


def test_the_plugin_plans_with_the_draft(plan, tmp_path, capsys):  # noqa: F811
    spec = manifest(**SHORT, **model(draft={"source": "pvc://models/small"}))
    assert "with --draft-facts" in plan(cluster(l4()), [spec])
    (tmp_path / "draft.json").write_text(json.dumps(DRAFT_REPORT))
    assert plan(cluster(l4()), [spec], "--draft-facts=draft.json") == 0
    assert "Draft:     1.2B parameters as BF16" in capsys.readouterr().out
