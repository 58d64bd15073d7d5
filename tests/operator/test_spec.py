from pathlib import Path

import pytest
import yaml

from arriero_operator import crd
from arriero_operator.spec import InvalidSpecError, parse_spec
from tests.operator.specs import BAD, GOOD, model

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("raw", GOOD.values(), ids=GOOD)
def test_a_good_spec_is_accepted(raw):
    assert parse_spec(raw, allow_args=True).model.source == raw["model"]["source"]


@pytest.mark.parametrize(("raw", "field", "remedy"), BAD.values(), ids=BAD)
def test_a_bad_spec_gets_one_line_with_the_field_and_the_remedy(raw, field, remedy):
    with pytest.raises(InvalidSpecError) as refusal:
        parse_spec(raw, allow_args=True)
    message = str(refusal.value)
    assert message.startswith(field)
    assert remedy in message
    assert "\n" not in message


def test_a_field_from_a_newer_crd_is_refused_rather_than_ignored():
    with pytest.raises(InvalidSpecError, match=r"spec\.hardware: .* upgrade the operator"):
        parse_spec({**model(), "hardware": []}, allow_args=True)


def test_args_can_be_turned_off():
    assert parse_spec(model(), allow_args=False).args == []
    with pytest.raises(InvalidSpecError, match=r"spec\.args: remove it"):
        parse_spec({**model(), "args": ["--n-threads=1"]}, allow_args=False)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    example = yaml.safe_load(path.read_text())
    assert parse_spec(example["spec"], allow_args=False).model.source.startswith("hf://")


@pytest.mark.parametrize("folder", ["crds", "charts/arriero/files"])
def test_the_committed_crd_matches_the_typed_spec(folder):
    committed = (ROOT / folder / "inferenceservices.yaml").read_text()
    assert committed == crd.to_yaml(), "run `make crds`"


def test_every_field_is_explained_and_documented():
    manual = (ROOT / "docs/inferenceservice.md").read_text()

    def check(schema):
        for name, field in schema.get("properties", {}).items():
            assert field.get("description"), name
            assert name in manual
            check(field)

    top = crd.build()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    check(top["spec"])
    check(top["status"])
