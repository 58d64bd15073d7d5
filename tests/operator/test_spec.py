import functools
from pathlib import Path

import pytest
import yaml

from arriero_operator.api import crd
from arriero_operator.api.spec import InvalidSpecError, parse_spec
from arriero_operator.objects import names
from tests.operator.specs import BAD, GOOD, model

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("raw", GOOD.values(), ids=GOOD)
def test_a_good_spec_is_accepted(raw):
    assert parse_spec(raw).model.source == raw["model"]["source"]


@pytest.mark.parametrize(("raw", "field", "remedy"), BAD.values(), ids=BAD)
def test_a_bad_spec_gets_one_line_with_the_field_and_the_remedy(raw, field, remedy):
    with pytest.raises(InvalidSpecError) as refusal:
        parse_spec(raw)
    message = str(refusal.value)
    assert message.startswith(field)
    assert remedy in message
    assert "\n" not in message


def test_a_field_from_a_newer_crd_is_refused_rather_than_ignored():
    with pytest.raises(InvalidSpecError, match=r"spec\.adapters: .* upgrade the operator"):
        parse_spec({**model(), "adapters": []})


@pytest.mark.parametrize("field", ["args", "podTemplate", "tgiRouter"])
def test_custom_pods_can_be_turned_off(field):
    value = (GOOD["everything"] | GOOD["hardware"])[field]
    with pytest.raises(InvalidSpecError, match=rf"spec\.{field}: remove it"):
        parse_spec({**model(), field: value}, allow_custom_pods=False)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"containers": "runtime"}, "containers"),
        ({"containers": [{"image": "a"}]}, "its name"),
        ({"containers": [{"name": "a", "resources": {"limits": {"cpu": "many"}}}]}, "many"),
        ({"containers": [{"name": "a", "resources": "some"}]}, "requests and limits"),
        ({"volumes": "none"}, "volumes"),
        ({"nodeSelector": {"spot": True}}, "nodeSelector.spot"),
        ({"a": functools.reduce(lambda inner, _: [inner], range(40), [])}, "32 deep"),
    ],
)
def test_a_malformed_pod_template_is_named(spec, words):
    with pytest.raises(InvalidSpecError, match=f"^spec.podTemplate.*{words}"):
        parse_spec({**model(), "podTemplate": {"spec": spec}})


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    example = yaml.safe_load(path.read_text())
    assert parse_spec(example["spec"], allow_custom_pods=False).model.source.startswith("hf://")


@pytest.mark.parametrize("folder", ["crds", "charts/arriero/files"])
def test_the_committed_crd_matches_the_typed_spec(folder):
    committed = (ROOT / folder / "inferenceservices.yaml").read_text()
    assert committed == crd.to_yaml(), "run `make crds`"
    assert len(committed) < 100_000


def test_every_field_is_explained_and_documented():
    manual = (ROOT / "docs/inferenceservice.md").read_text()

    def check(schema, documented_depth):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            assert field.get("description"), name
            assert documented_depth < 1 or name in manual
            check(field, documented_depth - 1)

    top = crd.build()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    check(top["spec"], 3)
    check(top["status"], 1)


def test_the_inference_pool_example_selects_the_pods_that_serve():
    pool, route = yaml.safe_load_all((ROOT / "examples/inference-pool/smollm2.yaml").read_text())
    assert pool["spec"]["selector"]["matchLabels"] == names.pod_labels("smollm2")
    assert pool["spec"]["targetPorts"] == [{"number": names.HTTP_PORT}]
    assert route["spec"]["rules"][0]["backendRefs"][0]["name"] == pool["metadata"]["name"]
