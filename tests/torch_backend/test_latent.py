"""Latent and sparse attention on torch, against transformers."""

import pytest

from arriero.backends.contract import Chunk
from arriero.backends.torch.layers.registry import cached_layers
from arriero.errors import ModelError
from arriero.model.architectures.latent_cache import LATENT_FAMILIES, kv_groups
from tests.support.adapters import PeftOracle, load_adapter, make_adapter
from tests.support.checkpoints import TOKENS, make_tiny
from tests.support.latent import VARIANTS, attention_error, tiny_config, tiny_model
from tests.support.numerics import TOP, errors, worst
from tests.support.oracle import Oracle
from tests.support.paged_lora import SeededAdapter
from tests.support.torch_backend import load_torch


def test_each_family_has_a_variant():
    assert {tiny_config(name)["family"] for name in VARIANTS} == {*LATENT_FAMILIES}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_layer_equals_its_module_and_caches_what_the_config_says(variant):
    model = tiny_model(variant)
    layers = cached_layers(model)
    groups = kv_groups(model.config.to_dict())
    assert sum(g.values_per_token for g in groups) == sum(each.values_per_token for each in layers)
    assert attention_error(model, layers) < 1e-4


def test_an_adapter_is_refused_on_the_layer_that_float16_leaves_in_float32(tmp_path):
    base = make_tiny(tmp_path, **tiny_config("deepseek_v32") | {"index_topk": 64})
    backend = load_torch(base, "F16", lora_ranks=4, fixed_shapes=True, least_bucket=64)
    name = "model.layers.0.self_attn.indexer.weights_proj"
    with pytest.raises(ModelError, match=f"changes {name},"):
        backend.add_adapter(1, SeededAdapter(4, {name: (20, 64)}))


def test_two_ranks_split_the_heads_and_absorb_an_adapter(tmp_path):
    base = make_tiny(tmp_path / "base", **tiny_config("glm_moe_dsa"))
    names = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "wq_b", "wk"]
    folder = make_adapter(tmp_path / "all", base, target_modules=names)
    backend = load_torch(base, ranks=2, lora_ranks=4)
    try:
        backend.add_adapter(1, load_adapter(folder, base, tmp_path))
        tokens, oracle = TOKENS[:30], PeftOracle(base, {"all": folder})
        chunks = [Chunk(n, tokens, 0, 29, 30, TOP, scored=range(29), adapter=n) for n in (0, 1)]
        for result, name in zip(backend.step(chunks), (None, "all"), strict=True):
            assert worst(result.scored, oracle.logprobs(tokens, name)) < 1e-3
        for slot in (0, 1):
            backend.release(slot)
        assert max((by_case := errors(backend, Oracle(base), TOKENS[:70])).values()) < 1e-3, by_case
    finally:
        backend.close()
