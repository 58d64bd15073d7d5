"""Each weight type is as faithful as in llama.cpp. `make bench-divergence` has larger models."""

import gguf
import pytest

from arriero.planning.weight_types import NATIVE_TENSOR_TYPES
from tests.support.checkpoints import CORPUS, TOKENS, make_tiny, to_gguf
from tests.support.divergence import CONVERSIONS, divergences, is_close_enough
from tests.support.native_backend import INSTRUCTION_SETS
from tests.support.numerics import LLAMA3
from tests.support.oracle import Oracle


@pytest.fixture(scope="module")
def llama31(tmp_path_factory):
    """One of Llama 3.1's head groups, with its head size and its RoPE scaling."""
    shape = {
        "hidden_size": 256,
        "intermediate_size": 768,
        "head_dim": 128,
        "num_key_value_heads": 1,
    }
    scaling = LLAMA3 | {"rope_theta": 500000.0}
    return make_tiny(tmp_path_factory.mktemp("llama31"), rope_scaling=scaling, **shape)


@pytest.mark.parametrize("tensor_type", NATIVE_TENSOR_TYPES)
def test_each_weight_type(tensor_type, llama31, tmp_path):
    path = to_gguf(llama31, tmp_path / "model.gguf", CONVERSIONS[tensor_type])
    stored = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert stored["blk.0.ffn_up.weight"] == tensor_type
    theirs, ours = divergences(Oracle(llama31), path, TOKENS, INSTRUCTION_SETS)
    assert all(is_close_enough(each, theirs) for each in ours.values()), (theirs, ours)


def test_smollm2(smollm, q8_gguf):
    oracle = Oracle(smollm)
    tokens = oracle.tokenizer.encode(" ".join(" ".join(CORPUS).split()))[:192]
    theirs, ours = divergences(oracle, q8_gguf, tokens, INSTRUCTION_SETS[:1])
    assert all(is_close_enough(each, theirs) for each in ours.values()), (theirs, ours)
