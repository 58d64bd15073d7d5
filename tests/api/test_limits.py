"""Limits on the time and memory that one request can take."""

import copy
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from arriero.api.openai import common
from arriero.api.prompts import PromptEncoder
from arriero.engine.grammar import MAX_PROPERTIES, MAX_REFERENCES, GrammarCompiler
from tests.support.process import wait_until
from tests.support.scripted import Gate

ASK = [{"role": "user", "content": "Hello"}]
HUGE = "word " * 390_000


def complete(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1} | fields)


def with_schema(server, schema):
    return complete(server, response_format={"type": "json_object", "schema": schema})


def refusal(reply):
    assert reply.status_code in (400, 422)
    error = reply.json()["error"]
    return error if isinstance(error, str) else error["message"]


def chain(references, nesting=1):
    def link(target):
        node = {"$ref": f"#/$defs/{target}"}
        for _ in range(nesting):
            node = {"items": node}
        return node

    links = {str(n): link(n + 1) for n in range(1, references)}
    return {"$ref": "#/$defs/1", "$defs": links | {str(references): {"type": "integer"}}}


def optional(count):
    return {"type": "object", "properties": {f"p{n}": {} for n in range(count)}}


def spy(monkeypatch, owner, name):
    """The thread and the arguments of each call."""
    calls, original = [], getattr(owner, name)

    def noted(*args):
        calls.append((threading.current_thread(), args))
        return original(*args)

    monkeypatch.setattr(owner, name, noted)
    return calls


@pytest.mark.parametrize(
    ("make", "most", "word"), [(chain, MAX_REFERENCES, "$ref"), (optional, MAX_PROPERTIES, "prop")]
)
def test_a_grammars_schemas_share_its_limits(serve, make, most, word):
    server = serve(context=32768, pool=32768)  # The prompt describes the tool.
    assert word in refusal(with_schema(server, make(most + 1)))
    half = make(most // 2 + 1)
    body = {
        "messages": ASK,
        "tools": [{"function": {"name": "f", "parameters": half}}],
        "response_format": {"type": "json_object", "schema": half},
    }
    assert word in refusal(server.http.post("/v1/chat/completions", json=body))


def test_the_deepest_chain_of_references_does_not_overflow_the_stack(server):
    reply = with_schema(server, chain(MAX_REFERENCES, nesting=44))  # Just within 256 KiB.
    assert reply.status_code == 200 or "cannot be used" in refusal(reply)


def test_grammars_compile_on_their_own_threads(server, monkeypatch):
    calls = spy(monkeypatch, GrammarCompiler, "compile")
    assert with_schema(server, optional(3)).status_code == 200
    assert [thread.name.startswith("grammar") for thread, _ in calls] == [True]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": HUGE}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": HUGE}]}),
        ("/generate", {"inputs": HUGE}),
        ("/tokenize", {"inputs": HUGE}),
    ],
    ids=["completions", "chat", "generate", "tokenize"],
)
def test_a_huge_text_is_refused_from_its_start(server, monkeypatch, path, body):
    calls = spy(monkeypatch, server.tokenizer.vocabulary, "encode")
    counted = re.search(r"at least (\d+)", refusal(server.http.post(path, json=body)))
    assert 1023 < int(counted[1]) <= 390_000
    assert sum(len(text) for _, (text,) in calls) < len(HUGE) / 3
    assert {thread.name for thread, _ in calls} == {"tokenizer_0"}


def test_a_long_prompt_is_refused_with_both_numbers(server):
    assert "20000 tokens > 1023" in refusal(complete(server, prompt=" word" * 20_000))


def test_truncate_reads_only_the_tail(server, monkeypatch):
    server.say("!")
    calls = spy(monkeypatch, server.tokenizer.vocabulary, "encode")
    parameters = {"truncate": 3}
    server.http.post("/generate", json={"inputs": HUGE + "a b", "parameters": parameters})
    assert server.tokenizer.decode(server.prompts[0]) == " word a b"
    assert sum(len(text) for _, (text,) in calls) < len(HUGE) / 10
    unbroken = {"inputs": "a" * 400_000, "parameters": parameters}
    assert "word break" in refusal(server.http.post("/generate", json=unbroken))


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>" + "Él dijo: 12345,\n\n  ¿llamas? " * 4000,
        "a b " * 20_000 + "=" * 35_001,
        "a " + "=" * 70_001,
    ],
    ids=["prose", "run", "one run"],
)
def test_a_tail_has_the_ids_of_the_whole_text(server, text, add_bos):
    tokenizer = copy.copy(server.tokenizer)
    tokenizer.adds_bos = True
    expected = tokenizer.encode(text, add_bos=add_bos, keep_last=500)
    assert PromptEncoder(tokenizer, 1000).encode(text, 1000, add_bos, 500) == expected


def test_requests_and_sequences_have_separate_bounds(serve):
    gate = Gate()
    server = serve(gate, limits={"max_concurrent_requests": 8})
    with ThreadPoolExecutor(4) as pool:
        held = [pool.submit(complete, server, n=256) for _ in range(4)]
        try:
            wait_until(lambda: server.engine.in_flight == 1024 or any(h.done() for h in held))
            refused = complete(server)
        finally:
            gate.open.set()
        assert (refused.status_code, "1024 sequences" in refused.text) == (429, True)
        assert [reply.result().status_code for reply in held] == [200] * 4
    assert complete(server).status_code == 200


def test_scored_prompts_are_bounded(server):
    reply = complete(server, prompt=[5] * 1000, n=256, echo=True, logprobs=20)
    assert "5376000" in refusal(reply)


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_built_off_the_event_loop(server, monkeypatch, stream):
    calls = spy(monkeypatch, common, "finish_reason")
    complete(server, prompt=[5] * 1010, echo=True, logprobs=0, stream=stream)
    assert calls[0][0] is not server.thread


def test_keys_are_counted_before_they_are_checked(server):
    keys = {f"k{n}": 1 for n in range(2000)}
    assert "2002 keys" in refusal(complete(server, **keys))
    assert "logit_bias: An object has 2000 keys" in refusal(complete(server, logit_bias=keys))
