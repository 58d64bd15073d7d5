"""Slots, KV and prefill are divided fairly between requests, and no request starves."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arriero.engine import scheduler
from tests.engine.stepper import Stepper
from tests.engine.test_scheduling import prompt

SHORT = prompt(7000, 10)


def first_token(stepper, tokens=SHORT, **options):
    job = stepper.add(tokens, **options)
    return stepper.steps_until(lambda: job.generated)


@pytest.mark.parametrize(
    "shortage",
    [
        {"slots": 4},
        {"slots": 32, "total_tokens": 4 * 60, "sequence_tokens": 60},
        {"slots": 32, "step_outputs": 4},
        {"slots": 32, "step_tokens": 16, "step_outputs": 32},
    ],
    ids=["slots", "kv", "outputs", "tokens"],
)
def test_many_choices_get_one_requests_share(shortage):
    stepper = Stepper(**shortage)
    large = stepper.add(prompt(100, 20), 40, n=24)
    stepper.step(5)
    assert first_token(stepper) <= 2
    short = stepper.add(prompt(8000, 4), 5)
    assert stepper.steps_until(lambda: short.done) == 5
    stepper.finish(large)


def test_two_requests_with_many_choices_split_the_slots():
    stepper = Stepper(slots=8)
    first = stepper.add(prompt(100, 4), 50, n=16)
    stepper.step(3)
    second = stepper.add(prompt(200, 4), 50, n=16)
    stepper.step(3)
    assert len(first.group.running) == len(second.group.running) == 4
    stepper.finish(first, second)
    assert stepper.scheduler.preemptions == 4


def test_a_request_keeps_its_last_slot():
    stepper = Stepper(slots=2)
    running = [stepper.add(prompt(100 * n, 4), 20) for n in (1, 2)]
    stepper.step()
    stepper.finish(*running, stepper.add(SHORT))
    assert stepper.scheduler.preemptions == 0


def test_choices_that_fit_only_one_at_a_time_take_turns_with_others():
    stepper = Stepper(total_tokens=100, sequence_tokens=100)
    large = stepper.add(prompt(100, 60), 10, n=20)
    stepper.step(3)
    assert first_token(stepper, prompt(900, 60)) < 15
    stepper.finish(large)


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize("length", [3000, 4095], ids=["spare kv", "the whole cache"])
def test_a_short_prompt_passes_a_long_one(length, lockstep):
    stepper = Stepper()
    long = stepper.add(prompt(100, length), lockstep=lockstep)
    stepper.step(3)
    assert first_token(stepper) == 1
    stepper.finish(long)
    assert stepper.computed == length + len(SHORT)


def test_a_long_prefill_inherits_the_priority_of_a_short_prompt_that_waits_for_its_prefix():
    stepper = Stepper()
    longs = [stepper.add(prompt(100, 1000)), stepper.add(prompt(2000, 1500))]
    stepper.step(3)
    assert first_token(stepper, [*prompt(2000, 12), 5]) == 2
    stepper.finish(*longs)
    assert stepper.computed == 1000 + 1500 + 1


def test_a_stream_of_short_prompts_leaves_a_long_one_half_of_each_step():
    stepper, starts = Stepper(slots=8), itertools.count(5000)
    long = stepper.add(prompt(100, 1600))
    for _ in range(1600 // 16):
        for _ in range(4):
            stepper.add(prompt(next(starts), 10))
        stepper.step()
    assert long.done


def test_tiny_prompts_do_not_starve_a_middling_one_behind_a_long_one():
    stepper, starts = Stepper(slots=16), itertools.count(5000)
    long, middling = stepper.add(prompt(100, 3000)), stepper.add(prompt(4000, 40))
    for _ in range(25):
        for _ in range(4):
            stepper.add(prompt(next(starts), 4))
        stepper.step()
    assert (middling.done, long.done) == (True, False)


def test_a_short_prompt_passes_many_long_ones_however_long_they_have_waited():
    stepper = Stepper(slots=16, total_tokens=16384)
    longs = [stepper.add(prompt(100 * n, 1000)) for n in range(1, 13)]
    for number in range(8):
        stepper.step(20)
        assert first_token(stepper, prompt(7000 + number, 10)) <= 2
    stepper.finish(*longs)


def test_short_requests_overtake_one_that_waits_for_kv_but_not_for_ever():
    stepper, starts = Stepper(total_tokens=1000, sequence_tokens=1000), itertools.count(5000)
    stepper.add(prompt(100, 10), 40)
    stepper.step()
    long = stepper.add(prompt(200, 990))
    assert first_token(stepper) == 1
    for _ in range(60):  # Each outlasts the next arrivals, so the cache would never be empty.
        stepper.add(prompt(next(starts), 10), 12)
        stepper.step(5)
    assert long.done


def test_a_lower_priority_value_goes_first_and_ties_go_by_arrival():
    stepper, order = Stepper(slots=1), []
    jobs = [stepper.add(prompt(100 * n, 4), priority=p) for n, p in enumerate([0, 5, -1, 0])]
    for _ in jobs:
        stepper.step()
        order += [n for n, job in enumerate(jobs) if job.done and n not in order]
    assert order == [2, 0, 3, 1]


@pytest.mark.parametrize("shortage", [{"slots": 1}, {"total_tokens": 105, "sequence_tokens": 105}])
def test_a_higher_priority_preempts_a_running_request(shortage):
    stepper = Stepper(**shortage)
    normal = stepper.add(prompt(100, 50), 50)
    stepper.step(5)
    later = stepper.add(prompt(300, 10), priority=1)
    assert first_token(stepper, priority=-1) == 1
    stepper.steps_until(lambda: later.done)
    assert normal.done
    normal.check()


def test_a_full_cache_preempts_by_priority_before_age():
    stepper = Stepper(total_tokens=600, sequence_tokens=600)
    older, urgent = stepper.add([1], 400), stepper.add([2], 400, priority=-1)
    stepper.finish(urgent)
    assert stepper.scheduler.preemptions == 1
    assert older.generated < 310
    stepper.finish(older)


@pytest.mark.parametrize("shortage", [{"slots": 1}, {"total_tokens": 105, "sequence_tokens": 105}])
def test_a_client_that_has_stopped_reading_is_preempted_and_resumes_later(shortage):
    stepper = Stepper(**shortage)
    unread = stepper.add(prompt(100, 50), 50, priority=-1)
    stepper.step(5)
    stepper.pause(unread)
    assert first_token(stepper) == 1
    generated = unread.generated
    stepper.step(5)
    assert unread.generated == generated
    stepper.pause(unread, False)
    stepper.finish(unread)


def test_a_lockstep_client_keeps_its_slots_between_calls_but_not_once_it_stalls(monkeypatch):
    stepper = Stepper(slots=1)
    monkeypatch.setattr(scheduler, "STALLED_SECONDS", 3600)
    routed = stepper.add(prompt(100, 10), 3, lockstep=True)
    stepper.step()
    other_request = stepper.add(SHORT, 20, priority=-1)
    stepper.step(5)
    assert not other_request.generated
    monkeypatch.setattr(scheduler, "STALLED_SECONDS", -1)
    assert stepper.steps_until(lambda: other_request.generated) == 1
    for generated in (2, 3):
        stepper.pause(routed, False)
        stepper.step()
        assert routed.generated == generated
    stepper.finish(routed, other_request)


@pytest.mark.parametrize(
    "requests",
    [
        [(prompt(1000, 2000), 1, -1)],
        [(prompt(1000, 2000), 1, -1), (prompt(100, 500), 1, 0)],
        [([n], 100, -1) for n in range(8)],
    ],
    ids=["a prompt", "and one with its prefix", "decodes"],
)
def test_no_priority_keeps_a_lockstep_client_out_of_the_steps(requests):
    stepper = Stepper(slots=16, step_outputs=4)
    others = [stepper.add(tokens, count, priority=p) for tokens, count, p in requests]
    stepper.step(5)
    routed = stepper.add(prompt(100, 32), 2, lockstep=True)
    assert stepper.steps_until(lambda: routed.generated) <= 2
    stepper.pause(routed, False)
    assert stepper.steps_until(lambda: routed.done) == 1
    stepper.finish(routed, *others)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(scheduler, "time", clock)
    return clock


def test_a_lockstep_client_that_calls_after_a_slow_step_has_not_stalled(clock):
    stepper = Stepper(slots=2)
    first, other_request = stepper.add(prompt(100, 10), 3, lockstep=True), stepper.add(SHORT, 20)
    stepper.step(2)
    clock.now += 2 * scheduler.STALLED_SECONDS
    second = stepper.add(prompt(200, 10), 3, lockstep=True)
    stepper.step()
    assert stepper.scheduler.running == first.sequences + second.sequences
    assert stepper.scheduler.waiting == {*other_request.sequences}


@pytest.mark.usefixtures("clock")
def test_a_request_that_cannot_fit_beside_a_lockstep_client_holds_up_no_other():
    stepper = Stepper(total_tokens=1000, sequence_tokens=1000)
    routed = stepper.add(prompt(100, 300), 2, lockstep=True)
    stepper.steps_until(lambda: routed.generated)
    long = stepper.add(prompt(1000, 800))
    for n in range(50):
        short = stepper.add(prompt(5000 + n, 30))
        stepper.step()
        assert short.done
    stepper.pause(routed, False)
    stepper.finish(routed, long)


_job = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda stem, tail: prompt(100, stem) + tail,
            st.sampled_from([0, 9, 32, 70]),
            st.lists(st.integers(1, 2), min_size=1, max_size=20),
        ),
        "count": st.integers(1, 20),
        "n": st.sampled_from([1, 1, 5]),
        "priority": st.sampled_from([0, 0, 0, 1]),
        "salt": st.sampled_from(["", "", "", "other"]),
    }
)


@pytest.mark.slow
@settings(max_examples=80)
@given(
    events=st.lists(st.tuples(_job, st.integers(0, 12), st.integers(0, 20)), min_size=4),
    slots=st.integers(1, 6),
    spare_slots=st.sampled_from([0, 8]),
    total_tokens=st.sampled_from([112, 176, 512]),
    page_tokens=st.sampled_from([1, 4, 16]),
    step_tokens=st.sampled_from([8, 64]),
)
def test_shared_pages_are_counted_exactly_once_in_any_order_of_events(events, **sizes):
    stepper, jobs = Stepper(paged=True, sequence_tokens=112, **sizes), []
    kv_cache, pages = stepper.scheduler.kv_cache, stepper.backend._pages
    for job, steps, paused in events:
        jobs.append(stepper.add(**job))
        if paused < len(jobs):
            stepper.pause(jobs[paused], not jobs[paused].sequences[0].paused)
        for _ in range(steps):
            stepper.step()
            running = [pages.of_slot[s.slot] for s in stepper.scheduler.running]
            held = set(itertools.chain(*running))
            cached = set(itertools.chain(*pages.of_slot)) - held
            assert kv_cache.cached_tokens == len(cached) * pages.page_tokens
            overlap = sum(map(len, running)) - len(held)
            assert kv_cache.running_overlap == overlap * pages.page_tokens
    for job in jobs:
        stepper.pause(job, False)
    stepper.finish(*jobs)


def test_conversations_that_share_a_prefix_fit_where_it_fits_once():
    stepper = Stepper(paged=True, slots=8, spare_slots=32, page_tokens=16, total_tokens=4096)
    system = prompt(100, 2000)
    firsts = [stepper.add([*system, *prompt(5000 + 100 * n, 8)], 8) for n in range(32)]
    stepper.steps_until(lambda: len(stepper.scheduler.running) == 8, max_steps=70)
    stepper.finish(*firsts)
    stepper.finish(*[stepper.add([*job.sequences[0].tokens, 5]) for job in firsts])
    assert stepper.computed == 2000 + 32 * (8 + 8 + 1)
    assert stepper.scheduler.preemptions == 0


@pytest.mark.parametrize("where", [{}, {"slots": 1, "host_tokens": 4096}], ids=["cache", "host"])
def test_only_requests_with_the_same_salt_share_a_prefix(where):
    stepper = Stepper(**where)
    for _ in range(2):
        stepper.finish(*[stepper.add(prompt(100, 100), salt=salt) for salt in ("", "a", "b")])
    assert stepper.computed == 3 * 100 + 3
