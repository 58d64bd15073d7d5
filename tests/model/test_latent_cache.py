"""What a config says that latent attention caches. torch_backend/test_latent.py has each family."""

import pytest
import transformers

from arriero.errors import ModelError
from arriero.model.architectures.latent_cache import LATENT_FAMILIES, kv_groups
from arriero.planning.kv_layout import KvGroup


def groups(family, **config):
    return kv_groups({"model_type": family, "num_hidden_layers": 10} | config)


@pytest.mark.parametrize("family", LATENT_FAMILIES)
def test_missing_sizes_are_transformers_defaults(family):
    assert groups(family) == kv_groups(
        transformers.AutoConfig.for_model(family, num_hidden_layers=10).to_dict()
    )


@pytest.mark.parametrize(
    "schedule",
    [
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_freq": 3},
        {"index_topk_freq": 2, "index_topk_pattern": "FSSSSSSFFS"},
    ],
)
def test_only_layers_with_their_own_indexer_cache_its_keys(schedule):
    config = transformers.AutoConfig.for_model("glm_moe_dsa", num_hidden_layers=10, **schedule)
    own = KvGroup(config.indexer_types.count("full"), 1, 128, 0)
    assert groups("glm_moe_dsa", **schedule) == (KvGroup(10, 1, 576, 0), own)


def test_each_of_longcats_layers_attends_twice():
    assert kv_groups({"model_type": "longcat_flash", "num_layers": 28})[0].layers == 56


@pytest.mark.parametrize(
    "wrong",
    [
        {"kv_lora_rank": None},
        {"qk_rope_head_dim": 63},
        {"indexer_types": ["shared"] + ["full"] * 9},
        {"indexer_types": ["full"] * 9},
        {"index_topk_pattern": "FSXFSSFSSF"},
        {"index_head_dim": 32},
    ],
    ids=str,
)
def test_a_wrong_value_is_named(wrong):
    with pytest.raises(ModelError, match=f"as {next(iter(wrong))} in config.json is wrong"):
        groups("glm_moe_dsa", **wrong)
