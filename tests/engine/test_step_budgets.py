"""The draft and prefill budgets, which follow measured step times. The clock is a fake."""

import random
import time
from types import SimpleNamespace

import pytest

from arriero.engine import core
from arriero.engine.request import Request
from arriero.engine.spec_decode.ngram_proposer import NgramProposer
from tests.engine.test_scheduling import ids, prompt
from tests.support.scripted import continuation, counting

# From a step's number of tokens to its duration in seconds.
COSTS = {
    "accelerator": lambda tokens: 0.01 + 0.00001 * tokens,
    "cpu": lambda tokens: 0.007 + 0.007 * tokens,
    "tiles of four": lambda tokens: 0.02 * (tokens // 4) + 0.012 * (tokens % 4),
    "no saving": lambda tokens: 0.01 * tokens**1.2,
}


@pytest.fixture
def run(make_engine, monkeypatch):
    """Returns the steps and the seconds that they took."""

    def run(script, cost, requests, max_drafts=None, stall=0, **capacity):
        harness = make_engine(
            script, max_drafts, **{"step_outputs": 64, "step_tokens": 64} | capacity
        )
        step, clock = harness.backend.step, SimpleNamespace(now=0.0, monotonic=time.monotonic)
        clock.perf_counter, stalls = lambda: clock.now, [stall]

        def costly(chunks):
            clock.now += COSTS[cost](sum(len(chunk.tokens) for chunk in chunks))
            if any(chunk.drafts for chunk in chunks) and stalls:
                clock.now += stalls.pop()
            return step(chunks)

        harness.backend.step = costly
        monkeypatch.setattr(core, "time", clock)
        for request, updates in zip(requests, harness.run(requests), strict=True):
            assert ids(updates) == continuation(script, request.prompt, request.max_new_tokens)
        return harness.backend.steps, clock.now

    return run


def copying(tokens):
    return tokens[-20]


def random_tokens(tokens, choices=2):
    """Few distinct tokens, so an n-gram always matches, but a draft is right only by chance."""
    return 1000 + random.Random(len(tokens)).randrange(choices)


LONG = [Request(prompt(100, 20), 400)]


@pytest.mark.parametrize(
    ("script", "cost", "least_speedup"),
    [
        (copying, "accelerator", 5),
        (copying, "cpu", 1.5),
        (copying, "tiles of four", 2),
        (copying, "no saving", 0.95),
        (random_tokens, "accelerator", 1.5),
        (random_tokens, "cpu", 0.95),
        (random_tokens, "no saving", 0.95),
        (counting, "cpu", 1),
    ],
)
def test_drafts_gain_where_they_can_and_cost_little_elsewhere(run, script, cost, least_speedup):
    (_, measured), (_, plain) = (run(script, cost, LONG, most) for most in (None, 0))
    assert plain / measured >= least_speedup


def test_a_fixed_number_of_drafts_is_slower_on_random_text(run):
    assert run(random_tokens, "cpu", LONG, 7)[1] > 1.5 * run(random_tokens, "cpu", LONG)[1]


def test_drafting_stops_when_the_text_stops_copying(run):
    steps, _ = run(lambda t: copying(t) if len(t) < 150 else random_tokens(t, 4), "cpu", LONG)
    assert [8] in steps[:30]
    assert sum(map(sum, steps[-100:])) < 115


def test_only_the_sequence_that_copies_gets_drafts(run):
    requests = [Request(prompt(100, 20), 200), Request(prompt(500, 20), 200)]
    steps, _ = run(lambda t: copying(t) if t[0] == 100 else counting(t), "accelerator", requests)
    assert [8, 1] in steps
    assert {step[-1] for step in steps[1:]} == {1}


def test_the_last_of_many_sequences_gets_the_draft_tokens_that_the_others_leave(run):
    requests = [Request(prompt(1000 * n, 20), 100) for n in range(1, 17)]
    script = lambda t: copying(t) if t[0] == 16000 else counting(t)  # noqa: E731
    steps, _ = run(script, "accelerator", requests, slots=16, total_tokens=4096)
    assert [1] * 15 + [8] in steps


def test_one_delayed_step_does_not_end_drafting(run):
    assert run(copying, "cpu", LONG, stall=0.1)[1] < 1.1 * run(copying, "cpu", LONG)[1]


def test_a_lock_step_client_gets_one_token_for_each_call(run):
    steps, _ = run(copying, "accelerator", [Request(prompt(100, 20), 60, output_kind="lockstep")])
    assert steps[1:] == [[1]] * 59


@pytest.mark.parametrize(("cost", "largest"), [("cpu", 64), ("accelerator", 256)])
def test_a_long_prompt_delays_decodes_only_briefly(run, cost, largest):
    requests = [Request(prompt(100, 10), 40), Request(prompt(2000, 1500), 1)]
    sizes = {"step_tokens": 256, "sequence_tokens": 2048, "total_tokens": 4096}
    steps, _ = run(counting, cost, requests, **sizes)
    assert steps[0] == [10, 246]  # No sequence is decoding yet.
    assert max(sum(step) for step in steps[1:] if len(step) == 2) == largest


def test_a_proposal_follows_the_longest_match_and_not_the_latest():
    proposer, tokens = NgramProposer(), [1, 2, 3, 4, 9, 8, 5, 3, 4, 7, 2, 3, 4]
    proposer.propose(tokens, 2)
    assert proposer.proposal == [9, 8]
    proposer.propose([*tokens, 6], 2)
    assert proposer.proposal == []
