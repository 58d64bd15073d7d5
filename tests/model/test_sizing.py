"""The context and the KV cache follow from the memory that there is."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arriero.backends import host
from arriero.errors import OptionError
from arriero.planning.memory import KvPlan, MemoryNeeds, plan_kv
from arriero.units import GIB, MIB
from tests.support.checkpoints import copy_with, running
from tests.support.process import refusal

LLAMA_8B = MemoryNeeds(weights=8 * GIB, overhead=GIB, per_token=128 * 1024)


@pytest.mark.parametrize(
    ("available", "given_sizes", "plan"),
    [
        (64 * GIB, {}, KvPlan(131072, 131072)),
        (17 * GIB, {}, KvPlan(32768, 32768)),  # Half of what is spare.
        (9 * GIB + 512 * MIB, {}, KvPlan(4096, 4096)),  # All of it, when that is little.
        (17 * GIB, {"context_tokens": 65536}, KvPlan(65536, 65536)),
        (17 * GIB, {"context_tokens": 1000}, KvPlan(1000, 8192)),
        (17 * GIB, {"pool_tokens": 2048}, KvPlan(2048, 2048)),
        (17 * GIB, {"min_context_tokens": 50001}, KvPlan(50001, 50001)),
    ],
)
def test_the_plan_for_an_8b_model(available, given_sizes, plan):
    assert plan_kv(LLAMA_8B, available, 131072, **given_sizes) == plan


@pytest.mark.parametrize(
    ("available", "given_sizes", "message"),
    [
        (17 * GIB, {"context_tokens": 131072}, "needs 25.0 GiB.*17.0 GiB is available.* to 65536"),
        (4 * GIB, {}, "weights 8.0 GiB.*4.0 GiB is available; use smaller weights"),
        (64 * GIB, {"context_tokens": 131073}, "131073 tokens, and the model's is 131072"),
        (64 * GIB, {"context_tokens": 900, "pool_tokens": 800}, r"\(800\) cannot hold .* 900"),
    ],
)
def test_what_does_not_fit_fails_with_the_numbers(available, given_sizes, message):
    with pytest.raises(OptionError, match=message):
        plan_kv(LLAMA_8B, available, 131072, **given_sizes)


@given(spare=st.integers(32 * MIB, 64 * GIB), model_context=st.integers(2, 1 << 20))
def test_a_default_always_fits(spare, model_context):
    available = LLAMA_8B.total(0) + spare
    plan = plan_kv(LLAMA_8B, available, model_context)
    assert LLAMA_8B.total(plan.pool_tokens) <= available
    assert 0 < plan.context_tokens <= min(plan.pool_tokens, model_context)


def test_a_long_context_model_starts_in_one_gibibyte(
    q8_gguf, tmp_path, models, monkeypatch, caplog
):
    caplog.set_level("INFO", "arriero")
    monkeypatch.setattr(host, "available_memory", lambda: GIB)
    data = bytearray(q8_gguf.read_bytes())
    at = data.index(b"llama.context_length") + len(b"llama.context_length") + 4
    data[at : at + 4] = (131072).to_bytes(4, "little")
    (tmp_path / "long.gguf").write_bytes(data)
    with running(tmp_path / "long.gguf", models) as loaded:
        context = loaded.backend.capacity.sequence_tokens
    assert 8192 <= context < (GIB - len(data)) / 23040  # SmolLM2's KV bytes a token.
    assert f"The context is {context} tokens (the model's is 131072)" in caplog.text


def test_a_context_that_cannot_fit_fails_before_the_download(hub, tiny, tmp_path, models):
    hub.repos["org/long"] = copy_with(tiny, tmp_path / "long", max_position_embeddings=2 * 10**9)
    flags = ("--port=0", "--grpc-port=0", f"--max-total-tokens={2 * 10**9}")
    line = refusal("serve", "org/long", *flags)
    assert re.search(r"2000000000 tokens needs [\d.]+ GiB .* is available; lower .* to \d+", line)
    assert hub.bytes_sent("model.safetensors") < 10_000
