"""Embeddings and scores on the native backend match those of sentence-transformers."""

import numpy as np
import psutil
import pytest
import safetensors.numpy

from arriero.backends.native import pooling_weights
from arriero.errors import ModelError
from arriero.model.conversion.tensors import read_tensor
from arriero.model.pooling import from_safetensors
from arriero.model.pooling.config import Encoding
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import CORPUS, to_gguf
from tests.support.native_backend import INSTRUCTION_SETS, load_native_pooling
from tests.support.plans import cpu_plan
from tests.support.pooling import (
    E5,
    MINILM,
    MS_MARCO,
    PAIRS,
    TEXTS,
    cosines,
    encode,
    make_cross_encoder,
    make_embedder,
    open_pooling,
    real_model,
    reference_embeddings,
    reference_logits,
)

SAME = 0.005  # Attention rounds keys and values to float16. The values are of size 1.
ODD = {"hidden_size": 70, "intermediate_size": 45, "num_attention_heads": 10}
WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
EMBEDDERS = {
    "bert, with a head": {"modes": ["cls", "max", "mean"], "dense": [(24, "Tanh")]},
    "bert of odd sizes": {"modes": ["cls"], "hidden_act": "gelu_new"} | ODD,
    "roberta": {"family": "roberta"},
    "xlm-roberta": {"family": "xlm-roberta", "modes": ["cls"]},
    "qwen3": {"family": "qwen3"},
    "qwen2, with a window": {"family": "qwen2", "modes": ["weightedmean"]} | WINDOW,
    "llama": {"family": "llama", "attention_bias": True},
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_embedder(tmp_path_factory.mktemp("bert"), normalize=False)


@pytest.mark.parametrize("variant", EMBEDDERS)
def test_each_family_in_each_type(variant, tmp_path):
    folder = make_embedder(tmp_path, normalize=False, **EMBEDDERS[variant])
    texts = [*TEXTS, "RoBERTa gives <pad> no position"]
    inputs, expected = encode(folder, texts), reference_embeddings(folder, texts)
    for kernels in INSTRUCTION_SETS:
        found = load_native_pooling(folder, "F32", threads=2, kernels=kernels).pool(inputs)
        np.testing.assert_allclose(found, expected, atol=SAME)
    for weight_type, least in {"F16": 0.99999, "BF16": 0.9999, "Q8_0": 0.999}.items():
        found = load_native_pooling(folder, weight_type).pool(inputs)
        assert cosines(found, expected).min() > least, weight_type


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
def test_each_cross_encoder(family, tmp_path):
    folder = make_cross_encoder(tmp_path, family)
    found = load_native_pooling(folder, "F32").pool(encode(folder, PAIRS))
    np.testing.assert_allclose(np.ravel(found), reference_logits(folder), atol=SAME)


@pytest.mark.parametrize("variant", ["xlm-roberta", "qwen3", "llama"])
def test_a_gguf_runs_as_stored(variant, tmp_path):
    folder = make_embedder(tmp_path / "model", normalize=False, **EMBEDDERS[variant])
    inputs = encode(folder, TEXTS)
    expected = load_native_pooling(folder, "F32").pool(inputs)
    exact = load_native_pooling(to_gguf(folder, tmp_path / "exact.gguf", "F32"))
    np.testing.assert_allclose(exact.pool(inputs), expected, atol=SAME)
    rounded = load_native_pooling(to_gguf(folder, tmp_path / "rounded.gguf", "Q8_0"))
    assert rounded.description.dtype == "Q8_0"
    assert cosines(rounded.pool(inputs), expected).min() > 0.999


@pytest.mark.parametrize("mode", ["mean", "cls"])
def test_a_prompt_is_left_out_of_the_pooling(mode, tmp_path):
    folder = make_embedder(tmp_path, modes=[mode], normalize=False, include_prompt=False)
    found = load_native_pooling(folder, "F32").pool(encode(folder, TEXTS, prompt="query: "))
    np.testing.assert_allclose(found, reference_embeddings(folder, prompt="query: "), atol=SAME)


def test_neither_the_batch_nor_threads_change_a_bit(bert):
    # So many short inputs have more pages than there is room for, and run in two parts.
    inputs = [*encode(bert, TEXTS), *(Encoding([token]) for token in range(200))]
    alone = load_native_pooling(bert, "Q8_0")
    together = load_native_pooling(bert, "Q8_0", threads=3).pool(inputs)
    assert together == [alone.pool([each])[0] for each in inputs]


def test_blocks_of_the_source_may_end_inside_a_panel(bert, monkeypatch):
    inputs = encode(bert, TEXTS)
    expected = load_native_pooling(bert, "Q8_0").pool(inputs)
    monkeypatch.setattr(from_safetensors, "read_tensor", lambda *at: read_tensor(*at, 1, 13 * 64))
    monkeypatch.setattr(pooling_weights, "_RUN_WEIGHTS", 32 * 64)
    assert load_native_pooling(bert, "Q8_0").pool(inputs) == expected


@pytest.mark.parametrize("lengths", [[129], [128] * 5, [1] * 257])
def test_a_step_that_breaks_the_contract_raises(lengths, bert):
    backend = load_native_pooling(bert, sizes=RequestedLimits(step_tokens=512))
    with pytest.raises(ValueError, match=r"positions|capacity"):
        backend.pool([Encoding([5] * length) for length in lengths])
    with pytest.raises(ValueError, match="vocabulary"):
        backend.pool([Encoding([400])])


@pytest.mark.parametrize("name", ["output.dense.weight", "output.LayerNorm.bias"])
def test_a_damaged_model_is_refused(name, tmp_path):
    path = make_embedder(tmp_path) / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors[f"encoder.layer.0.{name}"][3] = np.nan
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(ModelError, match="not finite"):
        load_native_pooling(tmp_path)


@pytest.mark.parametrize("name", [MINILM, E5])
def test_real_embedders(name):
    # The shortest texts are the hardest for Q8_0.
    folder, texts = real_model(name), [*TEXTS, "", "!!!", "this", " ".join(CORPUS)[:900]]
    inputs, expected = encode(folder, texts), reference_embeddings(folder, texts)
    assert cosines(load_native_pooling(folder, "F32").pool(inputs), expected).min() >= 0.9999
    assert cosines(load_native_pooling(folder).pool(inputs), expected).min() >= 0.999


def test_a_real_reranker_alone_and_batched():
    folder = real_model(MS_MARCO)
    inputs, expected = encode(folder, PAIRS), reference_logits(folder)
    for weight_type, tolerance in (("F32", 0.002), ("Q8_0", 0.05)):  # The logits span about 20.
        backend = load_native_pooling(folder, weight_type)
        together = backend.pool(inputs)
        assert together == [backend.pool([each])[0] for each in inputs]
        np.testing.assert_allclose(np.ravel(together), expected, atol=tolerance)


def test_a_full_step_stays_within_the_planned_memory_until_it_is_closed():
    folder, sizes = real_model(MINILM), RequestedLimits(step_tokens=2048)
    backend = load_native_pooling(folder, sizes=sizes, threads=2)
    backend.pool([Encoding([5] * 8)] * 256)
    loaded = psutil.Process().memory_info().rss
    backend.close()
    plan = cpu_plan(open_pooling(folder), "native", None, sizes)
    step = plan.needs_with(0, 2049).overhead - plan.needs_with(0, 1).overhead
    weights = plan.needs.weights
    assert weights < loaded - psutil.Process().memory_info().rss < weights + step
