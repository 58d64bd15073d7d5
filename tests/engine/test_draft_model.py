"""A draft model beside the target, both scripted. The clock is a fake."""

import asyncio
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arriero.backends.contract import Sampling
from arriero.engine import core
from arriero.engine.request import Request
from arriero.engine.spec_decode import draft_runner
from arriero.engine.spec_decode.draft_runner import DraftModel
from tests.engine.test_scheduling import _requests, computed, ids, prompt, repetitive
from tests.support.scripted import continuation, counting, noisy

SIZES = {"slots": 16, "sequence_tokens": 4096, "total_tokens": 8192}
SIZES |= {"step_tokens": 64, "step_outputs": 64}
QUESTION = Request(prompt(100, 20), 150)


def right(share, script=counting):
    """A draft that agrees with `script` on that share of the positions."""
    return lambda tokens: script(tokens) + (random.Random(len(tokens)).random() >= share)


@pytest.fixture(scope="module")
def pair(make_engine, tokenizer):
    def pair(draft_script, max_drafts, script=counting, vocab_size=None, target=(), **capacity):
        draft = make_engine(draft_script, **SIZES | capacity).backend
        draft._vocab_size = vocab_size or tokenizer.size
        model = DraftModel(draft, draft._vocab_size)
        harness = make_engine(script, max_drafts, draft=model, **SIZES | dict(target))
        harness.draft, harness.stats = draft, []
        harness.engine.on_step = harness.stats.append
        return harness

    return pair


def run_checked(harness, *waves, script=counting):
    """Returns how many drafts were verified, and how many were accepted."""
    requests = [request for wave in waves for request in wave]
    for request, updates in zip(requests, harness.run(*waves), strict=True):
        assert ids(updates) == continuation(script, request.prompt, request.max_new_tokens)
    return sum(s.drafts for s in harness.stats), sum(s.accepted_drafts for s in harness.stats)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    waves=st.lists(st.lists(_requests, min_size=1, max_size=5), min_size=1, max_size=3),
    script=st.sampled_from([counting, repetitive]),
    share=st.sampled_from([0.6, 1]),
    max_drafts=st.sampled_from([3, None]),
    target_tokens=st.sampled_from([112, 512]),
    run_ahead=st.sampled_from([None, False, True]),
    slots=st.integers(1, 4),
    spare_slots=st.sampled_from([0, 8]),
    page_tokens=st.sampled_from([1, 4, 16]),
    sequence_tokens=st.sampled_from([24, 64, 112]),
    total_tokens=st.sampled_from([112, 256]),
    step_tokens=st.sampled_from([2, 32]),
    step_outputs=st.sampled_from([1, 8]),
)
def test_any_mix_gives_each_request_its_own_tokens(
    pair, waves, script, share, max_drafts, target_tokens, **capacity
):
    target = {"slots": 4, "sequence_tokens": 112, "total_tokens": target_tokens}
    harness = pair(right(share, script), max_drafts, script, target=target, **capacity)
    drafts, accepted = run_checked(harness, *waves, script=script)
    repeats = any(len(set(r.prompt)) < len(r.prompt) for wave in waves for r in wave)
    if share == 1 and script is counting and not repeats:  # Wrong KV would give other drafts.
        assert accepted == drafts


@pytest.mark.parametrize("output_kind", ["stream", "lockstep"])
def test_a_fixed_number_of_drafts_is_sent_in_every_step(pair, output_kind):
    harness = pair(counting, 3)
    run_checked(harness, [Request(prompt(100, 20), 20, output_kind=output_kind)])
    assert harness.backend.steps == [[23], [4], [4], [4], [4]]


def test_by_default_a_lock_step_client_gets_no_drafts(pair):
    harness = pair(counting, None)
    run_checked(harness, [Request(prompt(100, 20), 20, output_kind="lockstep")])
    assert harness.draft.steps == []


