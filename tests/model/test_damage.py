"""A model that cannot be served gets one sentence with a remedy, and never a traceback."""

import json
import random
import re
import sys

import gguf
import pytest

from arriero.errors import ModelError
from arriero.model.checkpoint import open_checkpoint
from arriero.model.facts import read_facts
from arriero.model.weights import weights_of
from tests.support.checkpoints import (
    copy_with,
    distance,
    rewrite_gguf,
    running,
    token_logprobs,
)
from tests.support.process import arriero, refusal

ONE_SENTENCE = r"error: ((?!\. [A-Z]).)+; ((?!\. [A-Z]).)+\."


def serve_fails(model, *flags):
    line = refusal("serve", model, "--port=0", "--grpc-port=0", "--n-threads=1", *flags)
    assert re.fullmatch(ONE_SENTENCE, line)
    return line


def test_a_missing_model(tmp_path):
    assert "does not exist; check the path" in serve_fails(tmp_path / "absent.gguf")


def test_a_truncated_gguf(tiny_gguf, tmp_path):
    whole = tiny_gguf.read_bytes()
    (tmp_path / "m.gguf").write_bytes(whole[:100_000])
    assert f"it has 100000 of {len(whole)} bytes); download" in serve_fails(tmp_path / "m.gguf")


def test_an_unsupported_architecture_in_safetensors(tiny, tmp_path):
    line = serve_fails(
        copy_with(tiny, tmp_path / "m", architectures=["BertForTokenClassification"])
    )
    assert "Classification' is not supported in safetensors; use a model that generates" in line


def test_an_unsupported_architecture_in_gguf(tiny_gguf, tmp_path):
    data = re.sub(rb"llama(?!-bpe)", b"guaco", tiny_gguf.read_bytes())
    (tmp_path / "m.gguf").write_bytes(data)
    assert "'guaco', which this release's llama.cpp lacks" in serve_fails(tmp_path / "m.gguf")


def test_a_gguf_that_fails_an_assertion_of_llamacpp(tiny_gguf, tmp_path):
    path = rewrite_gguf(tiny_gguf, tmp_path / "m.gguf", {"llama.expert_used_count": 2})
    assert "GGML_ASSERT" in serve_fails(path, "--backend=llamacpp")


def test_a_config_that_is_not_json(tiny, tmp_path):
    folder = copy_with(tiny, tmp_path / "m")
    (folder / "config.json").write_text('{\n"model_type": "llama",\n}')
    assert re.search(r"config\.json in .* is not valid JSON .*line 3", serve_fails(folder))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_size": None}, "hidden_size in config.json is wrong"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_key_value_heads": 3}, "4 query and 3 KV heads"),
        ({"head_dim": 1, "num_attention_heads": 64, "num_key_value_heads": 32}, "the size even"),
        ({"max_position_embeddings": 10**12}, "max_position_embeddings in config.json"),
        ({"rms_norm_eps": float("inf")}, "rms_norm_eps in config.json"),
        ({"rope_scaling": "yarn"}, "rope_scaling in config.json"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "ForQuestionAnswering"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
    ],
)
def test_a_wrong_config_value_is_named(config, message, tiny, tmp_path, models):
    with pytest.raises(ModelError, match=message):
        token_logprobs(copy_with(tiny, tmp_path / "m", **config), models)


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "is truncated"),
        ("model.safetensors", lambda data: data[:100], "not a whole safetensors file"),
        ("model.safetensors", lambda _: LFS_POINTER, "git lfs pull"),
        ("tokenizer.json", lambda data: data[:100], "tokenizer.json in .* cannot be read"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("config.json", None, "has no config.json"),
        ("config.json", lambda _: b"[]", "must hold a JSON object"),
        ("m.gguf", lambda data: data[:1000], "ends inside its header"),
        ("m.gguf", lambda _: b"", "is truncated"),
        ("m.gguf", lambda _: LFS_POINTER, "git lfs pull"),
        ("m.gguf", lambda _: b"<!DOCTYPE html>", "is not a GGUF file"),
        ("m.gguf", lambda data: b"GGUF\0\0\0\3" + data[8:], "little-endian"),
    ],
)
def test_a_broken_file_is_named(name, change, message, tiny, tiny_gguf, tmp_path, models):
    folder = copy_with(tiny, tmp_path / "m")
    (folder / "m.gguf").write_bytes(tiny_gguf.read_bytes())
    path = folder / name
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(ModelError, match=message):
        token_logprobs(path if name == "m.gguf" else folder, models)


