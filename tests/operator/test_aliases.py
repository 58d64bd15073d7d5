"""The operator reads other servers' flags in `args` as the runtime does."""

import dataclasses

import pytest

from arriero.planning import aliases
from arriero.planning.reports import Setting
from arriero_operator.api.spec import InvalidSpecError, parse_spec
from arriero_operator.api.wording import in_spec_terms
from tests.operator.specs import model
from tests.operator.world import World
from tests.support.llamas import FACTS_8B
from tests.support.nodes import cpu


@pytest.mark.parametrize("flag", [*aliases.MODEL_FLAGS, *aliases.REPO_FLAGS, *aliases.FILE_FLAGS])
def test_no_spelling_names_another_model(flag):
    for name in (flag, flag[:2] + flag[2:].replace("-", "_")):
        for args in ([name, "a/b"], [f"{name}=a/b"]):
            with pytest.raises(InvalidSpecError, match=r"set model\.source"):
                parse_spec(model() | {"args": args})


@pytest.mark.parametrize("alias", aliases.ALIASES, ids=lambda alias: alias.ours)
def test_no_alias_stands_for_a_flag_that_args_may_not_have(alias):
    assert parse_spec(model() | {"args": [alias.ours]}).args == [alias.ours]


@pytest.mark.parametrize(
    ("args", "backend"),
    [
        (["-ctk", "q8_0"], "llamacpp"),
        (["--mlock"], "llamacpp"),
        (["-fa", "off"], "llamacpp"),
        (["-fa", "-ngl", "99"], "native"),
        (["--n-gpu-layers=99"], "native"),
        (["-tb", "4", "-tb", "-1", "-fa", "off", "-fa", "on"], "native"),
        (["-c"], "native"),  # The runtime refuses this.
    ],
)
def test_an_alias_chooses_the_backend_that_the_runtime_will(args, backend):
    facts = dataclasses.replace(FACTS_8B, native_kernels=True)
    assert World(cpu()).place(facts=facts, args=args).placement.backend == backend


def test_an_error_blames_no_field_that_an_alias_has_overridden():
    parts = [Setting("max_total_tokens")]
    assert in_spec_terms(parts, ["-c", "9"]) == "--max-total-tokens"
    assert in_spec_terms(parts, ["-c", "0"]) == "--max-total-tokens"
    assert in_spec_terms(parts, ["-n", "9"]) == "limits.maxTotalTokens"
