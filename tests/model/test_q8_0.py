"""Our Q8_0 is llama.cpp's, and needs no llama.cpp."""

import gguf
import numpy as np
import pytest

from arriero.backends import conversion
from arriero.backends.llamacpp.quantizer import quantize
from arriero.errors import ModelError, OptionError
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.conversion import writer
from tests.support.checkpoints import copy_with, edit_tensors, make_tiny, to_gguf
from tests.support.no_llamacpp import without_llamacpp

WEIGHTS = "model.safetensors"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def contents(path):
    reader = gguf.GGUFReader(path)
    metadata = {key: (field.types, field.contents()) for key, field in reader.fields.items()}
    tensors = {t.name: (t.tensor_type, list(t.shape), t.data.tobytes()) for t in reader.tensors}
    return metadata, tensors


def assert_same_as_llamacpp(folder, tmp_path):
    checkpoint = open_checkpoint(str(folder), Cache(tmp_path))
    unquantized = to_gguf(folder, tmp_path / "float.gguf", checkpoint.facts.weight_type)
    quantize(unquantized, tmp_path / "theirs.gguf", "Q8_0", threads=1)
    conversion.convert(checkpoint, tmp_path / "ours.gguf", "Q8_0", threads=3)
    metadata, tensors = contents(tmp_path / "ours.gguf")
    assert (metadata, tensors) == contents(tmp_path / "theirs.gguf")
    return {kind.name for kind, _, _ in tensors.values()}


@pytest.mark.parametrize(
    ("family", "dtype", "config", "types"),
    [
        ("llama", "bfloat16", {"rope_parameters": LLAMA3_ROPE}, {"F32", "Q8_0"}),
        ("qwen2", "float16", {"tie_word_embeddings": True}, {"F32", "Q8_0"}),
        ("qwen3", "float32", {"intermediate_size": 100}, {"F32", "F16", "Q8_0"}),
        ("mistral", "bfloat16", {"hidden_size": 48}, {"F32", "F16", "Q8_0"}),
    ],
)
def test_tensors_and_metadata_are_llamacpps(family, dtype, config, types, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_BLOCK_WEIGHTS", 500)  # Many blocks to a tensor.
    folder = make_tiny(tmp_path / "model", family, dtype, **config)
    assert assert_same_as_llamacpp(folder, tmp_path) == types


def test_ties_zeros_and_extreme_scales_round_as_in_llamacpp(tiny, tmp_path):
    def change(stored):
        groups = stored["lm_head.weight"].numpy().reshape(-1, 32)
        ties = np.arange(-126.5, 127, dtype=np.float32)
        near = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
        groups[:25, 0] = 127  # Makes the scale 1.
        groups[:25, 1:] = np.resize(near, (25, 31))
        groups[25], groups[26] = 0.0, -0.0
        groups[27:69] *= 10.0 ** np.arange(-35, 7)[:, None]

    folder = copy_with(tiny, tmp_path / "model")
    edit_tensors(folder, change)
    assert_same_as_llamacpp(folder, tmp_path)


@pytest.mark.parametrize(("value", "error"), [(1e8, "too large"), (float("nan"), "not finite")])
def test_weights_that_q8_0_cannot_hold_are_refused(value, error, tiny, tmp_path):
    folder = copy_with(tiny, tmp_path / "model")
    edit_tensors(folder, lambda stored: stored["lm_head.weight"][7, 9].fill_(value))
    with pytest.raises(ModelError, match=f"lm_head.weight .* {error}"):
        to_gguf(folder, tmp_path / "m.gguf", "Q8_0")


def test_the_fit_is_checked_before_the_download_and_not_once_cached(hub, models):
    checkpoint, sent = open_checkpoint("org/tiny", models), []
    with without_llamacpp():
        for _ in range(2):
            result = conversion.converted(
                checkpoint, models, "Q8_0", 2, lambda: sent.append(hub.bytes_sent(WEIGHTS))
            )
    assert sent == [0]
    assert result.facts.weight_type == "Q8_0"


def test_another_type_needs_llamacpp_only_until_it_is_cached(hub, models, tmp_path):
    checkpoint = open_checkpoint("org/tiny", models)
    with without_llamacpp():
        with pytest.raises(OptionError, match=r"Q4_0 needs .*\.\[llamacpp\]"):
            conversion.converted(checkpoint, models, "Q4_0", 1, lambda: None)
        with pytest.raises(OptionError, match=r"\.\[llamacpp\]"):
            conversion.convert(checkpoint, tmp_path / "m.gguf", "Q4_0", 1)
    assert hub.bytes_sent(WEIGHTS) == 0

    conversion.converted(checkpoint, models, "Q4_0", 1, lambda: None)
    with without_llamacpp():
        result = conversion.converted(checkpoint, models, "Q4_0", 1, lambda: None)
    assert result.facts.weight_type == "Q4_0"
