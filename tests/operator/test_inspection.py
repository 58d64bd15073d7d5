"""Where the model's facts come from: the stored records, or the inspect Job."""

import dataclasses
import json

import pytest

from arriero_operator.api.health import Phase
from arriero_operator.api.records import InspectedModel
from arriero_operator.api.spec import parse_spec
from arriero_operator.controller.inspection import inspect, inspection_key, recorded_model
from arriero_operator.kube.children import Children
from arriero_operator.objects import names
from arriero_operator.render.inspect_job import render_inspect_job
from tests.operator.controllers import sync_jobs
from tests.operator.fake_api import FakeApi
from tests.operator.specs import model
from tests.operator.test_children import OWNER
from tests.operator.world import CONFIG
from tests.support.llamas import FACTS_8B

REPORT = dataclasses.asdict(FACTS_8B)


def run(api, spec=None):
    job = render_inspect_job(OWNER, parse_spec(spec or model()), CONFIG, None, False)
    return inspect(Children(api, api.state.cache, OWNER), job, api.list("Pod"), "key")


def finish_job(api, report, exit_code=0, restarts=0):
    """Starts the Job's pod, and writes the status that a kubelet would."""
    sync_jobs(api)
    ended = {"terminated": {"exitCode": exit_code, "message": json.dumps(report)}}
    container = {"name": names.CONTAINER, "state": ended, "restartCount": restarts}
    api.set_status(api.list("Pod")[-1], {"containerStatuses": [container]})


@pytest.fixture
def api():
    api = FakeApi()
    assert run(api).reason == "Inspecting"
    return api


def test_the_jobs_report_becomes_the_model(api):
    finish_job(api, REPORT)
    inspected = run(api)
    assert (inspected.facts, inspected.inspected_for) == (FACTS_8B, "key")


@pytest.mark.parametrize(
    ("reason", "restarts", "phase"),
    [
        ("ModelNotFound", 0, Phase.STALLED),
        ("SourceUnreachable", 0, Phase.DEGRADED),
        ("SourceUnreachable", 2, Phase.STALLED),
    ],
)
def test_only_an_unreachable_source_is_given_time_to_recover(api, reason, restarts, phase):
    finish_job(api, {"reason": reason, "error": "The cause."}, 1, restarts)
    health = run(api)
    assert (health.phase, health.reason, health.message) == (phase, reason, "The cause.")


def test_a_report_that_cannot_be_read_stalls_the_service(api):
    finish_job(api, {"layers": "many"})
    assert run(api).reason == "InspectionFailed"


def test_the_report_of_an_earlier_source_is_not_used(api):
    finish_job(api, REPORT)
    assert run(api, model("hf://org/other")).reason == "Inspecting"
    [job] = api.list("Job")
    assert "hf://org/other" in job["spec"]["template"]["spec"]["containers"][0]["args"]


def test_a_job_whose_pod_was_collected_unread_runs_again(api):
    [job] = api.list("Job")
    api.set_status(job, {"conditions": [{"type": "Complete", "status": "True"}]})
    assert run(api).reason == "Inspecting"
    assert api.list("Job")[0]["metadata"]["uid"] != job["metadata"]["uid"]


@pytest.mark.parametrize(("source", "again"), [("hf://org/repo", False), ("pvc://models", True)])
def test_the_replace_annotation_inspects_again_unless_the_model_is_pinned(source, again):
    before, after = (
        inspection_key({"metadata": {"annotations": each}}, parse_spec(model(source)))
        for each in ({}, {names.REPLACE_KEY: "now"})
    )
    assert (before != after) == again


def test_a_childs_record_wins_over_the_status_unless_it_is_invalid_or_of_another_source():
    def record(revision):
        return InspectedModel(**REPORT | {"inspected_for": "key", "revision": revision}).to_json()

    def recorded(annotation, key="key"):
        child = {"metadata": {"annotations": {names.MODEL_KEY: annotation}}}
        found = recorded_model({"status": {"model": record("status")}}, child, key)
        return found and found.revision

    assert recorded(json.dumps(record("child"))) == "child"
    assert recorded("{") == "status"
    assert recorded(json.dumps(record("child")), "other") is None
