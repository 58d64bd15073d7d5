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
def test_any_mix_gives_each_request_its_own_tokens(make_engine, waves, script, **options):
    harness = make_engine(script, sequence_tokens=112, **options)
    requests = [request for wave in waves for request in wave]
    for request, updates in zip(requests, harness.run(*waves), strict=True):
        assert ids(updates) == continuation(script, request.prompt, request.max_new_tokens)
        if request.prompt_logprobs:
            assert [choice.token for choice in updates[0].prompt_logprobs] == request.prompt[1:]
    assert harness.engine.stats.held_tokens == 0


@pytest.mark.parametrize("run_ahead", [None, False, True], ids=["scripted", "paged", "run ahead"])
@pytest.mark.parametrize(("step_tokens", "max_drafts"), [(512, 0), (64, 0), (64, 3)])
def test_more_than_256_slots_and_more_slots_than_step_tokens(
    make_engine, run_ahead, step_tokens, max_drafts
):
    sizes = {"sequence_tokens": 16, "total_tokens": 300 * 16, "page_tokens": 4}
    sizes |= {"slots": 300, "step_tokens": step_tokens, "step_outputs": 300}
    harness, steps = make_engine(repetitive, max_drafts, run_ahead, **sizes), []
    engine = harness.engine
    engine.on_step = lambda step: steps.append((engine.stats.running, step.sequences))
    kinds = ["stream", "final_only"] * 145 + ["lockstep"] * 20
    requests = [Request([100 + n], 10, output_kind=kind) for n, kind in enumerate(kinds)]
    for request, updates in zip(requests, harness.run(requests), strict=True):
        assert ids(updates) == continuation(repetitive, request.prompt, 10)
    assert steps[0] == (300, min(300, step_tokens))
    assert max(sequences for _, sequences in steps[1:]) >= min(257, step_tokens)


def test_requests_share_steps(make_engine):
    harness = make_engine()
    harness.run([Request(prompt(100 * n, 4), 10) for n in range(1, 5)])
    assert harness.backend.steps == [[4] * 4] + [[1] * 4] * 9


def test_a_long_prompt_is_chunked_around_a_running_decode(make_engine):
    harness = make_engine()
    harness.run([Request(prompt(100, 1), 20), Request(prompt(200, 100), 1)])
    assert harness.backend.steps[:4] == [[1, 31], [1, 31], [1, 31], [1, 7]]


def test_a_prefix_is_computed_once_for_requests_that_arrive_together(make_engine):
    harness = make_engine()
    results = harness.run([Request([*prompt(100, 200), n], 1) for n in range(10, 14)])
    assert computed(harness.backend) == 200 + 4
    assert [updates[-1].finish.cached_tokens for updates in results] == [0, 200, 200, 200]


def test_a_next_turn_reuses_the_prompt_and_the_answer(make_engine):
    first = prompt(100, 40)
    second = [*first, *continuation(counting, first, 10), 7, 8]
    results = make_engine().run(
        [Request(first, 10)], [Request(prompt(900, 5), 3)], [Request(second, 1)]
    )
    assert results[2][-1].finish.cached_tokens == 49


def test_the_least_recently_used_prefix_is_evicted_first(make_engine):
    old, recent, new = (Request(prompt(1000 * n, 200), 1) for n in (1, 2, 3))
    results = make_engine(total_tokens=512).run([old], [recent], [new], [recent], [old])
    assert [updates[-1].finish.cached_tokens for updates in results[3:]] == [199, 0]


def test_requests_that_cannot_fit_together_queue(make_engine):
    harness = make_engine(total_tokens=512)
    requests = [Request(prompt(1000 * n, 100), 200) for n in range(1, 5)]
    for request, updates in zip(requests, harness.run(requests), strict=True):
        assert ids(updates) == continuation(counting, request.prompt, 200)
    assert (harness.engine.stats.held_tokens, harness.engine.stats.preemptions) == (0, 0)


def test_open_ended_requests_run_together_and_survive_a_full_cache(make_engine, tokenizer):
    sampled = [Request([n], 400, Sampling(temperature=1, seed=n)) for n in (11, 12)]
    harness = make_engine(noisy(tokenizer.size), total_tokens=600)
    together = harness.run(sampled)
    assert harness.backend.steps[1] == [1, 1]
    assert harness.engine.stats.preemptions > 0
    assert ids(together[1]) == ids(make_engine(noisy(tokenizer.size)).run(sampled[1:])[0])


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(make_engine, tokenizer):
    requests = [Request([5, 6], 20, Sampling(temperature=1, seed=seed)) for seed in (1, 2, 7, 3)]
    [alone] = make_engine(noisy(tokenizer.size)).run([requests[2]])
    together = make_engine(noisy(tokenizer.size)).run(requests)
    assert ids(alone) == ids(together[2]) != ids(together[0])


def test_drafts_save_steps_on_text_that_repeats(make_engine):
    def copying(tokens):
        return tokens[-20]

    harness = make_engine(copying, max_drafts=4)
    [updates] = harness.run([Request(prompt(100, 20), 60)])
    assert ids(updates) == prompt(100, 20) * 3
    assert len(harness.backend.steps) < 20


def test_bad_logits_end_one_request_and_not_its_neighbour(make_engine, tokenizer):
    def script(tokens):
        broken = tokens[0] == 13 and len(tokens) > 3
        return np.full(tokenizer.size, np.nan, np.float32) if broken else counting(tokens)

    bad, good = make_engine(script).run([Request([13], 10), Request([14], 10)])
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
def test_what_would_break_a_step_is_refused(make_engine, request_):
    harness = make_engine()
    with pytest.raises(RequestError):
        harness.run([Request([1], 1), request_])
    assert harness.backend.steps == []


def test_a_backend_that_does_not_share_pages_gets_each_history_as_a_list(make_engine):
    harness, kinds = make_engine(sequence_tokens=1100, total_tokens=2200), set()
    step = harness.backend.step
    harness.backend.step = lambda chunks: (
        kinds.update(type(c.history) for c in chunks) or step(chunks)
    )
    request = Request(prompt(100, 1090), 3)
    for updates in harness.run([request, request]):
        assert ids(updates) == continuation(counting, request.prompt, 3)
    assert kinds == {list}


def test_a_backend_may_round_a_cached_prefix_down_to_nothing(make_engine):
    harness = make_engine(total_tokens=512, page_tokens=16)
    truncate = harness.backend.truncate
    harness.backend.truncate = lambda slot, length: truncate(slot, length - length % 16)
    _, updates = harness.run([Request(prompt(100, 260), 1)], [Request(prompt(1000, 400), 1)])
    assert ids(updates) == continuation(counting, prompt(1000, 400), 1)
