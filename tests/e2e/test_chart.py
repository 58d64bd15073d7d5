import json
import subprocess

import pytest
import yaml

from arriero_operator.main import parse_arguments
from devcluster.common import SetupError, run
from devcluster.demo import OPERATOR_NAMESPACE, RELEASE
from tests.e2e.cluster import CHART, SOURCE, eventually, install_chart, manifest, uninstall_chart

IDLE = {"model": {"source": SOURCE}, "replicas": 0}
OPERATOR = f"system:serviceaccount:{OPERATOR_NAMESPACE}:{RELEASE}-operator"


def template(*settings):
    return run("helm", "template", RELEASE, CHART, *(f"--set={setting}" for setting in settings))


def allowed(user, verb, resource):
    command = ["kubectl", "auth", "can-i", verb, resource, f"--as={user}", "--namespace=default"]
    answer = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return {"yes": True, "no": False}[answer]


def test_the_chart_passes_lint():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, "--set=image.registry=r")


@pytest.mark.parametrize(
    ("settings", "words"),
    [([], "make images"), (["image.registry=r", "allowargs=false"], "allowargs")],
)
def test_missing_and_misspelt_values_are_refused(settings, words):
    with pytest.raises(SetupError) as refusal:
        template(*settings)
    assert words in str(refusal.value).partition("\n")[2]


def test_values_reach_the_operator_as_flags_that_it_knows():
    text = template("image.registry=r/", "image.pullSecrets={a,b}", "runtime.startupSeconds=60")
    (deployment,) = (item for item in yaml.safe_load_all(text) if item["kind"] == "Deployment")
    flags = parse_arguments(deployment["spec"]["template"]["spec"]["containers"][0]["args"])
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert flags.runtime_image == f"r/arriero-runtime:{version}"
    assert flags.image_pull_secret == ["a", "b"]
    assert flags.startup_seconds == 60


def test_the_operator_can_read_no_secret_and_edit_no_spec(chart):
    assert allowed(OPERATOR, "create", "deployments")
    assert not allowed(OPERATOR, "get", "secrets")
    assert not allowed(OPERATOR, "create", "pods")
    assert not allowed(OPERATOR, "patch", "inferenceservices")


def test_a_namespaces_editors_can_create_inference_services(chart):
    run("kubectl", "create", "rolebinding", "ann", "--clusterrole=edit", "--user=ann")
    assert eventually(lambda: allowed("ann", "create", "inferenceservices"))


def test_an_upgrade_can_turn_args_off_and_change_the_runtime_image(ns):
    ns.apply(manifest("with-args", {**IDLE, "args": ["--n-threads=1"]}))
    ns.wait_for("with-args", "Ready", "ScaledToZero")
    install_chart("--set=allowArgs=false", "--set=runtime.image=localhost/absent:1")
    ns.apply(manifest("plain", {"model": {"source": SOURCE}}))

    assert ns.wait_for("with-args", "Stalled", "InvalidSpec").startswith("spec.args: remove it")
    assert "localhost/absent:1" in ns.wait_for("plain", "Stalled", "ImagePullFailed")
    assert "localhost/absent" not in json.dumps(ns.get("deployment", "with-args"))


def test_uninstalling_leaves_models_and_they_can_still_be_deleted(ns):
    ns.apply(manifest("llm", IDLE))
    ns.wait_for("llm", "Ready", "ScaledToZero")
    uninstall_chart()
    try:
        assert len(ns.find("aisvc,deployments,services")) == 3
        ns.kubectl("delete", "aisvc/llm")
        eventually(lambda: not ns.find("aisvc,deployments,services"))
    finally:
        # The operator's own pod must pass the strictest level too.
        level = "pod-security.kubernetes.io/enforce=restricted"
        run("kubectl", "label", "namespace", OPERATOR_NAMESPACE, level)
        install_chart()
