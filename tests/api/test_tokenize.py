"""vLLM's and llama-server's /tokenize and /detokenize."""

import json
import shutil
import threading

import pytest
import tokenizers

from arriero.api.tokenize import MAX_TOKENIZED
from tests.support.scripted import ScriptedServer

TEXT = "Hi 🦙 there<|im_end|>\n"
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}


@pytest.fixture(scope="module")
def reference(smollm):
    return tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))


@pytest.fixture(scope="module")
def llama2_like(smollm, tmp_path_factory):
    """A server whose tokenizer puts a BOS and a space before a text, and that tokenizer."""
    folder = tmp_path_factory.mktemp("llama2-like")
    shutil.copyfile(smollm / "config.json", folder / "config.json")
    (folder / "model.safetensors").symlink_to(smollm / "model.safetensors")
    vocabulary = {text: token for token, text in enumerate(["<unk>", "<s>", "</s>", *"▁abHi"])}
    fast = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    fast.add_special_tokens(["<s>", "</s>"])
    fast.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    fast.decoder = tokenizers.decoders.Metaspace()
    fast.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    fast.save(str(folder / "tokenizer.json"))
    template = {"chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(template))
    with ScriptedServer(folder) as server:
        yield server, fast


def ask(server, path="/tokenize", **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_vllms_prompt(server, reference):
    expected = reference.encode(TEXT)
    reply = {"count": len(expected), "max_model_len": 1024, "tokens": expected.ids}
    assert ask(server, model="any", prompt=TEXT) == reply | {"token_strs": None}
    reply["token_strs"] = expected.tokens
    assert ask(server, prompt=TEXT, return_token_strs=True, inputs=None) == reply
    assert ask(server, prompt="")["tokens"] == []


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [USER]},
        {"messages": [USER], "tools": [TOOL], "add_special_tokens": False},
        {"messages": [USER], "add_generation_prompt": False},
        {"messages": [USER, ASSISTANT], "continue_final_message": True},
        {"messages": [{"role": "user", "content": TEXT}]},
    ],
)
def test_vllms_messages_are_the_prompt_of_the_same_chat(server, body):
    server.say("!")
    ask(server, "/v1/chat/completions", **body)
    assert [ask(server, **body)["tokens"]] == server.prompts


def test_llama_servers_content(server, reference):
    expected = reference.encode(TEXT).ids
    assert ask(server, content=TEXT) == {"tokens": expected}
    tokens = ask(server, content=TEXT, with_pieces=True)["tokens"]
    assert [token["id"] for token in tokens] == expected
    pieces = [token["piece"] for token in tokens]
    assert pieces[0] == "Hi"
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == TEXT.encode()


def test_special_tokens_can_be_read_as_text(server):
    tokens = ask(server, content=TEXT, parse_special=False)["tokens"]
    assert server.tokenizer.special_ids.isdisjoint(tokens)
    assert server.tokenizer.decode(tokens) == TEXT


def test_each_form_has_its_own_default_for_the_bos(llama2_like):
    server, fast = llama2_like
    with_bos = fast.encode("Hi").ids
    for body in ({"prompt": "Hi"}, {"content": "Hi", "add_special": True}, {"messages": [USER]}):
        assert ask(server, **body)["tokens"] == with_bos
    for body in ({"prompt": "Hi", "add_special_tokens": False}, {"content": "Hi"}):
        assert ask(server, **body)["tokens"] == with_bos[1:]


def test_tgis_form_still_ignores_other_keys(server):
    assert ask(server, inputs="Hi", prompt="No", content=1) == ask(server, inputs="Hi")


@pytest.mark.parametrize("text", [TEXT, " a", ""])
def test_detokenize_gives_the_text_under_both_names(server, reference, text):
    reply = ask(server, "/detokenize", model="any", tokens=reference.encode(text).ids)
    assert reply == {"prompt": text, "content": text}


def test_only_vllms_text_loses_the_space_that_the_tokenizer_added(llama2_like):
    server, fast = llama2_like
    tokens = fast.encode("a b", add_special_tokens=False).ids
    assert ask(server, "/detokenize", tokens=tokens) == {"prompt": "a b", "content": " a b"}


def test_more_than_a_prompt_may_be_counted_and_off_the_event_loop(server, monkeypatch):
    threads, piece = set(), server.tokenizer.piece

    def spy(token):
        threads.add(threading.current_thread().name.partition("-")[2])
        return piece(token)

    monkeypatch.setattr(server.tokenizer, "piece", spy)
    text = " a" * 3000
    assert ask(server, messages=[{"role": "user", "content": text}])["count"] > 3000
    tokens = [token["id"] for token in ask(server, content=text, with_pieces=True)["tokens"]]
    assert ask(server, "/detokenize", tokens=tokens)["content"] == text
    assert threads == {"requests_0"}


TOO_LONG = " a" * (MAX_TOKENIZED + 1)


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/tokenize", {"text": "Hi"}, "give one of inputs, prompt, messages and content"),
        ("/tokenize", {"prompt": ["Hi"]}, "error: prompt: Input should be a valid string"),
        ("/tokenize", {"prompt": "Hi", "content": "Hi"}, "content is not supported"),
        ("/tokenize", {"content": "Hi", "add_special_tokens": True}, "add_special_tokens is not"),
        ("/tokenize", {"messages": [USER], "chat_template": "x"}, "chat_template is not"),
        ("/tokenize", {"messages": [{"content": "Hi"}]}, "error: messages.0.role"),
        ("/tokenize", {"prompt": TOO_LONG}, str(MAX_TOKENIZED)),
        ("/tokenize", {"content": TOO_LONG}, str(MAX_TOKENIZED)),
        ("/tokenize", {"messages": [USER | {"content": TOO_LONG}]}, str(MAX_TOKENIZED)),
        ("/detokenize", {}, "tokens: Field required"),
        ("/detokenize", {"tokens": [1, "2"]}, "tokens.1: Input should be a valid integer"),
        ("/detokenize", {"tokens": [1, -1]}, "tokens.1 is outside the vocabulary; use ids from 0"),
        ("/detokenize", {"tokens": [1 << 70]}, "tokens.0 is outside the vocabulary"),
        ("/detokenize", {"tokens": [1] * (MAX_TOKENIZED + 1)}, f"at most {MAX_TOKENIZED}"),
    ],
)
def test_a_bad_body_is_refused_with_its_reason(server, path, body, reason):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 422
    assert reason in reply.json()["error"]


def test_the_last_id_is_the_last_that_is_taken(server):
    size = server.tokenizer.size
    replies = [server.http.post("/detokenize", json={"tokens": [t]}) for t in (size - 1, size)]
    assert [reply.status_code for reply in replies] == [200, 422]
