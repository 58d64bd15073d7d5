"""Planning gives each rank an equal share of the weights, so no large one may stay whole."""

import pytest
import torch
import transformers

from arriero.backends.torch.distributed.tp_plan import distributed_config


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma4_text", {"hidden_size_per_layer_input": 0}),
        ("gemma4_text", {"hidden_size_per_layer_input": 256}),
        ("gpt_oss", {"num_hidden_layers": 2}),
        ("nemotron_h", {}),
    ],
)
def test_nearly_all_weights_are_split(family, changes):
    config = transformers.AutoConfig.for_model(family, **changes)
    split = distributed_config(config, 2)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    rules, expert_rules, _ = model._resolve_parallel_plans(split)
    if "ep_dispatch_experts" in expert_rules.values():  # Or transformers applies none of them.
        rules |= expert_rules
    whole = sum(weight.numel() for name, weight in model.named_parameters() if name not in rules)
    assert whole < 0.02 * model.num_parameters()
