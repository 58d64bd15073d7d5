"""Hybrid models under tensor parallelism."""

import re

import pytest
import torch

from arriero.backends.torch.layers.recurrent.tp_plans import complete_tp_plan
from tests.support.checkpoints import TOKENS
from tests.support.hybrid_checkpoint import save_hybrid
from tests.support.numerics import scores, worst
from tests.support.recurrent import HYBRIDS, hybrid_config, tiny_hybrid
from tests.support.torch_backend import load_torch

# Routers, projections with one output for each head, and Nemotron's into and out of its experts.
SMALL = r"\.(gate|router|shared_expert_gate|[ab]_proj|fc\d_latent_proj)$"


@pytest.mark.parametrize("family", HYBRIDS)
def test_no_large_weight_is_whole_on_each_rank(family):
    """The plan gives each device an equal share of the weights."""
    model = tiny_hybrid(hybrid_config(family))
    complete_tp_plan(model.config)
    linear = {
        re.sub(r"\.\d+\.", ".*.", name)
        for name, module in model.model.named_modules()
        if isinstance(module, torch.nn.Linear) and not re.search(SMALL, name)
    }
    assert linear
    assert linear <= model.config.base_model_tp_plan.keys()


def error_on_two_ranks(folder, family, **changes):
    oracle = save_hybrid(folder, family, **changes)
    backend = load_torch(folder, ranks=2)
    for module in oracle.modules():
        if limit := getattr(module, "time_step_limit", None):  # 1e308 overflows there.
            module.time_step_limit = limit[0], min(limit[1], 1e30)
    texts = TOKENS[:60], TOKENS[100:123]
    try:
        found = scores(backend, *texts, stride=21)
    finally:
        backend.close()
    expected = [oracle(torch.tensor([text]), use_cache=False).logits[0] for text in texts]
    return max(map(worst, found, [logits.log_softmax(-1).numpy() for logits in expected]))


def test_two_ranks_give_transformers_numbers(tmp_path):
    assert error_on_two_ranks(tmp_path, "nemotron_h", num_key_value_heads=1) < 1e-3
