"""Plans and inspections that depend on what only the checkpoint or the operator knows."""

import json
import logging
from pathlib import Path

import pytest

from arriero.backends import conversion
from arriero.backends.hardware import Accelerator
from arriero.cli.inspection import check_can_load
from arriero.cli.options import ServeOptions
from arriero.cli.planning import plan_checkpoint
from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.planning.options import ExpectedPlan
from arriero.planning.reports import OPTIONS_GIVEN_VARIABLE, TERMINATION_LOG, encode_plan
from arriero_operator.api.spec import parse_spec
from arriero_operator.render.inspect_job import inspect_variables
from tests.operator.specs import model
from tests.support.llamas import AWQ, LLAMA32_1B, sparse_safetensors
from tests.support.plans import installed

OWN_CODE = {"model_type": "mule", "auto_map": {"AutoModelForCausalLM": "mule.MuleForCausalLM"}}


def test_a_cached_conversion_does_not_hide_that_the_source_is_quantized(tmp_path, caplog):
    source = str(sparse_safetensors(tmp_path / "model", LLAMA32_1B, AWQ))
    cache = Cache(tmp_path / "cache")
    checkpoint = open_checkpoint(source, cache)
    (path := conversion.cached_path(checkpoint, "Q8_0", cache)).parent.mkdir(parents=True)
    path.touch()

    told = ServeOptions(source, plan=encode_plan(ExpectedPlan("torch", "AWQ", "gpu", "id")))
    plan = plan_checkpoint(checkpoint, cache, told, Accelerator("gpu", "L4", 1), installed())
    assert plan.weight_type == "AWQ"
    with caplog.at_level(logging.INFO):
        plan_checkpoint(checkpoint, cache, ServeOptions(source, backend="torch"), None, installed())
    assert "The AWQ weights are converted to F32" in caplog.messages


def checkpoint_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).touch()
    return open_checkpoint(str(folder), Cache(folder / "cache"))


@pytest.mark.parametrize("config", [OWN_CODE, {"model_type": "bloom"}])
def test_an_earlier_operators_job_accepts_what_its_pods_options_may_allow(
    tmp_path, monkeypatch, config
):
    checkpoint, log = checkpoint_of(tmp_path, config), Path(TERMINATION_LOG)
    check_can_load(checkpoint, "auto", False, log)
    with pytest.raises(ModelError):
        check_can_load(checkpoint, "auto", False, None)
    monkeypatch.setenv(OPTIONS_GIVEN_VARIABLE, "true")
    with pytest.raises(ModelError):
        check_can_load(checkpoint, "auto", False, log)


def test_an_earlier_operators_job_refuses_what_no_option_allows(tmp_path):
    checkpoint = checkpoint_of(tmp_path, {"model_type": "mule"})
    with pytest.raises(ModelError, match="transformers lacks it"):
        check_can_load(checkpoint, "auto", False, Path(TERMINATION_LOG))


@pytest.mark.parametrize("task", ["embed", "generate"])
def test_the_job_gets_the_task_and_the_trust(task):
    spec = parse_spec(model(task=task) | {"args": ["--trust-remote-code"]})
    given = {"ARRIERO_TASK": task, "ARRIERO_TRUST_REMOTE_CODE": "true"}
    assert inspect_variables(spec) == given | {OPTIONS_GIVEN_VARIABLE: "true"}
