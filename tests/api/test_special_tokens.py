"""BOS and end tokens on every protocol, with a tokenizer that behaves as Llama 3's does."""

import json
import shutil

import pytest
import tokenizers

from tests.support.router import Shard
from tests.support.scripted import ScriptedServer

BOS, BOS_TEXT, SECOND_END = 0, "<|endoftext|>", 3


@pytest.fixture(scope="module")
def llama_like(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama-like")
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copyfile(smollm / name, folder / name)
    (folder / "model.safetensors").symlink_to(smollm / "model.safetensors")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, SECOND_END]}))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{BOS_TEXT} $A", special_tokens=[(BOS_TEXT, BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def server(llama_like):
    with ScriptedServer(llama_like) as server:
        server.say("Yes", end=SECOND_END)
        yield server


def test_http_prompts_hold_exactly_one_bos(server):
    server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]})
    for text in ("Hi", f"{BOS_TEXT}Hi"):
        server.http.post("/v1/completions", json={"prompt": text})
        server.http.post("/generate", json={"inputs": text})
    server.http.post("/generate", json={"inputs": "a b\nHi", "parameters": {"truncate": 2}})
    assert server.prompts == [[BOS, *server.tokenizer.vocabulary.encode("Hi")]] * 6


def test_shard_prompts_hold_exactly_one_bos(server):
    with Shard(server.socket, "v2") as v2, Shard(server.socket) as v3:
        v2.generate("Hi")
        v2.generate(f"{BOS_TEXT}Hi")
        v3.generate("Hi")
        v3.generate(f"{BOS_TEXT}Hi", add_special_tokens=False)
        v3.generate("Hi", add_special_tokens=False)
        # A router before 2.3 never sets the flag, not even in its Warmup.
        v3.Warmup(batch={"requests": [v3.request(0, "_test", add_special_tokens=False)]})
        v3.generate("Hi", add_special_tokens=False)
    assert [prompt.count(BOS) for prompt in server.prompts] == [1, 1, 1, 1, 0, 1]


def test_the_second_end_token_ends_the_turn_unseen(server):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    [choice] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Yes", "stop")


def test_an_added_bos_takes_no_room_in_an_echo_or_in_offsets(server):
    body = {"prompt": "Hi you", "echo": True, "logprobs": 0, "max_tokens": 1}
    [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("Hi youYes", [0, 0, 2, 6])
    first = server.http.post("/tokenize", json={"inputs": "Hi"}).json()[0]
    assert first == {"id": BOS, "text": "", "start": 0, "stop": 0}
