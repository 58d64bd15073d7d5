"""What only the torch backend does for embedders and rerankers. With a GPU, it runs there."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from arriero.backends.torch.pooling.backend import TorchPooling
from arriero.backends.torch.pooling.grouping import group_by_length
from arriero.errors import ModelError, OptionError
from arriero.model.architectures.rope import RopeOverride
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.pooling import (
    PAIRS,
    TEXTS,
    cosines,
    encode,
    make_cross_encoder,
    make_embedder,
    reference_embeddings,
    reference_logits,
)
from tests.support.pooling_backends import on_each_device, pooled, running

TORCH = on_each_device("torch")[0]
MODERNBERT = {"local_attention": 8, "bos_token_id": 0, "eos_token_id": 1}
MODERNBERT |= {"cls_token_id": 0, "sep_token_id": 1}
OWN_CODE = """
import transformers

class Doubling(transformers.BertModel):
    def forward(self, **arguments):
        output = super().forward(**arguments)
        output.last_hidden_state = 2 * output.last_hidden_state
        return output
"""


def results(folder, inputs=TEXTS, weight_type="F32", **options):
    with running(folder, *TORCH, weight_type, **options) as backend:
        return pooled(backend, encode(folder, inputs))


def close_to(expected):
    return pytest.approx(expected, abs=1e-4)


@given(st.lists(st.integers(1, 128), min_size=1, max_size=40))
def test_groups_fit_a_step_with_little_padding(lengths):
    groups = group_by_length(lengths, 256, 24)
    assert sorted(number for group in groups for number in group) == list(range(len(lengths)))
    for group in groups:
        padded = len(group) * max(lengths[number] for number in group)
        assert padded <= min(256, sum(lengths[number] for number in group) + 24)


def test_similar_lengths_share_a_call_unless_they_are_long():
    assert group_by_length([10, 100, 11, 98], 512, 24) == [[1, 3], [2, 0]]
    assert group_by_length([4000, 3999], 16384, 2048) == [[0], [1]]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mpnet", {}),
        ("distilbert", {}),
        ("modernbert", MODERNBERT | {"modes": ["mean"]}),
        ("qwen2", {"is_causal": False, "modes": ["mean"]}),
    ],
)
def test_other_embedders_match(family, config, tmp_path, caplog):
    folder = make_embedder(tmp_path, family, normalize=False, **config)
    found = results(folder)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert found == close_to(reference_embeddings(folder))


@pytest.mark.parametrize(
    ("family", "config"),
    [("electra", {}), ("modernbert", MODERNBERT), ("qwen3", {}), ("gemma", {})],
)
def test_other_rerankers_match(family, config, tmp_path):
    folder = make_cross_encoder(tmp_path, family, **config)
    assert results(folder, PAIRS)[:, 0] == close_to(reference_logits(folder))


def test_a_classifier_with_no_padding_token_takes_inputs_alone(tmp_path):
    folder = make_cross_encoder(tmp_path, "gemma")
    expected = reference_logits(folder)
    edit_json(folder / "config.json", pad_token_id=None)
    assert results(folder, PAIRS)[:, 0] == close_to(expected)


def test_a_model_that_padding_changes_takes_inputs_alone(tmp_path):
    folder = make_embedder(tmp_path, "convbert", ["mean"], normalize=False, embedding_size=64)
    edit_json(folder / "config.json", architectures=["ConvBertModel"])
    alone = reference_embeddings(folder, batch_size=1)
    assert reference_embeddings(folder) != close_to(alone)
    assert results(folder) == close_to(alone)


def test_a_head_for_another_use_is_ignored_quietly(tmp_path, caplog):
    folder = make_embedder(tmp_path, normalize=False, auto_class="AutoModelForMaskedLM")
    found = results(folder)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert found == close_to(reference_embeddings(folder))


@pytest.mark.parametrize("weight_type", ["F16", "BF16"])
def test_half_precision_is_close(weight_type, tmp_path, caplog):
    folder = make_embedder(tmp_path, dense=[(32, "Tanh")])
    assert cosines(results(folder, TEXTS, weight_type), reference_embeddings(folder)).min() > 0.999
    assert "runs alone" not in caplog.text


def test_an_overflow_is_found_at_the_start(tmp_path):
    folder, name = make_embedder(tmp_path), "encoder.layer.0.intermediate.dense.bias"
    edit_tensors(folder, lambda tensors: tensors[name].__iadd__(1e6))
    with pytest.raises(ModelError, match="in F16 are not finite"):
        results(folder, weight_type="F16")


def test_a_missing_tensor_is_not_made_up(tmp_path):
    folder, name = make_embedder(tmp_path, "mpnet"), "encoder.relative_attention_bias.weight"
    edit_tensors(folder, lambda tensors: tensors.pop(name))
    with pytest.raises(ModelError, match=f"lacks the tensor {name}"):
        results(folder)


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    folder = make_embedder(tmp_path / "model", normalize=False)
    stock = results(folder)
    (folder / "doubling.py").write_text(OWN_CODE)
    edit_json(folder / "config.json", auto_map={"AutoModel": "doubling.Doubling"})
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    with pytest.raises(ModelError, match=r"trust.remote.code"):
        results(folder)
    assert results(folder, trusted=True) == close_to(2 * stock)


def test_rope_scaling_takes_effect(tmp_path):
    folder = make_embedder(tmp_path, "qwen3", normalize=False)
    plain, scaled = results(folder), results(folder, rope=RopeOverride("linear", 2))
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_json(folder / "config.json", rope_parameters=rope | {"rope_type": "linear", "factor": 2.0})
    assert scaled == close_to(reference_embeddings(folder))
    assert np.abs(scaled - plain).max() > 0.1


def test_a_step_that_runs_out_of_memory_is_halved(tmp_path, monkeypatch):
    folder, run = make_embedder(tmp_path, max_position_embeddings=512), TorchPooling._run
    edit_json(folder / "sentence_bert_config.json", max_seq_length=512)

    def in_little_memory(self, group):
        if sum(len(each.tokens) for each in group) > 256:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return run(self, group)

    monkeypatch.setattr(TorchPooling, "_run", in_little_memory)
    with running(folder, *TORCH, "F32") as backend:
        assert (backend.capacity.sequence_tokens, backend.capacity.step_tokens) == (256, 256)
    with pytest.raises(OptionError, match="A step of 512 tokens ran out"):
        results(folder, context_tokens=512)
