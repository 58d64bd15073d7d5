"""`arriero inspect` and `arriero convert`."""

import json
import os

import gguf
import numpy as np
import pytest

from arriero.model.checkpoint import open_checkpoint
from arriero.units import GIB, MIB
from tests.support.checkpoints import distance, make_tiny, token_logprobs
from tests.support.llamas import LLAMA31_8B, sparse_safetensors
from tests.support.process import arriero, refusal


def sparse_gguf(path):
    """Writes a sparse GGUF file: a header of several MiB, then 8 GiB of zero weights."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(131072)
    writer.add_embedding_length(4096)
    writer.add_block_count(32)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_token_list([f"token number {n}" for n in range(128256)])
    writer.add_tensor_info("token_embd.weight", (1 << 20, 4096), np.dtype(np.float16), 8 * GIB)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + 32 + 8 * GIB)


def inspected(*args):
    result = arriero("inspect", *args, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_inspect_reads_only_the_header_of_an_8b_checkpoint(hub, tmp_path, models):
    hub.repos["org/8B"] = tmp_path / "8B"
    sparse_safetensors(tmp_path / "8B", LLAMA31_8B)
    report = inspected("org/8B")
    assert report["parameters"] == 8_030_261_248
    assert report["weight_bytes"] == 2 * 8_030_261_248
    assert report["kv_bytes_per_token"] == 128 * 1024
    assert (report["rope_scaling"], report["revision"]) == ("llama3", hub.commit)
    # 7.95 GiB of Q8_0, 1 or 16 GiB of KV cache, and the overhead.
    usual, whole = report["memory"]
    assert (usual["kv_tokens"], whole["kv_tokens"]) == (8192, 131072)
    assert 8.95 < usual["bytes"] / GIB < 10
    assert 23.95 < whole["bytes"] / GIB < 25
    assert 0 < sum(transfer.sent for transfer in hub.transfers) < 100_000


@pytest.mark.parametrize("model", ["org/8B:F16", "{url}/org/8B/resolve/main/m-F16.gguf"])
def test_inspect_reads_only_the_header_of_a_gguf(model, hub, tmp_path, models):
    folder = hub.repos["org/8B"] = tmp_path / "8B"
    folder.mkdir()
    sparse_gguf(folder / "m-F16.gguf")
    report = inspected(model.format(url=hub.url))
    assert (report["weight_bytes"], report["weight_type"]) == (8 * GIB, "F16")
    assert (report["vocab_size"], report["kv_bytes_per_token"]) == (128256, 128 * 1024)
    assert 3 * MIB < hub.bytes_sent("m-F16.gguf") < 6 * MIB


def test_inspect_sizes_only_the_context_that_can_be_served(tmp_path):
    folder = make_tiny(tmp_path, "mistral", sliding_window=100)
    text = arriero("inspect", folder, "--quantize=Q2_K").stdout  # Only llama.cpp has this type.
    assert "256 tokens, RoPE scaling none" in text
    assert [line.split("  ")[0] for line in text.splitlines() if "Memory" in line] == [
        "Memory at 100 tokens"
    ]


def test_convert_writes_what_serving_would_run(hub, tiny, tmp_path, models):
    output = tmp_path / "new folder" / "tiny.gguf"
    result = arriero("convert", "org/tiny", "-o", output, "--quantize=q5-1", "--n-threads=1")
    assert result.stdout.startswith(f"Wrote {output}: Q5_1")
    assert list(output.parent.iterdir()) == [output]
    assert distance(token_logprobs(output, models), token_logprobs(tiny, models, "Q5_1")) == 0

    before, after = (vars(open_checkpoint(str(m), models).facts) for m in (tiny, output))
    assert {key for key in before if before[key] != after[key]} == {
        "format",
        "weight_type",
        "weight_bytes",
    }


def test_convert_refuses_what_it_cannot_do(tiny, tiny_gguf, tmp_path):
    output = tmp_path / "m.gguf"
    assert "is GGUF already" in refusal("convert", tiny_gguf, "-o", output)
    assert "use one of F32" in refusal("convert", tiny, "-o", output, "--quantize=awq")
    assert "is no .gguf file" in refusal("convert", tiny, "-o", tmp_path)
    assert not output.exists()
