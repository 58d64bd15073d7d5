"""The API server's verdict on the specs that tests/operator gives to the operator."""

import pytest

from devcluster.common import ROOT
from tests.e2e.cluster import Namespace, manifest
from tests.operator.specs import BAD, GOOD

pytestmark = pytest.mark.usefixtures("chart")
DEFAULT = Namespace("default")


@pytest.mark.parametrize("spec", GOOD.values(), ids=GOOD)
def test_a_good_spec_is_accepted_and_starts_out_in_progress(spec):
    stored = DEFAULT.apply(manifest("good", spec), "--dry-run=server")
    assert stored["spec"]["replicas"] == 1
    assert stored["status"] == {"observedGeneration": -1}


@pytest.mark.parametrize(("spec", "field", "remedy"), BAD.values(), ids=BAD)
def test_a_bad_spec_is_refused_at_apply_time(spec, field, remedy):
    said = DEFAULT.refusal(manifest("bad", spec))
    assert any(field in line and remedy in line for line in said.splitlines()), said


def test_a_missing_source_and_a_misspelt_field_are_named():
    assert "spec.model.source: Required" in DEFAULT.refusal(manifest("bad", {"model": {}}))
    assert '"spec.replica"' in DEFAULT.refusal(manifest("bad", {**GOOD["hub"], "replica": 2}))


def test_the_examples_are_accepted():
    said = DEFAULT.kubectl("apply", "--dry-run=server", f"--filename={ROOT}/examples")
    assert said.count("created") == len(list(ROOT.glob("examples/*.yaml")))
