"""The benchmarks' random model stands in fairly for one that llama.cpp quantized."""

import gguf
import numpy as np
import pytest

from arriero.backends.llamacpp.quantizer import quantize
from benchmarks import bandwidth, random_llama
from benchmarks.random_blocks import Type, random_matrix
from tests.support.checkpoints import make_tiny, to_gguf, token_logprobs

SMALL = random_llama.Shape(8, hidden=256, intermediate=256, heads=4, kv_heads=1, vocabulary=512)


def layout(path):
    return {t.name: (t.tensor_type, list(t.shape)) for t in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_K, Type.Q6_K], ids=lambda kind: kind.name)
def test_blocks_have_the_spread_asked_for(kind):
    blocks = random_matrix(np.random.default_rng(0), kind, 1 << 16, np.array([1, 0.001, 0]))
    weights = gguf.dequantize(blocks, kind)
    assert weights.std(axis=1) == pytest.approx([1, 0.001, 0], rel=0.05)
    assert (np.abs(weights.mean(axis=1)) <= 0.02 * weights.std(axis=1)).all()


def test_the_true_shape_has_the_real_models_parameters():
    matrices = random_llama.matrices(random_llama.Shape(), "Q4_K_M")
    assert sum(m.rows * m.columns for m in matrices) + 65 * 4096 == 8_030_261_248


@pytest.mark.slow
def test_it_has_llamacpps_tensor_types_and_runs(tiny_gguf, tmp_path, models):
    random_llama.write(ours := tmp_path / "random.gguf", SMALL, "Q4_K_M", tiny_gguf)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 1}
    folder = make_tiny(tmp_path / "model", num_hidden_layers=8, vocab_size=512, **sizes)
    quantize(to_gguf(folder, tmp_path / "f32.gguf"), tmp_path / "real.gguf", "Q4_K_M", 1)
    assert layout(ours) == layout(tmp_path / "real.gguf") | {"rope_freqs.weight": (Type.F32, [32])}

    # Logits of spread 1 cost half a nat more than a uniform guess.
    logprobs = token_logprobs(ours, models, tokens=list(range(300, 364)))
    assert logprobs.mean() == pytest.approx(-np.log(512) - 0.5, abs=0.5)
    embedding, *others = (t.n_bytes for t in gguf.GGUFReader(ours).tensors if len(t.shape) == 2)
    assert 0 < bandwidth.bytes_per_token(ours) - sum(others) < embedding
