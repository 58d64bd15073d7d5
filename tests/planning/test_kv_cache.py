"""The arithmetic that sizes the context and the KV cache."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arriero.errors import OptionError
from arriero.planning.kv_cache import KvCacheSize, size_kv_cache
from arriero.planning.memory import MemoryNeeds
from arriero.planning.options import RequestedLimits
from arriero.units import GIB, MIB

LLAMA_8B = MemoryNeeds(weights=8 * GIB, overhead=GIB, per_token=128 * 1024)


@pytest.mark.parametrize(
    ("available", "given_sizes", "plan"),
    [
        (64 * GIB, {}, KvCacheSize(131072, 131072)),
        (17 * GIB, {}, KvCacheSize(32768, 32768)),  # Half of what is spare.
        (9 * GIB + 512 * MIB, {}, KvCacheSize(4096, 4096)),  # All of it, when that is little.
        (17 * GIB, {"context_tokens": 65536}, KvCacheSize(65536, 65536)),
        (17 * GIB, {"context_tokens": 1000}, KvCacheSize(1000, 8192)),
        (17 * GIB, {"kv_cache_tokens": 2048}, KvCacheSize(2048, 2048)),
        (17 * GIB, {"min_context_tokens": 50001}, KvCacheSize(50001, 50001)),
    ],
)
def test_the_plan_for_an_8b_model(available, given_sizes, plan):
    assert size_kv_cache(LLAMA_8B, available, 131072, RequestedLimits(**given_sizes)) == plan


@pytest.mark.parametrize(
    ("available", "given_sizes", "message"),
    [
        (17 * GIB, {"context_tokens": 131072}, "needs 25.0 GiB.*17.0 GiB is available.* to 65536"),
        (4 * GIB, {}, "weights 8.0 GiB.*4.0 GiB is available; use smaller weights"),
        (64 * GIB, {"context_tokens": 900, "kv_cache_tokens": 800}, r"\(800\) cannot hold .* 900"),
    ],
)
def test_what_does_not_fit_fails_with_the_numbers(available, given_sizes, message):
    with pytest.raises(OptionError, match=message):
        size_kv_cache(LLAMA_8B, available, 131072, RequestedLimits(**given_sizes))


@given(spare=st.integers(32 * MIB, 64 * GIB), model_context=st.integers(2, 1 << 20))
def test_a_default_always_fits(spare, model_context):
    available = LLAMA_8B.total(0) + spare
    plan = size_kv_cache(LLAMA_8B, available, model_context, RequestedLimits())
    assert LLAMA_8B.total(plan.kv_cache_tokens) <= available
    assert 0 < plan.context_tokens <= min(plan.kv_cache_tokens, model_context)
