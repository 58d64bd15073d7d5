"""A short chat beside each kind of large request, through the real APIs."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from arriero.engine.request import Request
from tests.support.process import wait_until
from tests.support.router import Shard, ids_of
from tests.support.scripted import Gate, continuation, counting

LONG = 128_000
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "temperature": 0}


def hold_after(server, steps):
    """Stops the engine in mid-step. Also gives the number of each step that starts a chat."""
    gate, step, chats = Gate(), server.backend.step, []
    [start] = server.tokenizer.vocabulary.encode("<|im_start|>")

    def counted(chunks):
        if len(server.backend.steps) == steps:
            gate([0])
        results = step(chunks)
        chats.extend(len(server.backend.steps) for c in chunks if c.history[0] == start and c.draw)
        return results

    server.backend.step = counted
    return gate, chats


@pytest.mark.parametrize(
    ("large", "choices"),
    [
        ({"prompt": [9], "n": 128, "max_tokens": 8}, 128),
        ({"prompt": [9] * LONG, "max_tokens": 1}, 1),
    ],
    ids=["many choices", "long prompt"],
)
def test_a_chat_is_answered_within_five_steps_and_the_large_request_finishes(serve, large, choices):
    server = serve(context=LONG + 8, pool=LONG + 8, step_tokens=512)
    gate, chats = hold_after(server, 2)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.http.post, "/v1/completions", json=large | {"temperature": 0})
        assert gate.reached.wait(60)
        chat = pool.submit(server.http.post, "/v1/chat/completions", json=CHAT)
        wait_until(lambda: server.engine.in_flight == choices + 1)
        gate.open.set()
        assert chat.result().json()["usage"]["completion_tokens"] == 1
        reply = first.result().json()
    assert chats[0] - 3 <= 5
    expected = server.tokenizer.decode(continuation(counting, large["prompt"], large["max_tokens"]))
    assert [choice["text"] for choice in reply["choices"]] == [expected] * choices


@pytest.mark.parametrize("slots", [8, 1])
def test_a_chat_is_answered_beside_a_paused_shard_sequence_whose_reservation_holds(serve, slots):
    server = serve(slots=slots, context=300, pool=300)
    with Shard(server.socket) as shard:
        budget = shard.Warmup(max_prefill_tokens=64).max_supported_total_tokens
        reply = shard.prefill(0, shard.request(0, "a", budget - 1))
        assert server.http.post("/v1/chat/completions", json=CHAT, timeout=30).status_code == 200
        assert len(server.backend.steps) - 1 <= 5
        generations = list(reply.generations)
        while reply.HasField("batch"):
            reply = shard.Decode(batches=[reply.batch])
            generations += reply.generations
    assert ids_of(generations) == continuation(counting, server.tokenizer.encode("a"), 299)


def test_priority_orders_the_queue(serve):
    gate, order = Gate(), []
    server = serve(lambda tokens: order.append(tokens[0]) or gate(tokens), slots=1)
    with ThreadPoolExecutor() as pool:
        for number, priority in enumerate([0, 1, 0, -1], 1):
            body = {"prompt": [number], "max_tokens": 1, "priority": priority}
            pool.submit(server.http.post, "/v1/completions", json=body)
            wait_until(lambda number=number: server.engine.in_flight == number)
            assert gate.reached.wait(60)
        gate.open.set()
    assert order == [1, 4, 3, 2]


def test_cache_salt_keeps_prefixes_apart_on_every_route(server):
    text = "word " * 40

    def cached(**salt):
        reply = server.http.post("/v1/completions", json={"prompt": text, "max_tokens": 1} | salt)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached(cache_salt="a")] == [0, 0, 40]
    parameters = {"max_new_tokens": 1, "cache_salt": "c"}
    server.http.post("/generate", json={"inputs": text, "parameters": parameters})
    assert [cached(), cached(cache_salt="c")] == [0, 40]


@pytest.mark.parametrize("bad", [{"cache_salt": ""}, {"cache_salt": "x" * 1025}, {"priority": 0.5}])
def test_a_bad_salt_or_priority_is_refused_by_name(server, bad):
    reply = server.http.post("/v1/chat/completions", json=CHAT | bad)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, next(iter(bad)))


def test_the_prompt_of_many_choices_is_read_and_kept_once(serve):
    class Counted(list):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    engine = serve(context=LONG + 8, pool=LONG + 8).engine

    def cost(n):
        prompt = Counted([9] * LONG)
        tracemalloc.start()
        engine.prepare([Request(prompt, 1) for _ in range(n)], print)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return prompt.reads, peak

    (one_reads, one_bytes), (reads, size) = cost(1), cost(256)
    assert reads <= one_reads
    assert size < 2 * one_bytes


def test_choices_of_a_long_prompt_are_what_each_would_be_alone(serve):
    server = serve(lambda tokens: tokens[-7], context=2048, pool=8192, engine={"max_drafts": 3})
    body = {"prompt": list(range(100, 1200)), "max_tokens": 20, "temperature": 0}
    body |= {"repetition_penalty": 1.1, "frequency_penalty": 0.1}
    alone, several = (server.http.post("/v1/completions", json=body | {"n": n}) for n in (1, 3))
    texts = [choice["text"] for choice in several.json()["choices"]]
    assert texts == [alone.json()["choices"][0]["text"]] * 3
    assert server.metric("arriero_draft_tokens_total") > 0


def test_echoing_a_long_prompt_for_many_choices_is_refused(serve):
    body = {"prompt": [9] * 9000, "n": 256, "echo": True, "max_tokens": 1}
    reply = serve(context=16384, pool=16384).http.post("/v1/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "echo")
