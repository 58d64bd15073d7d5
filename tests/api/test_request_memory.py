"""All requests together stay within a budget, which large and slow ones cannot take whole."""

import asyncio
import contextlib
import gc
import json
import threading
import tracemalloc

import pytest

from arriero.api import prompts
from arriero.api.executor import SerialExecutor
from arriero.api.http import base_context
from arriero.api.http.bodies import parse
from arriero.api.openai import convert
from arriero.api.openai.schema import ChatBody
from arriero.net.memory_estimate import estimate_memory
from tests.support.process import wait_until
from tests.support.raw_http import PATIENCE_SECONDS, ask, connect, is_open, post, reply_on
from tests.support.scripted import Gate

CHAT = "/v1/chat/completions"
USED, LIMIT = "arriero_request_memory_bytes", "arriero_request_memory_limit_bytes"


def chat(content="Hello", **more):
    return {"messages": [{"role": "user", "content": content} | more], "max_tokens": 1}


def calls(arguments, count):
    call = {"function": {"name": "", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call] * count}] * 8}


def test_many_large_bodies_get_429_and_leave_room_for_small_ones(serve, monkeypatch):
    server = serve()
    slow = Gate(lambda _: None)

    render = server.model.chat_format.render

    def render_slowly(request):
        if len(request.conversation.messages[0].content) > 100:
            slow([])
        return render(request)

    monkeypatch.setattr(server.model.chat_format, "render", render_slowly)
    large = post(chat("word " * 380_000), path=CHAT)
    with contextlib.ExitStack() as stack:
        stack.callback(slow.open.set)
        clients = [stack.enter_context(connect(server.port, large)) for _ in range(12)]
        wait_until(lambda: server.metric('tgi_request_failure{err="overloaded"}') >= 6, 15)
        assert 0 < server.metric(USED) <= 0.75 * server.metric(LIMIT) == 48 << 20
        assert ask(server.port, post(chat(), path=CHAT)).status == 200
        for client in clients:
            client.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                assert client.recv(12) == b"HTTP/1.1 429"
    wait_until(lambda: not server.metric(USED))


@pytest.mark.parametrize("size", [100_000, 350_000], ids=["small", "large"])
def test_slow_uploads_are_revoked_oldest_first(serve, size):
    server = serve(settings={"request_memory": 1 << 20})
    upload = post(b" " * (size + 1))[:-1]
    with contextlib.ExitStack() as stack:
        uploads = []
        for count in range(1, 11 if size < 128 << 10 else 3):
            uploads.append(stack.enter_context(connect(server.port, upload)))
            wait_until(lambda count=count: server.metric(USED) == count * size, PATIENCE_SECONDS)
        padded = {"prompt": "a", "max_tokens": 1, "user": "x" * 40_000}
        assert ask(server.port, post(padded)).status == 200
        first = reply_on(uploads[0])
        assert (first.status, first.headers["Retry-After"]) == (429, "1")
        assert is_open(uploads[-1])
        assert server.metric(USED) >= size


def test_tokens_count_while_their_request_runs(serve):
    server = serve(gate := Gate(), context=8192, pool=8192, settings={"request_memory": 1 << 20})
    request = post({"prompt": " a" * 6000, "max_tokens": 1})  # 12 kB, and 288 kB as tokens.
    with connect(server.port, request), connect(server.port, request):
        wait_until(lambda: server.engine.in_flight == 2)
        assert ask(server.port, request).status == 429
        with connect(server.port, post()):
            wait_until(lambda: server.engine.in_flight == 3)
    wait_until(lambda: not server.engine.in_flight)
    gate.open.set()
    assert ask(server.port, post({"prompt": [" a" * 6000] * 3})).status == 413


