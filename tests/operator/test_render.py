import copy
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arriero_operator import drift, names
from arriero_operator.config import Config
from arriero_operator.render import render
from arriero_operator.spec import parse_spec
from tests.operator.specs import GOOD, model

OWNER = {"name": "llm", "namespace": "team", "uid": "u1"}
CONFIG = Config(runtime_image="runtime:1")


def rendered(raw, owner=OWNER, config=CONFIG, claims=()):
    return render(owner, parse_spec(raw, allow_args=True), config, list(claims))


def pod_of(children):
    return children.deployment["spec"]["template"]["spec"]


def container_of(children):
    return pod_of(children)["containers"][0]


def test_fields_become_flags_that_args_can_override():
    arguments = container_of(rendered(GOOD["everything"]))["args"]
    assert arguments[0] == "serve"
    assert {
        "--served-model-name=llm",
        "--quantize=F16",
        "--backend=llamacpp",
        "--max-input-tokens=7",
        "--max-total-tokens=8",
        "--max-batch-size=256",
    } <= set(arguments)
    assert arguments[-5:] == ["--n-threads", "2", "--port-like=1", "--", "hf://org/repo"]


def test_the_kubelet_cannot_expand_secrets_into_users_text():
    raw = {**model(servedName="$(HF_TOKEN)"), "args": ["--revision=$(ARRIERO_API_KEY)"]}
    arguments = container_of(rendered(raw))["args"]
    assert "--served-model-name=$$(HF_TOKEN)" in arguments
    assert "--revision=$$(ARRIERO_API_KEY)" in arguments


def test_secrets_are_passed_by_reference():
    env = {item["name"]: item for item in container_of(rendered(GOOD["everything"]))["env"]}
    assert env["HF_TOKEN"]["valueFrom"]["secretKeyRef"] == {"name": "hf", "key": "HF_TOKEN"}
    assert env["ARRIERO_API_KEY"]["valueFrom"]["secretKeyRef"] == {"name": "key", "key": "token"}


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("pvc://models", "/mnt/model"),
        ("pvc://models/a/b.gguf", "/mnt/model/a/b.gguf"),
        ("pvc://models//etc/", "/mnt/model/etc"),
    ],
)
def test_a_claim_source_is_a_path_in_a_read_only_mount(source, path):
    children = rendered(model(source))
    assert container_of(children)["args"][-1] == path
    mount = {"name": "model", "mountPath": "/mnt/model", "readOnly": True}
    assert mount in container_of(children)["volumeMounts"]


def test_a_claim_that_holds_both_the_model_and_the_cache_is_one_volume():
    pod = pod_of(rendered({**model("pvc://data/llama"), "cache": {"claimName": "data"}}))
    claims = [volume.get("persistentVolumeClaim") for volume in pod["volumes"]]
    assert [claim for claim in claims if claim] == [{"claimName": "data"}]


@pytest.mark.parametrize(
    ("modes", "surge"), [([], 1), (["ReadWriteMany"], 1), (["ReadOnlyMany", "ReadWriteOnce"], 0)]
)
def test_a_rollout_surges_unless_a_claim_is_tied_to_one_node(modes, surge):
    claims = [{"spec": {"accessModes": [mode]}} for mode in modes]
    strategy = rendered(model(), claims=claims).deployment["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": surge, "maxUnavailable": 1 - surge}


def test_a_slow_load_is_ended_by_neither_the_probe_nor_the_deadline():
    children = rendered(model(), config=Config("runtime:1", startup_seconds=7201))
    probe = container_of(children)["startupProbe"]
    budget = probe["periodSeconds"] * probe["failureThreshold"]
    assert 7201 <= budget < children.deployment["spec"]["progressDeadlineSeconds"]


def test_scaling_leaves_the_pod_template_alone():
    one, three = (rendered({**model(), "replicas": count}).deployment["spec"] for count in (1, 3))
    assert one["template"] == three["template"]
    assert three["replicas"] == 3


def test_children_are_owned_and_do_not_inherit_labels():
    for child in rendered(model(), owner={**OWNER, "labels": {"app.kubernetes.io/instance": "a"}}):
        assert drift.is_owned(child, "u1")
        assert not drift.is_owned(child, "u2")
        assert "app.kubernetes.io/instance" not in child["metadata"]["labels"]


@given(st.from_regex(r"[a-z0-9]([-a-z0-9.]{0,250}[a-z0-9])?", fullmatch=True))
def test_any_resource_name_gives_a_valid_service_name(name):
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", names.child_name(name))


def test_names_that_look_alike_get_different_children():
    alike = ["llama-3-1", "llama-3.1", "llama.3.1", "a" * 70, "a" * 71]
    assert len({names.child_name(name) for name in alike}) == len(alike)
    assert names.child_name("llama-3-1") == "llama-3-1"


class TestDrift:
    desired = rendered(GOOD["everything"]).deployment

    @pytest.fixture
    def live(self):
        return copy.deepcopy(self.desired)

    @pytest.fixture
    def container(self, live):
        return live["spec"]["template"]["spec"]["containers"][0]

    def test_defaults_respellings_and_additions_are_not_drift(self, live, container):
        live["metadata"]["annotations"]["team"] = "search"
        container["env"].insert(0, {"name": "TZ", "value": "UTC"})
        container["resources"]["requests"]["cpu"] = "500m"
        container["resources"]["limits"]["cpu"] = "2"
        assert drift.is_current(live, self.desired)

    @pytest.mark.parametrize(
        "edit",
        [
            lambda container: container.update(image="other"),
            lambda container: container["args"].append("--more"),
            lambda container: container["env"].pop(),
            lambda container: container.pop("startupProbe"),
            lambda container: container["resources"]["limits"].update(cpu="3"),
        ],
    )
    def test_an_edit_to_one_of_our_fields_is_drift(self, live, container, edit):
        edit(container)
        assert not drift.is_current(live, self.desired)

    def test_a_field_that_we_stop_setting_is_drift(self, live):
        smaller = {key: value for key, value in GOOD["everything"].items() if key != "resources"}
        assert not drift.is_current(live, rendered(smaller).deployment)
