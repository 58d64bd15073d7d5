"""Which part of each weight a rank holds. Planning gives each an equal share."""

import pytest
import torch
import transformers
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

from arriero.backends.torch.distributed.tp_plan import distributed_config
from arriero.backends.torch.quantization.loading import own_ranges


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


def test_a_rank_gets_a_part_of_both_gate_and_up_in_llama_4s_experts():
    """`make test-xla` runs this on torch 2.9, where transformers' own style does not."""
    experts = torch.nn.ParameterDict({"gate_up_proj": torch.empty(2, 4, 8, device="meta")})
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = distributed.init_device_mesh("cpu", (2,))
        ALL_PARALLEL_STYLES["packed_rowwise"].shard_param(experts, "gate_up_proj", mesh)
        assert own_ranges(experts["gate_up_proj"])[2] == [range(2), range(4, 6)]
    finally:
        distributed.destroy_process_group()
