"""Recurrent states and the pool for windows, under any calls that the contract allows."""

import random

import pytest

from arriero.backends.contract import Capacity, Chunk, Description, Sampling
from arriero.backends.paged.backend import PagedBackend
from arriero.backends.paged.layout import Shapes, step_packing, windowed
from arriero.backends.paged.trial_steps import largest_step, warm_up_step
from tests.support.paged import ScriptedRunner

SEEDS = 40


def script(tokens):
    return hash(tuple(tokens)) % 1000


def paged(capacity, run_ahead=False, packed=False):
    shapes = Shapes(capacity, packed_tables=packed)
    runner = ScriptedRunner(script, shapes)
    return PagedBackend(runner, shapes, Description("paged", "cpu", "F32"), 1000, run_ahead), runner


def compute(backend, slot, tokens, start=0):
    for at in range(start, len(tokens), backend.capacity.step_tokens):
        end = min(len(tokens), at + backend.capacity.step_tokens)
        backend.step([Chunk(slot, tokens, at, end, len(tokens), Sampling())])


class Caller:
    """Makes random calls. The runner checks that each step finds its windows and its states."""

    def __init__(self, backend, rng):
        self.backend, self.capacity, self.rng = backend, backend.capacity, rng
        self.held = [0] * self.capacity.all_slots
        self.histories = [[] for _ in self.held]
        self.slots = []

    def step(self):
        capacity, rng = self.capacity, self.rng
        if not self.slots or rng.random() < 0.3:
            self.slots = rng.sample(range(capacity.all_slots), rng.randint(1, capacity.slots))
        chunks, spare = [], capacity.step_tokens - len(self.slots)
        for slot in self.slots:
            if self.held[slot] + 2 * capacity.step_tokens > capacity.sequence_tokens:
                self.truncate(slot, 0)
            history, start = self.histories[slot], self.held[slot]
            if len(history) == start or rng.random() < 0.1:
                history += [rng.randrange(1000) for _ in range(rng.choice([1, 2, 3, 20]))]
                del history[start + capacity.step_tokens :]
            end = min(len(history), start + 1 + spare)
            end -= end > start + 1 and rng.random() < 0.5
            spare -= end - start - 1
            chunk = Chunk(slot, history, start, end, 1, Sampling(), end == len(history))
            if chunk.draw and not capacity.recurrent and rng.random() < 0.1:
                chunk.drafts = [1000] * rng.randint(0, spare)
                spare -= len(chunk.drafts)
            chunks.append(chunk)
        for chunk, result in zip(chunks, self.backend.step(chunks), strict=True):
            self.held[chunk.slot] = chunk.end
            if chunk.drafts:
                assert self.backend.truncate(chunk.slot, chunk.end) == chunk.end
            if chunk.draw:
                assert result.drawn[0].token == script(chunk.history)
                chunk.history.append(result.drawn[0].token)

    def share(self):
        source, target = self.rng.sample(range(len(self.held)), 2)
        whole, page = self.held[source], self.capacity.page_tokens
        length = self.rng.choice([whole, self.rng.randint(0, whole)])
        self.truncate(target, 0)
        got = self.held[target] = self.backend.share(source, target, length)
        self.histories[target] = self.histories[source][:got]
        if self.capacity.recurrent:
            assert got == (whole if length == whole and not whole % page else 0)
        else:
            assert got == length - length % page or (got == 0 and length < whole)

    def truncate(self, slot=None, length=None):
        if slot is None:
            slot = self.rng.randrange(len(self.held))
            length = self.rng.randint(0, self.held[slot])
        got = self.backend.truncate(slot, length)
        if length == self.held[slot]:
            assert got == length
        else:
            assert got in ([0] if self.capacity.recurrent else [0, length, length - length % 4])
        self.held[slot] = got
        del self.histories[slot][got:]


@pytest.mark.parametrize("recurrent", [False, True], ids=["windows", "states"])
def test_any_calls_find_their_windows_and_states(recurrent):
    for rng in map(random.Random, range(SEEDS)):
        slots, spare = rng.randint(1, 4), rng.randint(1, 3)
        capacity = Capacity(
            *(slots, 96, 96 * (slots + spare), 12, 12, rng.choice([1, 4])),
            spare_slots=spare,
            recurrent=recurrent,
            window_tokens=rng.choice([1, 2, 6, 8, 9, *[0] * 5 * recurrent]),
        )
        caller = Caller(paged(capacity, rng.random() < 0.5, rng.random() < 0.5)[0], rng)
        for call in rng.choices([caller.step, caller.share, caller.truncate], [12, 3, 1], k=120):
            call()


def test_the_pool_for_windows_holds_the_worst_step():
    """Each slot's window starts at a page's end, and each chunk crosses into another page."""
    capacity = Capacity(4, 64, 512, 8, 8, 4, spare_slots=2, window_tokens=6)
    backend, _ = paged(capacity)
    histories = [list(range(100 * slot, 100 * slot + 33)) for slot in range(6)]
    for slot, history in enumerate(histories):
        compute(backend, slot, history[:31])
    backend.step([Chunk(slot, histories[slot], 31, 33, 33, Sampling()) for slot in range(4)])
    assert Shapes(capacity).window_pages - 1 == 6 * 3 + 4 + 2


def test_pages_behind_a_window_go_only_when_needed_and_the_oldest_first():
    capacity = Capacity(2, 256, 512, 8, 8, 4, 0, 1, window_tokens=8, window_cache_tokens=100)
    backend, _ = paged(capacity)
    compute(backend, 0, list(range(96)))
    assert backend.share(0, 2, 8) == 8
    backend.release(2)
    compute(backend, 1, list(range(100, 140)))  # It takes nine pages: those of tokens 8 to 43.
    for length, expected in ((8, 8), (12, 0), (48, 0), (52, 52), (96, 96)):
        assert backend.share(0, 2, length) == expected
        backend.release(2)


def test_the_last_holder_of_a_state_waits_for_those_that_copy_it():
    backend, runner = paged(Capacity(2, 16, 32, 8, 8, 4, recurrent=True), run_ahead=True)
    compute(backend, 0, [1, 2, 3, 4])
    assert backend.share(0, 1, 4) == 4
    histories = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 6]]
    results = backend.step([Chunk(n, histories[n], 4, 5, 1, Sampling(), True) for n in (0, 1)])
    assert [result.drawn[0].token for result in results] == list(map(script, histories))
    assert runner.events[2:] == ["launch", "launch", "fetch", "fetch"]
    assert not backend.capacity.runs_ahead


@pytest.mark.parametrize("packed", [False, True])
def test_trial_steps_touch_only_scratch_pages_and_rows(packed):
    capacity = Capacity(4, 64, 0, 32, 8, 4, recurrent=True, window_tokens=8)
    shapes = Shapes(capacity, packed_tables=packed)
    assert shapes.window_pages == 1
    for bucket, step in ((8, warm_up_step(shapes, 8)), largest_step(shapes, 16)[:2]):
        parts = windowed(step_packing(shapes, bucket).parts(step))
        for name in ("pages", "page_table", "state_sources", "state_targets"):
            assert not parts[name].any()
        assert not packed or parts["table_starts"][1] > parts["table_starts"][0]