def test_a_request_with_a_grammar_gets_no_drafts(pair, tokenizer):
    anything = SimpleNamespace(allowed=lambda: b"\xff" * (tokenizer.size // 8), accept=id)
    harness = pair(counting, 3)
    assert run_checked(harness, [Request(prompt(100, 20), 9, constraint=anything)]) == (0, 0)


def test_the_draft_samples_with_the_requests_own_noise(pair, make_engine, tokenizer):
    script = noisy(tokenizer.size)
    sampling = Sampling(temperature=1.0, top_p=0.9, presence_penalty=0.5, seed=7)
    request, harness = Request(prompt(100, 20), 24, sampling), pair(script, 3, script)
    assert ids(*harness.run([request])) == ids(*make_engine(script).run([request]))
    assert [step.accepted_drafts for step in harness.stats] == [3] * 6


def test_a_confident_ngram_match_spares_the_draft_model(pair):
    def copying(tokens):
        return tokens[-20]

    harness = pair(copying, 3, copying)
    drafts, accepted = run_checked(harness, [Request(prompt(100, 20) * 2, 40)], script=copying)
    assert (drafts, accepted, harness.draft.steps) == (30, 30, [])


def test_the_next_turn_and_a_shared_prefix_are_not_prefilled_again(pair):
    first = Request(prompt(100, 200), 8)
    turn = Request([*first.prompt, *continuation(counting, first.prompt, 8), 7, 8], 8)
    harness = pair(counting, 3)
    run_checked(harness, [first, first], [turn], [Request([*first.prompt[:150], 9], 8)])
    assert computed(harness.draft) < 240


def test_a_cancelled_request_frees_its_slot_in_the_draft_model(pair):
    harness = pair(counting, 3, slots=1)

    async def cancel_then_ask():
        async with harness.engine.running():
            updates = asyncio.Queue()
            held = Request(prompt(100, 20), 99, output_kind="lockstep")
            generations = harness.engine.submit([held], updates.put_nowait)
            await updates.get()
            harness.engine.cancel(generations)
            await harness.collect([Request(prompt(500, 20), 20)])

    asyncio.run(cancel_then_ask())
    assert harness.backend.steps[-4:-1] == [[4]] * 3


def test_tokens_that_the_draft_lacks_are_kept_from_it(pair):
    def small(tokens):
        assert max(tokens) < 500
        return 5

    request = Request(prompt(490, 20), 9, Sampling(logit_bias={7: 1.0, 900: 1.0}))
    assert run_checked(pair(small, 3, vocab_size=500), [request])[0] > 0


def test_tokens_that_the_target_lacks_are_not_sent(pair, tokenizer):
    harness = pair(lambda _: tokenizer.size + 1, 3, vocab_size=tokenizer.size + 64)
    assert run_checked(harness, [Request(prompt(100, 20), 9)]) == (0, 0)


def test_a_draft_with_no_finite_logits_does_not_fail_the_request(pair, tokenizer):
    harness = pair(lambda _: np.full(tokenizer.size, np.nan, np.float32), 3)
    assert run_checked(harness, [Request(prompt(100, 20), 9)]) == (0, 0)
    assert len(harness.draft.steps) == 2  # Its prefill, and one draw.


@pytest.fixture
def speedup(pair, monkeypatch):
    """Against steps without drafts, on a CPU where three tokens cost as much as one."""

    def cost(tokens):
        return 0.1 + 0.025 * max(0, tokens - 3)

    def speedup(draft_script, *waves, draft_cost=lambda tokens: 0.09 * cost(tokens)):
        clock = SimpleNamespace(now=0.0, monotonic=time.monotonic)
        clock.perf_counter = lambda: clock.now
        monkeypatch.setattr(core, "time", clock)
        monkeypatch.setattr(draft_runner, "time", clock)

        def charge(backend, cost):
            def costly(chunks, step=backend.step):
                clock.now += cost(sum(len(chunk.tokens) for chunk in chunks))
                return step(chunks)

            backend.step = costly

        harness = speedup.harness = pair(draft_script, None)
        charge(harness.backend, cost)
        charge(harness.draft, draft_cost)
        run_checked(harness, *waves)
        prefill = sum(step.total_seconds for step in harness.stats if step.prefill)
        plain = sum(cost(len(wave)) * (wave[0].max_new_tokens - 1) for wave in waves)
        return plain / (clock.now - prefill)

    return speedup


@pytest.mark.parametrize(("share", "least"), [(0.9, 2.0), (0.65, 1.6), (0.3, 1.05), (0, 0.94)])
def test_the_gain_follows_the_acceptance_rate(speedup, share, least):
    assert speedup(right(share), [QUESTION], [Request(prompt(300, 20), 150)]) > least


def test_a_draft_as_slow_as_the_target_only_probes(speedup):
    assert speedup(counting, [Request(prompt(100, 20), 400)], draft_cost=lambda _: 0.11) > 0.94


def test_a_large_batch_soon_stops_drafting(speedup):
    assert speedup(right(0.65), [Request(prompt(100 * n, 3), 80) for n in range(1, 17)]) > 0.94
    assert sum(step.drafts for step in speedup.harness.stats[20:]) <= 16  # Probes.


def test_a_long_prompt_is_not_prefilled_for_a_short_answer(speedup):
    assert speedup(counting, [QUESTION], [Request(prompt(1000, 3000), 40)]) > 1
    assert computed(speedup.harness.draft) < 300


def test_a_probe_finds_that_the_draft_has_become_good(speedup):
    def improving(tokens):
        return counting(tokens) + (tokens[0] == 100)

    later = [[Request(prompt(200 * n, 10), 100)] for n in range(1, 4)]
    speedup(improving, [QUESTION], *later)
    assert sum(step.accepted_drafts for step in speedup.harness.stats[-10:]) > 20


def test_a_proposal_stops_at_a_token_that_the_draft_doubts(speedup, tokenizer):
    def doubting(tokens):
        """Sure and right, but for every third token."""
        logits = np.zeros(tokenizer.size, np.float32)
        logits[counting(tokens) + (len(tokens) % 3 == 0)] = 50 if len(tokens) % 3 else 1
        return logits

    speedup(doubting, [QUESTION])
    late = speedup.harness.stats[-15:-2]
    assert [(step.drafts, step.accepted_drafts) for step in late].count((2, 2)) >= 10
