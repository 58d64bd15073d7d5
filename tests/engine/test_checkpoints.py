"""The prefix cache of a backend with a recurrent state, or with a pool for windows."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arriero.backends.contract import Capacity
from arriero.backends.scripted import ScriptedBackend
from arriero.engine.request import Request
from arriero.engine.spec_decode.draft_runner import DraftModel
from tests.engine.stepper import Stepper
from tests.engine.test_scheduling import computed, ids, prompt, repetitive
from tests.support.scripted import continuation, counting

RECURRENT, WINDOWED = {"recurrent": True}, {"window_tokens": 8}
THINK = [7, 8, 9]  # The end of a prompt, which the next turn does not repeat.
SYSTEM = prompt(100, 320)

either_kind = pytest.mark.parametrize("kind", [RECURRENT, WINDOWED], ids=["state", "window"])


class Chat:
    """Its template drops the end of the last prompt, and renders the answer with other tokens."""

    def __init__(self, first, system=(), verbatim=False):
        self.history, self.verbatim = list(system), verbatim
        self._words = itertools.count(first)

    def ask(self, length=64, answer=40, **fields):
        self.history += itertools.islice(self._words, length)
        request = Request(self.history + THINK, answer, **fields)
        if self.verbatim:
            self.history = request.prompt + continuation(counting, request.prompt, answer)
        else:
            self.history += itertools.islice(self._words, answer)
        return request


@pytest.fixture
def serve(make_engine):
    def serve(requests, **capacity):
        """One at a time. Returns the prompt tokens that each one computed."""
        sizes = {"sequence_tokens": 4096, "total_tokens": 1 << 15, "step_tokens": 256}
        harness = make_engine(**sizes | {"slots": 1, "spare_slots": 2} | capacity)
        results, costs = harness.run(*([request] for request in requests)), []
        for request, updates in zip(requests, results, strict=True):
            assert ids(updates) == continuation(counting, request.prompt, request.max_new_tokens)
            costs.append(len(request.prompt) - updates[-1].finish.cached_tokens)
        if isinstance(harness.backend, ScriptedBackend):  # So `cached_tokens` is true.
            decodes = sum(request.max_new_tokens - 1 for request in requests)
            assert computed(harness.backend) == sum(costs) + decodes
        return costs

    return serve


@either_kind
@pytest.mark.parametrize("page", [1, 16])
def test_a_turn_computes_only_the_last_answer_again(serve, kind, page):
    chat = Chat(1000)
    costs = serve([chat.ask() for _ in range(8)], page_tokens=page, **kind)
    assert max(costs[1:]) < 16 + page + 40 + 64


@either_kind
def test_an_answer_that_is_rendered_verbatim_is_not_computed_again(serve, kind):
    chat = Chat(1000, verbatim=True)
    assert serve([chat.ask() for _ in range(5)], **kind) == [67, 68, 68, 68, 68]


@pytest.mark.parametrize("page", [1, 64])
def test_short_messages_after_verbatim_answers_still_leave_checkpoints(serve, page):
    chat = Chat(1000, verbatim=True)
    requests = [chat.ask(4, 121) for _ in range(8)]
    chat.history[-3] += 1
    assert serve([*requests, chat.ask(4)], page_tokens=page, **RECURRENT)[-1] < 2 * 128 + 16


@either_kind
def test_a_retry_computes_only_the_end_of_its_prompt(serve, kind):
    assert serve([Request(SYSTEM, 20)] * 3, **kind) == [320, 16, 16]


@either_kind
def test_a_system_prompt_gets_a_checkpoint_when_a_second_prompt_has_it(serve, kind):
    first, *others = (Chat(1000 * n, SYSTEM) for n in range(1, 5))
    requests = [first.ask(), *(chat.ask() for chat in others for _ in range(4))]
    costs = serve(requests, spare_slots=3, **kind)
    assert costs[:2] + costs[5::4] == [387, 387, 67, 67]


@either_kind
@pytest.mark.parametrize("verbatim", [False, True])
def test_a_long_conversation_does_not_crowd_out_others(serve, kind, verbatim):
    busy, *idle = (Chat(1000 * n, verbatim=verbatim) for n in (5, 1, 2, 3))
    requests = [chat.ask(400) for chat in idle] + [busy.ask() for _ in range(12)]
    costs = serve(requests + [chat.ask() for chat in idle], spare_slots=5, **kind)
    assert max(costs[3:]) <= 16 + 40 + 67


def test_the_start_of_a_turn_outlasts_its_tool_calls(serve):
    """The template keeps the thoughts between calls, and drops them when the user speaks again."""
    other, chat, requests = Chat(9000), Chat(1000, SYSTEM, verbatim=True), []
    requests.append(other.ask(400))
    for _ in range(3):
        requests.append(chat.ask())
        requests += [chat.ask(mid_turn=True) for _ in range(4)]
        chat.history = requests[-5].prompt[:-3] + prompt(50, 10)
    costs = serve([*requests, other.ask()], spare_slots=4, **RECURRENT)
    assert costs[6::5] == [16 + 10 + 64, 16 + 10 + 64, 16 + 40 + 64]


@either_kind
@pytest.mark.parametrize(
    "shortage", [{}, {"spare_slots": 0}, {"sequence_tokens": 640, "total_tokens": 640}]
)
def test_checkpoints_come_back_from_host_memory(serve, kind, shortage):
    chats = [Chat(1000 * n) for n in range(1, 6)]
    requests = [chat.ask(length) for length in (300, 64, 64) for chat in chats]
    costs = serve(requests, host_tokens=4096, **shortage, **kind)
    if shortage == {"spare_slots": 0}:  # With one slot there is nowhere to make one.
        assert costs == [len(request.prompt) for request in requests]
    else:
        assert costs[5:] == [16 + 40 + 64] * 10


def test_a_saved_state_counts_in_the_host_cache(make_engine):
    harness = make_engine(slots=1, host_tokens=1000, host_state_tokens=400, **RECURRENT)
    harness.run(*([Request(prompt(1000 * n, 50), 1)] for n in range(1, 7)))
    assert harness.engine.stats.host_tokens == 2 * 450


def test_a_part_of_a_slot_serves_while_its_window_is_there(serve):
    requests = [Request(SYSTEM + prompt(1000 * n, 64), 4) for n in (1, 2)]
    paged = {"run_ahead": True, "page_tokens": 16, "step_tokens": 32, **WINDOWED}
    assert serve(requests, window_cache_tokens=512, **paged) == [384, 64]
    requests[0].prompt.extend(prompt(5000, 1000))
    assert serve(requests, window_cache_tokens=512, **paged) == [1384, 384]


@either_kind
@pytest.mark.parametrize("lockstep", [False, True])
def test_prompts_that_arrive_together_compute_their_prefix_once(kind, lockstep):
    stepper = Stepper(spare_slots=2, **kind)
    jobs = [stepper.add(SYSTEM + prompt(1000 * n, 50), lockstep=lockstep) for n in range(1, 7)]
    stepper.finish(*jobs)
    assert stepper.computed == 320 + 6 * 50


@either_kind
def test_the_choices_of_a_request_compute_only_the_end_of_its_prompt(kind):
    stepper = Stepper(spare_slots=2, **kind)
    stepper.finish(stepper.add(SYSTEM, 5, n=9))
    assert stepper.computed <= 304 + 9 * (16 + 4)


@either_kind
def test_a_preempted_sequence_goes_on_from_its_own_slot(kind):
    stepper = Stepper(slots=1, spare_slots=3, page_tokens=16, **kind)
    slow = stepper.add(SYSTEM, 50, priority=1)
    stepper.steps_until(lambda: slow.generated == 25)
    stepper.finish(slow, *[stepper.add(prompt(1000, 100), 2)])
    assert (stepper.scheduler.preemptions, stepper.computed) == (1, 320 + 49 + 101)


def test_a_checkpoint_that_led_to_bad_logits_is_dropped(make_engine, tokenizer):
    outputs = iter([np.full(tokenizer.size, np.nan, np.float32), 5])
    harness = make_engine(lambda _: next(outputs), **RECURRENT)
    bad, good = harness.run([Request(SYSTEM, 1)], [Request(SYSTEM, 1)])
    assert bad[-1].error
    assert good[-1].finish.cached_tokens == 0


@pytest.mark.parametrize("whose", ["target", "draft"])
def test_no_model_with_a_state_takes_part_in_drafting(make_engine, tokenizer, whose):
    capacity = Capacity(4, 512, 2048, 32, 8, recurrent=whose == "draft")
    draft = DraftModel(ScriptedBackend(repetitive, tokenizer.size, capacity), tokenizer.size)
    harness = make_engine(repetitive, 3, draft=draft, recurrent=whose == "target")
    [updates] = harness.run([Request([5], 40)])
    assert ids(updates) == continuation(repetitive, [5], 40)
    assert draft.backend.steps == []


def test_a_draft_model_may_lose_the_window_of_its_prefix(make_engine, tokenizer):
    capacity = Capacity(4, 512, 512, 32, 8, shares_pages=True, **WINDOWED)
    draft = DraftModel(ScriptedBackend(counting, tokenizer.size, capacity), tokenizer.size)
    requests = [Request(SYSTEM + prompt(1000 * n, 20), 30) for n in (1, 2)]
    results = make_engine(repetitive, 3, draft=draft).run(requests)
    for request, updates in zip(requests, results, strict=True):
        assert ids(updates) == continuation(repetitive, request.prompt, 30)
    assert draft.backend.steps


_requests = st.builds(
    lambda stem, tail, **rest: Request(prompt(100, stem) + tail, **rest),
    st.sampled_from([0, 40, 48, 64, 90]),
    st.sampled_from([[1], [2], prompt(10, 20), prompt(10, 50), prompt(20, 50)]),
    max_new_tokens=st.integers(0, 30),
    output_kind=st.sampled_from(["stream", "final_only", "lockstep"]),
    prompt_logprobs=st.sampled_from([False, False, True]),
    priority=st.sampled_from([0, 0, 1, -1]),
    cache_salt=st.sampled_from(["", "", "", "other"]),
    mid_turn=st.booleans(),
)


@settings(max_examples=40)
@given(
    waves=st.lists(st.lists(_requests, min_size=1, max_size=5), min_size=1, max_size=3),
    kind=st.sampled_from([RECURRENT, WINDOWED, RECURRENT | WINDOWED]),
    where=st.sampled_from([{}, {"host_tokens": 300}, {"run_ahead": False}, {"run_ahead": True}]),
    max_drafts=st.sampled_from([0, 3]),
    slots=st.integers(1, 4),
    spare_slots=st.sampled_from([0, 1, 3]),
    total_tokens=st.sampled_from([176, 256, 1024]),
    step_tokens=st.sampled_from([7, 64]),
    page_tokens=st.sampled_from([1, 16]),
)
def test_any_mix_gives_each_request_its_own_tokens(make_engine, waves, kind, where, **options):
    harness = make_engine(repetitive, sequence_tokens=176, **kind, **where, **options)
    requests = [request for wave in waves for request in wave]
    for request, updates in zip(requests, harness.run(*waves), strict=True):
        assert ids(updates) == continuation(repetitive, request.prompt, request.max_new_tokens)
        if request.prompt_logprobs:
            assert [choice.token for choice in updates[0].prompt_logprobs] == request.prompt[1:]
    assert harness.engine.stats.held_tokens == 0


@either_kind
@pytest.mark.parametrize("seed", range(12))
def test_pages_are_counted_exactly_once_in_any_order_of_events(kind, seed):
    rng = random.Random(seed)
    paged = seed % 3 > 0
    stepper = Stepper(
        paged,
        slots=rng.randint(1, 5),
        spare_slots=rng.choice([0, 2, 6]),
        sequence_tokens=320,
        total_tokens=rng.choice([320, 480, 2048]),
        page_tokens=rng.choice([1, 4, 16]),
        step_tokens=rng.choice([16, 64]),
        host_tokens=0 if paged else 1000,
        **kind,
    )
    kv_cache, jobs = stepper.scheduler.kv_cache, [stepper.add(prompt(100, 70))]
    for _ in range(25):
        tokens = rng.choice(rng.choice(jobs).sequences).tokens
        kept = min(200, rng.choice([len(tokens), len(tokens) - 8, rng.randint(0, len(tokens))]))
        tokens = tokens[: max(0, kept)] + prompt(rng.choice([300, 400]), rng.choice([1, 20, 70]))
        jobs.append(stepper.add(tokens, rng.randint(1, 30), rng.choice([1, 3]), rng.randint(0, 1)))
        stepper.pause(rng.choice(jobs), rng.random() < 0.5)
        for _ in range(rng.randint(0, 20)):
            stepper.step()
            if paged:
                pages = stepper.backend._pages
                running = [pages.of_slot[s.slot] for s in stepper.scheduler.running]
                held = set(itertools.chain(*running))
                cached = set(itertools.chain(*pages.of_slot)) - held
                assert kv_cache.cached_tokens == len(cached) * pages.page_tokens
                overlap = sum(map(len, running)) - len(held)
                assert kv_cache.running_overlap == overlap * pages.page_tokens
    for job in jobs:
        stepper.pause(job, False)
    stepper.finish(*jobs)
