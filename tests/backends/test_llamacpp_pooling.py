"""What only llama.cpp does for embedders and rerankers. With a GPU, it runs there."""

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arriero.backends.llamacpp.batching import pack_inputs
from arriero.errors import ModelError
from arriero.model.pooling.config import Encoding
from tests.support.checkpoints import to_gguf
from tests.support.pooling import (
    PAIRS,
    TEXTS,
    encode,
    make_cross_encoder,
    make_embedder,
    reference_embeddings,
    reference_logits,
)
from tests.support.pooling_backends import on_each_device, pooled, running

LLAMACPP = on_each_device("llamacpp")[0]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=40))
def test_only_a_long_input_exceeds_a_call_and_then_alone(lengths):
    calls = pack_inputs(lengths, 32, 4)
    assert [number for call in calls for number in call] == list(range(len(lengths)))
    for call in calls:
        assert len(call) == 1 or (len(call) <= 4 and sum(lengths[n] for n in call) <= 32)


@pytest.mark.parametrize("weight_type", ["F16", "BF16", "Q8_0"])
def test_token_types_count_in_any_weight_type(weight_type, tmp_path):
    folder = make_cross_encoder(tmp_path / "model")
    inputs, expected = encode(folder, PAIRS), reference_logits(folder)
    with running(to_gguf(folder, tmp_path / "model.gguf", weight_type), *LLAMACPP) as backend:
        typed = pooled(backend, inputs)[:, 0]
        untyped = pooled(backend, [Encoding(each.tokens) for each in inputs])[:, 0]
    assert np.abs(typed - expected).max() < 0.05 < np.abs(untyped - expected).max() / 4


def test_the_files_dense_module_is_applied_once(tmp_path):
    folder = make_embedder(tmp_path / "model", "qwen3", normalize=False)
    dense = np.random.default_rng(0).normal(0, 1 / 8, (64, 64)).astype(np.float32)
    reader = gguf.GGUFReader(to_gguf(folder, tmp_path / "plain.gguf"))
    writer = gguf.GGUFWriter(tmp_path / "dense.gguf", "qwen3")
    for key, field in reader.fields.items():
        if key.startswith(("qwen3.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_dense_features_dims("dense_2", 64, 64)
    for name, data in {"dense_2.weight": dense, **{t.name: t.data for t in reader.tensors}}.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with running(tmp_path / "dense.gguf", *LLAMACPP) as backend:
        found = pooled(backend, encode(folder, TEXTS))
    assert found == pytest.approx(reference_embeddings(folder) @ dense.T, abs=0.01)


def test_a_decoders_prompt_is_not_pooled_by_mistake(tmp_path):
    folder = make_embedder(tmp_path / "model", "qwen3", ["mean"], include_prompt=False)
    path = to_gguf(folder, tmp_path / "model.gguf")
    with pytest.raises(ModelError, match="include_prompt"), running(path, *LLAMACPP):
        pass


def test_a_write_to_the_mapped_file_is_noticed(tmp_path):
    path = to_gguf(make_embedder(tmp_path / "model"), tmp_path / "model.gguf")
    with running(path, *LLAMACPP) as backend:
        pooled(backend, [Encoding([2, 9, 3])])
        with path.open("ab") as file:
            file.write(bytes(32))
        with pytest.raises(ModelError, match=r"model\.gguf"):
            pooled(backend, [Encoding([2, 9, 3])])
