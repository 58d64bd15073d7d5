"""Models whose attention is not a Llama's, through the whole backend, against transformers."""

import pytest

from arriero.planning.options import RequestedLimits
from tests.support.attention_kinds import KINDS, make_kind
from tests.support.checkpoints import TOKENS
from tests.support.numerics import errors
from tests.support.oracle import Oracle
from tests.support.torch_backend import load_torch

# What one token takes in the layers with a window, and in the others.
VALUES = {
    "gpt_oss": (64, 64),
    "mimo_v2_flash": (64, 32),
    "llama4_text": (64, 64),
    "gemma4_text": (64, 96),
}
POOLED = RequestedLimits(context_tokens=256, kv_cache_tokens=4096, slots=3, step_tokens=64)


@pytest.mark.parametrize("family", KINDS)
def test_each_kind_with_a_small_pool_for_its_windows(family, tmp_path):
    folder = make_kind(tmp_path, family)
    backend = load_torch(folder, sizes=POOLED)
    capacity, (windowed, whole) = backend.capacity, VALUES[family]
    pool = capacity.window_cache_tokens
    assert 0 < pool < capacity.total_tokens / 2
    page = capacity.page_tokens
    values = windowed * (pool + page) + whole * (capacity.total_tokens + page)
    assert backend.cache_bytes == (4 * values, 0)
    by_case = errors(backend, Oracle(folder), TOKENS)
    assert max(by_case.values()) < 1e-3, by_case
