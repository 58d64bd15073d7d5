"""A multimodal checkpoint's language model, against transformers' whole model."""

import peft
import pytest
import torch

from arriero.backends.contract import Chunk
from arriero.backends.torch.model.text_only import Transposed
from arriero.errors import ModelError
from tests.support.adapters import load_adapter
from tests.support.checkpoints import TOKENS, edit_json, edit_tensors, make_tiny
from tests.support.multimodal import make_multimodal
from tests.support.numerics import TOP, scores, worst
from tests.support.oracle import Oracle
from tests.support.torch_backend import load_torch

TEXT = TOKENS[:40]


def error_of(tiny):
    backend = load_torch(tiny.path)
    try:
        return worst(*scores(backend, TEXT, stride=16), tiny.logprobs(TEXT))
    finally:
        backend.close()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe", "step3p7"])
def test_a_text_model_that_transformers_has_no_causal_lm_of(tmp_path, family):
    assert error_of(make_multimodal(tmp_path, family)) < 1e-3


def test_experts_that_are_stored_with_their_inputs_first(tmp_path):
    tiny = make_multimodal(tmp_path, "qwen3_vl_moe")

    def as_published(tensors):
        tensors.update({n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n})

    edit_tensors(tiny.path, as_published)
    assert error_of(tiny) < 1e-3
    stored = torch.arange(24).reshape(2, 3, 4)
    for rank_part in ((slice(1, 2),), (slice(None), slice(0, 2), slice(1, 3))):
        assert torch.equal(Transposed(stored)[rank_part], stored.mT[rank_part])


def test_mimo_is_a_qwen2_whose_mtp_layer_is_left_out_in_silence(tmp_path, caplog):
    folder = make_tiny(tmp_path, "qwen2")
    expected = Oracle(folder).logprobs(TEXT)
    mtp = {"model.mtp_layers.0.input_proj.weight": torch.ones(2, 2)}
    edit_tensors(folder, lambda tensors: tensors.update(mtp))
    edit_json(folder / "config.json", model_type="mimo", architectures=["MiMoForCausalLM"])
    assert worst(*scores(load_torch(folder), TEXT, stride=16), expected) < 1e-3
    assert "tensors are not part of the model" not in caplog.text


def test_an_adapter_of_the_whole_model_changes_its_language_model(tmp_path):
    tiny = make_multimodal(tmp_path / "base")
    plain = tiny.logprobs(TEXT)
    torch.manual_seed(0)
    config = {"r": 4, "init_lora_weights": False}
    everywhere = peft.LoraConfig(target_modules=["q_proj", "down_proj", "fc1"], **config)
    model = peft.get_peft_model(tiny.oracle, everywhere)  # It changes the oracle in place.
    model.add_adapter("images", peft.LoraConfig(target_modules=["fc1"], **config))
    model.save_pretrained(tmp_path / "lora")
    expected = tiny.logprobs(TEXT)
    assert abs(expected - plain).max() > 0.1

    backend = load_torch(tiny.path, lora_ranks=4)
    backend.add_adapter(1, load_adapter(tmp_path / "lora", tiny.path, tmp_path))
    [result] = backend.step([Chunk(0, TEXT, 0, 39, 40, TOP, scored=range(39), adapter=1)])
    assert worst(result.scored, expected) < 1e-3
    with pytest.raises(ModelError, match="changes no layer of the language model"):
        load_adapter(tmp_path / "lora" / "images", tiny.path, tmp_path)