@pytest.mark.parametrize(
    "body",
    [
        chat("word " * 20_000),
        chat("😀" + "word " * 20_000),
        chat(x=[{"": {"": {"": {}}}}] * 2000),
        chat(x=[[[[[[]]]]]] * 2000),
        chat(x=list(range(300, 9000))),
        chat(x={f"k{n}": f"ā{n}" for n in range(5000)}),
        {"messages": [{"role": "user"}] * 1000},
        calls("", 128),
        calls(json.dumps([[[{}]]] * 500), 1),
    ],
    ids=["text", "wide", "objects", "lists", "numbers", "keys", "messages", "calls", "arguments"],
)
def test_the_estimate_covers_parsing_and_rendering(server, body):
    def prepare(data):
        parsed = parse(data, ChatBody)
        return server.model.chat_format.render(convert.to_chat_request(parsed))

    data = json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
    prepare(json.dumps(chat()).encode())
    tracemalloc.start()
    try:
        prepare(data)
        peak = len(data) + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= estimate_memory(data).peak


@pytest.mark.parametrize(
    "body", [chat("word " * 100_000), chat(x="y" * 500_000), b"[" + b" " * 500_000]
)
def test_a_finished_request_keeps_nothing_on_its_connection(server, body):
    """The garbage collector is off, as in a server it may not run for minutes."""
    request = post(body, path=CHAT)
    ask(server.port, request)
    gc.disable()
    tracemalloc.start()
    try:
        with connect(server.port, request) as client:
            reply_on(client)
            wait_until(lambda: tracemalloc.get_traced_memory()[0] < 400_000, 5)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_large_body_is_parsed_off_the_event_loop(server, monkeypatch):
    threads = []
    monkeypatch.setattr(
        base_context,
        "parse",
        lambda *args: threads.append(threading.current_thread()) or parse(*args),
    )
    for body in (chat(), chat(x=[[]] * 5000)):
        assert ask(server.port, post(body, path=CHAT)).status == 200
    assert [thread is server.thread for thread in threads] == [True, False]


def test_a_long_text_of_few_tokens_is_never_tokenized_whole(serve, monkeypatch):
    server = serve(context=8192, pool=8192, step_tokens=8192)
    vocabulary, sizes = server.tokenizer.vocabulary, []
    for name in ("encode", "offsets"):
        real = getattr(vocabulary, name)
        monkeypatch.setattr(vocabulary, name, lambda t, real=real: sizes.append(len(t)) or real(t))
    text = ("a" + " " * 999) * 100
    assert ask(server.port, post({"prompt": text, "max_tokens": 1})).status == 200
    assert ask(server.port, post({"inputs": text}, path="/tokenize")).status == 200
    unbroken = ask(server.port, post({"prompt": " " * 300_000}))
    assert (unbroken.status, b"word break" in unbroken.body) == (400, True)
    assert max(sizes) < 40_000


@pytest.mark.parametrize(
    "unit",
    [
        "Él dijo: 12345,\n\n  ¿llamas? it's 😀😀",
        "<|im_start|>user <|im_end|>",
        "0" * 701 + ". " + "=" * 333,
    ],
    ids=["prose", "special tokens", "runs"],
)
def test_a_text_in_parts_has_the_ids_and_offsets_of_the_whole(server, monkeypatch, unit):
    monkeypatch.setattr(prompts, "SLICE_CHARACTERS", 601)
    text, vocabulary = unit * (12_000 // len(unit)), server.tokenizer.vocabulary
    assert server.model.encoder.encode(text, 1 << 20) == vocabulary.encode(text)
    assert server.model.encoder.offsets(text) == vocabulary.offsets(text)


def test_a_grammar_counts_while_its_request_runs(serve):
    server = serve(Gate(), settings={"request_memory": 8 << 20})
    schema = {"type": "object", "properties": {f"p{n}": {} for n in range(600)}}
    request = post({"prompt": "a", "response_format": {"type": "json", "schema": schema}})
    with connect(server.port, request):
        wait_until(lambda: server.engine.in_flight == 1)
        assert ask(server.port, request).status == 429


def test_the_error_of_a_cancelled_job_is_not_logged(caplog):
    async def leave_early():
        executor, gate = SerialExecutor("test"), Gate(lambda _: 1 / 0)
        waiter = asyncio.create_task(executor.run(lambda: gate([])))
        await asyncio.to_thread(gate.reached.wait)
        waiter.cancel()
        await asyncio.wait([waiter])
        gate.open.set()
        assert await executor.run(lambda: 1) == 1

    asyncio.run(leave_early())
    gc.collect()
    assert "never retrieved" not in caplog.text
