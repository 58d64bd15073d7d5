"""Any order of shard calls, beside HTTP traffic, on a cache that is too small for all of it."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.router import Shard
from tests.support.scripted import continuation, counting

SLOTS, POOL = 5, 160
texts = st.builds(lambda n, end: " la" * n + end, st.integers(0, 40), st.sampled_from("abc"))


class Traffic(RuleBasedStateMachine):
    def __init__(self, server, shard, pool):
        super().__init__()
        self.server, self.shard, self.pool = server, shard, pool
        self.ids = itertools.count()
        self.batches = {}  # Batch id -> request ids.
        self.expected = {}  # Request id -> the tokens still to come.
        self.reserved = {}
        self.http = []

    def absorb(self, reply, batch_id, members):
        assert [g.request_id for g in reply.generations] == members
        for generation in reply.generations:
            left = self.expected[generation.request_id]
            assert generation.tokens.ids == [left.pop(0)]
            assert generation.HasField("generated_text") == (not left)
        self.settle(reply, batch_id, [member for member in members if self.expected[member]])

    def settle(self, reply, batch_id, members):
        assert (reply.HasField("batch"), reply.batch.request_ids) == (bool(members), members)
        self.batches.pop(batch_id, None)
        if members:
            assert reply.batch.max_tokens == sum(self.reserved[member] for member in members)
            self.batches[batch_id] = members

    @rule(wanted=st.lists(st.tuples(texts, st.integers(1, 12)), min_size=1, max_size=3))
    def prefill(self, wanted):
        requests = [self.shard.request(next(self.ids), *each) for each in wanted]
        for request, (text, count) in zip(requests, wanted, strict=True):
            prompt = self.server.tokenizer.encode(text)
            self.expected[request.id] = continuation(counting, prompt, count)
            self.reserved[request.id] = len(prompt) + count
        members, batch_id = [request.id for request in requests], next(self.ids)
        everyone = [*members, *itertools.chain(*self.batches.values())]
        if len(everyone) <= SLOTS and sum(map(self.reserved.get, everyone)) <= POOL:
            self.absorb(self.shard.prefill(batch_id, *requests), batch_id, members)
        else:
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
                self.shard.prefill(batch_id, *requests)

    @precondition(lambda self: self.batches)
    @rule(data=st.data())
    def decode(self, data):
        ids = data.draw(st.lists(st.sampled_from(list(self.batches)), min_size=1, unique=True))
        members = [member for batch_id in ids for member in self.batches.pop(batch_id)]
        self.absorb(self.shard.Decode(batches=[{"id": each} for each in ids]), ids[0], members)

    @precondition(lambda self: self.batches)
    @rule(data=st.data())
    def filter_batch(self, data):
        batch_id = data.draw(st.sampled_from(list(self.batches)))
        keep = [member for member in self.batches[batch_id] if data.draw(st.booleans())]
        self.settle(self.shard.FilterBatch(batch_id=batch_id, request_ids=keep), batch_id, keep)

    @rule(data=st.data())
    def clear_cache(self, data):
        batch_id = data.draw(st.sampled_from([*self.batches, 10**9, None]))
        self.shard.ClearCache(id=batch_id)
        self.batches = {k: v for k, v in self.batches.items() if batch_id not in (k, None)}

    @rule()
    def health_prefill(self):
        assert len(self.shard.probe().generations) == 1

    @rule(text=texts, count=st.integers(1, 80), hang_up=st.booleans())
    def http_request(self, text, count, hang_up):
        body = {"prompt": text, "max_tokens": count, "stream": hang_up}
        if hang_up:
            with self.server.http.stream("POST", "/v1/completions", json=body) as reply:
                assert reply.status_code == 200
        else:
            tokens = continuation(counting, self.server.tokenizer.encode(text), count)
            reply = self.pool.submit(self.server.http.post, "/v1/completions", json=body)
            self.http.append((reply, self.server.tokenizer.decode(tokens)))

    def teardown(self):
        for batch_id in self.batches:
            self.shard.ClearCache(id=batch_id)
        for reply, text in self.http:
            assert reply.result().json()["choices"][0]["text"].rstrip("\ufffd") == text.rstrip(
                "\ufffd"
            )
        self.server.wait_until_idle()
        assert self.server.engine.failure is None


@pytest.mark.slow
def test_every_request_gets_its_own_tokens_and_no_kv_stays_held(serve):
    def slow_script(tokens):
        time.sleep(0.0005)  # So that on any machine, HTTP requests last into the next calls.
        return counting(tokens)

    server = serve(slow_script, slots=SLOTS, context=POOL, pool=POOL, step_tokens=16)
    with Shard(server.socket) as shard, ThreadPoolExecutor(32) as pool:
        run_state_machine_as_test(
            lambda: Traffic(server, shard, pool),
            settings=settings(max_examples=60, stateful_step_count=30),
        )
    assert server.engine.stats.preemptions > 0
    assert server.metric("tgi_batch_current_max_tokens") == 0
