"""The context and the KV cache follow from the memory that there is."""

import re

from arriero.backends import host
from arriero.units import GIB
from tests.support.checkpoints import copy_with, running
from tests.support.process import refusal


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
