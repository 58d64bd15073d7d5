"""`make check-configs` on our own configs: one for each kind of layer and of quantization."""

import os
from unittest import mock

import pytest

from scripts import check_configs
from tests.support.tiny_checkpoints import CONFIG_FOLDER, sample_config


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):  # Starting torch sets variables.
        yield


@pytest.mark.parametrize("kind", sorted(path.stem for path in CONFIG_FOLDER.glob("*.json")))
def test_it_is_served_as_transformers_runs_it_and_in_the_size_that_inspect_says(kind, tmp_path):
    result = check_configs.check(sample_config(kind), tmp_path)
    assert result.verdict == "passed", str(result)


def test_an_architecture_that_transformers_lacks_is_refused_by_inspect(tmp_path):
    result = check_configs.check(sample_config("mamba") | {"model_type": "llama9"}, tmp_path)
    assert result.verdict == "refused"
    assert "llama9" in result.refusal


def test_the_check_fails_if_the_weights_are_not_the_oracles(tmp_path, monkeypatch, capsys):
    def with_another_oracle(config, folder, build=check_configs.build):
        tiny = build(config, folder)
        tiny.oracle.model.layers[0].mixer.A_log.data += 0.1  # The state decays a little sooner.
        return tiny

    monkeypatch.setattr(check_configs, "build", with_another_oracle)
    assert check_configs.main([str(CONFIG_FOLDER / "mamba.json")]) == 1
    assert "second turn on torch, a logprob is" in capsys.readouterr().out
