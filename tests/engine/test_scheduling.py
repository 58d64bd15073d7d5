"""Batching, chunking, prefix reuse, preemption and drafting change the cost, never the tokens."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arriero.backends.contract import Sampling
from arriero.engine.request import Request
from arriero.errors import GenerationError, RequestError
from tests.support.scripted import continuation, counting, noisy


def ids(updates):
    assert updates[-1].error is None
    return [token.id for update in updates for token in update.tokens]


def prompt(first, length):
    return list(range(first, first + length))


def computed(backend):
    return sum(map(sum, backend.steps))


def repetitive(tokens):
    """Few distinct tokens, so that drafts are often right and often wrong."""
    return 1000 + (counting(tokens) % 8 == 0)


_requests = st.builds(
    lambda stem, tail, count, output_kind, score, **rest: Request(
        prompt(100, stem) + tail, count, output_kind=output_kind, prompt_logprobs=score, **rest
    ),
    st.integers(0, 50),
    st.lists(st.integers(1000, 1001), min_size=1, max_size=12),
    st.integers(0, 40),
    st.sampled_from(["stream", "final_only", "lockstep"]),
    st.booleans(),
    priority=st.sampled_from([0, 0, 1, -1]),
    cache_salt=st.sampled_from(["", "", "other"]),
)


@settings(max_examples=80)
@given(
    waves=st.lists(st.lists(_requests, min_size=1, max_size=6), min_size=1, max_size=3),
    script=st.sampled_from([counting, repetitive]),
    max_drafts=st.sampled_from([0, 3, None]),
    host_tokens=st.sampled_from([0, 100, 1000]),
    slots=st.integers(1, 5),
    spare_slots=st.sampled_from([0, 3]),
    total_tokens=st.sampled_from([112, 160, 1024]),
    step_tokens=st.sampled_from([1, 7, 64]),
    step_outputs=st.sampled_from([1, 8]),
    page_tokens=st.sampled_from([1, 16]),
)
def test_any_mix_gives_each_request_its_own_tokens(bench, waves, script, **options):
    b = bench(script, sequence_tokens=112, **options)
    requests = [request for wave in waves for request in wave]
    for request, updates in zip(requests, b.run(*waves), strict=True):
        assert ids(updates) == continuation(script, request.prompt, request.max_new_tokens)
        if request.prompt_logprobs:
            assert [choice.token for choice in updates[0].prompt_logprobs] == request.prompt[1:]
    assert b.engine.stats.held_tokens == 0


def test_requests_share_steps(bench):
    b = bench()
    b.run([Request(prompt(100 * n, 4), 10) for n in range(1, 5)])
    assert b.backend.steps == [[4] * 4] + [[1] * 4] * 9


def test_a_long_prompt_is_chunked_around_a_running_answer(bench):
    b = bench()
    b.run([Request(prompt(100, 1), 20), Request(prompt(200, 100), 1)])
    assert b.backend.steps[:4] == [[1, 31], [1, 31], [1, 31], [1, 7]]


def test_a_prefix_is_computed_once_for_requests_that_arrive_together(bench):
    b = bench()
    results = b.run([Request([*prompt(100, 200), n], 1) for n in range(10, 14)])
    assert computed(b.backend) == 200 + 4
    assert [updates[-1].finish.cached_tokens for updates in results] == [0, 200, 200, 200]


def test_a_next_turn_reuses_the_prompt_and_the_answer(bench):
    first = prompt(100, 40)
    second = [*first, *continuation(counting, first, 10), 7, 8]
    results = bench().run([Request(first, 10)], [Request(prompt(900, 5), 3)], [Request(second, 1)])
    assert results[2][-1].finish.cached_tokens == 49


def test_the_least_recently_used_prefix_is_evicted_first(bench):
    old, recent, new = (Request(prompt(1000 * n, 200), 1) for n in (1, 2, 3))
    results = bench(total_tokens=512).run([old], [recent], [new], [recent], [old])
    assert [updates[-1].finish.cached_tokens for updates in results[3:]] == [199, 0]


def test_requests_that_cannot_fit_together_queue(bench):
    b = bench(total_tokens=512)
    requests = [Request(prompt(1000 * n, 100), 200) for n in range(1, 5)]
    for request, updates in zip(requests, b.run(requests), strict=True):
        assert ids(updates) == continuation(counting, request.prompt, 200)
    assert (b.engine.stats.held_tokens, b.engine.stats.preemptions) == (0, 0)


def test_open_ended_requests_run_together_and_survive_a_full_cache(bench, tokenizer):
    sampled = [Request([n], 400, Sampling(temperature=1, seed=n)) for n in (11, 12)]
    b = bench(noisy(tokenizer.size), total_tokens=600)
    together = b.run(sampled)
    assert b.backend.steps[1] == [1, 1]
    assert b.engine.stats.preemptions > 0
    assert ids(together[1]) == ids(bench(noisy(tokenizer.size)).run(sampled[1:])[0])


def test_a_seed_gives_the_same_tokens_alone_and_in_company(bench, tokenizer):
    requests = [Request([5, 6], 20, Sampling(temperature=1, seed=seed)) for seed in (1, 2, 7, 3)]
    [alone] = bench(noisy(tokenizer.size)).run([requests[2]])
    together = bench(noisy(tokenizer.size)).run(requests)
    assert ids(alone) == ids(together[2]) != ids(together[0])


def test_drafts_save_steps_on_text_that_repeats(bench):
    def copying(tokens):
        return tokens[-20]

    b = bench(copying, max_drafts=4)
    [updates] = b.run([Request(prompt(100, 20), 60)])
    assert ids(updates) == prompt(100, 20) * 3
    assert len(b.backend.steps) < 20


def test_bad_logits_end_one_request_and_not_its_neighbour(bench, tokenizer):
    def script(tokens):
        broken = tokens[0] == 13 and len(tokens) > 3
        return np.full(tokenizer.size, np.nan, np.float32) if broken else counting(tokens)

    bad, good = bench(script).run([Request([13], 10), Request([14], 10)])
    assert isinstance(bad[-1].error, GenerationError)
    assert ids(good) == continuation(counting, [14], 10)


@pytest.mark.parametrize(
    "request_",
    [
        Request([], 1),
        Request([49152], 1),
        Request([-1], 1),
        Request([1], 512),
        Request([1], 1, Sampling(logit_bias={49152: 1})),
    ],
)
def test_what_would_break_a_step_is_refused(bench, request_):
    b = bench()
    with pytest.raises(RequestError):
        b.run([Request([1], 1), request_])
    assert b.backend.steps == []


def test_a_backend_that_does_not_share_pages_gets_each_history_as_a_list(bench):
    b, kinds = bench(sequence_tokens=1100, total_tokens=2200), set()
    step = b.backend.step
    b.backend.step = lambda chunks: kinds.update(type(c.history) for c in chunks) or step(chunks)
    request = Request(prompt(100, 1090), 3)
    for updates in b.run([request, request]):
        assert ids(updates) == continuation(counting, request.prompt, 3)
    assert kinds == {list}


def test_a_backend_may_round_a_cached_prefix_down_to_nothing(bench):
    b = bench(total_tokens=512, page_tokens=16)
    truncate = b.backend.truncate
    b.backend.truncate = lambda slot, length: truncate(slot, length - length % 16)
    _, updates = b.run([Request(prompt(100, 260), 1)], [Request(prompt(1000, 400), 1)])
    assert ids(updates) == continuation(counting, prompt(1000, 400), 1)
