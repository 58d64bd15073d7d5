"""The facts that planning goes by are true of real checkpoints, and of the pinned transformers."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.facts import read_facts
from arriero.planning.architectures import WITHOUT_TP_PLAN
from tests.support.checkpoints import make_tiny, rewrite_gguf, to_gguf


def test_the_architectures_without_a_tensor_parallel_plan_are_transformers():
    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    assert {
        n for n in names if not transformers.CONFIG_MAPPING[n].base_model_tp_plan
    } == WITHOUT_TP_PLAN


def test_experts_and_windows_are_read_from_the_config(tmp_path):
    def facts(family, **config):
        folder = make_tiny(tmp_path / family, family, **config)
        return read_facts(open_checkpoint(str(folder), Cache(tmp_path)))

    assert facts("mixtral", num_local_experts=3).experts == 3
    assert facts("mistral", sliding_window=19).windowed_context_length == 19


def test_a_gguf_that_only_llamacpp_can_run_is_marked_so(tmp_path):
    plain = to_gguf(make_tiny(tmp_path / "model"), tmp_path / "plain.gguf")
    partial = rewrite_gguf(plain, tmp_path / "partial.gguf", {"llama.rope.dimension_count": 4})
    wide = rewrite_gguf(plain, tmp_path / "wide.gguf", float64=["blk.1.ffn_up.weight"])
    paths = plain, partial, wide
    found = [read_facts(open_checkpoint(str(path), Cache(tmp_path))) for path in paths]
    assert [facts.llamacpp_only for facts in found] == [None, "partial RoPE", "weights of type F64"]