@pytest.mark.parametrize(
    "changes",
    [
        {"tokenizer.ggml.tokens": 5},
        {"tokenizer.ggml.pre": ["llama-bpe"]},
        {"tokenizer.ggml.eos_token_id": "2"},
        {"split.count": "2"},
        {"llama.block_count": float("inf")},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_gguf_key_of_the_wrong_type_is_named(changes, tiny_gguf, tmp_path, models):
    with pytest.raises(ModelError, match=next(iter(changes))):
        token_logprobs(rewrite_gguf(tiny_gguf, tmp_path / "m.gguf", changes), models)


def test_more_layers_than_tensors_are_refused_before_any_name_is_mapped(
    tiny_gguf, tmp_path, models, monkeypatch
):
    path = rewrite_gguf(tiny_gguf, tmp_path / "m.gguf", {"llama.block_count": 500})
    monkeypatch.setattr(gguf, "get_tensor_name_map", lambda *_: pytest.fail("Names were mapped."))
    checkpoint = open_checkpoint(str(path), models)
    assert read_facts(checkpoint).llamacpp_only
    with pytest.raises(ModelError, match=r"declares 500 layers but has only \d+ tensors"):
        weights_of(checkpoint)


# Loads all files in one process, as a start takes seconds. A crash or a bare exception ends it.
LOAD_EACH = """
import sys
from arriero.errors import ArrieroError
from tests.support.checkpoints import Cache, running
for path in sys.argv[1:]:
    try:
        with running(path, Cache(), kv_cache_tokens=256) as loaded:
            loaded.tokenizer.decode(loaded.tokenizer.encode("Hello"))
        print("loaded", flush=True)
    except ArrieroError as error:
        print("error:", ascii(" ".join(str(error).split()))[1:-1], flush=True)
"""


def test_a_gguf_with_damaged_header_bytes_loads_or_is_refused(tiny_gguf, tmp_path, request):
    whole, reader = tiny_gguf.read_bytes(), gguf.GGUFReader(tiny_gguf)
    # Most of a header is token texts, so damage the start of each key and tensor entry.
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:3])]
    spans = [(f.offset, min(sum(part.nbytes for part in f.parts), 90)) for f in fields]
    rng, paths = random.Random(0), [tmp_path / f"{n}.gguf" for n in range(300)]
    for path in paths:
        data, (start, length) = bytearray(whole), rng.choice(spans)
        data[start + int(rng.triangular(0, length, length))] = rng.choice([0, 1, 3, 6, 127, 255])
        path.write_bytes(data)
    result = arriero("-c", LOAD_EACH, *paths, program=sys.executable, cwd=request.config.rootpath)
    lines = result.stdout.splitlines()
    assert (result.returncode, len(lines)) == (0, len(paths)), result.stderr
    refused = [line for line in lines if line != "loaded"]
    assert 100 < len(refused) < len(paths)
    assert [line for line in refused if not re.fullmatch(r"error: .+; .+\.", line)] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_the_same_model(encoding, tiny, tmp_path, models):
    folder = copy_with(tiny, tmp_path / "m")
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
        path.write_text(text, encoding=encoding, newline="\r\n")
    template = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\n"
    (folder / "chat_template.jinja").write_text(template, encoding=encoding, newline="\r\n")
    (folder / "._model.safetensors").write_bytes(b"\0\5\x16\7")
    assert distance(token_logprobs(folder, models), token_logprobs(tiny, models)) == 0
    assert open_checkpoint(str(folder), models).facts == open_checkpoint(str(tiny), models).facts
    with running(folder, models) as loaded:
        assert loaded.chat_template.render([{"role": "user", "content": "Hi"}]) == "Hi\n"
