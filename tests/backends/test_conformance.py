"""The behaviour that the engine relies on. The `backend` fixture runs it on every backend."""

import contextlib
import dataclasses
import functools

import numpy as np
import pytest

from arriero.backends.contract import Capacity, Chunk, Sampling, supports_host_cache
from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.backends.scripted import ContractError, ScriptedBackend
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.planning.options import RequestedLimits
from tests.support.attention_kinds import load_windowed
from tests.support.hybrid_checkpoint import load_hybrid
from tests.support.hybrid_gguf import load_for_conformance
from tests.support.jax_backend import load_jax
from tests.support.native_backend import load_native
from tests.support.plans import load_llamacpp
from tests.support.scripted import noisy, text_tools
from tests.support.torch_backend import ON_XLA, TORCH, load_torch

VOCABULARY = 49152
OTHERS = ["scripted", "scripted in pages", "native", "llamacpp", "jax"]
GREEDY = Sampling(logprobs="raw", top_logprobs=3)
STORY = (
    "The mule driver counted his animals at dawn: one, two, three, four, five, six, seven. "
    "The mule driver counted his animals at dusk: one, two, three,"
)
TINY_VOCABULARY = 256


def scripted(**fields):
    capacity = Capacity(4, 256, 256, 128, 64, 8, host_tokens=256, spare_slots=2, **fields)
    return lambda folder, sizes: ScriptedBackend(noisy(VOCABULARY), VOCABULARY, capacity)


TINY = {
    "scripted, recurrent": scripted(recurrent=True),
    "scripted, windowed": scripted(window_tokens=8),
    "llamacpp, recurrent hybrid": functools.partial(load_for_conformance, "qwen35"),
    "llamacpp, only recurrent": functools.partial(load_for_conformance, "mamba2"),
    "llamacpp, windowed": functools.partial(load_for_conformance, "gemma3"),
    "torch, recurrent": load_hybrid,
    "torch, windowed with sinks": load_windowed,
}
"""Models with a state or a window, of at least `TINY_VOCABULARY`: `load(folder, sizes)`."""


@pytest.fixture(scope="module", params=[TORCH] if ON_XLA else [*OTHERS, TORCH, *TINY])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def loaded(kind, smollm, cache_dir, tmp_path_factory):
    sizes = RequestedLimits(context_tokens=256, kv_cache_tokens=256, slots=4, step_tokens=128)
    if kind in TINY:
        backend = TINY[kind](tmp_path_factory.mktemp("tiny"), sizes)
        assert backend.capacity.recurrent == ("recurrent" in kind)
        assert backend.capacity.window_tokens or "windowed" not in kind
    elif kind == "llamacpp":
        cache = Cache(cache_dir)
        checkpoint = open_checkpoint(str(smollm), cache)
        backend = load_llamacpp(checkpoint, cache, LlamaCppSettings(1, 1), sizes, "F16").backend
    elif kind == "native":
        backend = load_native(smollm, sizes=sizes, threads=2)
    elif kind == "jax":
        backend = load_jax(smollm, sizes=sizes, run_ahead=True, tries_largest=True)
    elif kind == TORCH:
        backend = load_torch(smollm, sizes=sizes, run_ahead=True)
    else:
        page = 8 if "pages" in kind else 1
        capacity = Capacity(4, 256, 256, 128, 64, page, host_tokens=256)
        backend = ScriptedBackend(noisy(VOCABULARY), VOCABULARY, capacity)
    yield backend
    backend.close()


@pytest.fixture
def backend(loaded):
    yield loaded
    for slot in range(loaded.capacity.all_slots):
        loaded.release(slot)


@pytest.fixture(scope="module")
def story(smollm, kind):
    tokens = text_tools(smollm)[0].encode(STORY)
    return [token % TINY_VOCABULARY for token in tokens] if kind in TINY else tokens


def chunk(slot, history, start=0, end=None, sampling=GREEDY, **fields):
    end = len(history) if end is None else end
    return Chunk(slot, history, start, end, len(history), sampling, end == len(history), **fields)


def draw(backend, *args, **fields):
    return backend.step([chunk(*args, **fields)])[0].drawn[0]


def alone(backend, history, **fields):
    """Samples after `history` with no other sequence, in the last slot, and then empties it."""
    slot = backend.capacity.all_slots - 1
    choice = draw(backend, slot, history, **fields)
    backend.release(slot)
    return choice


def assert_same(first, second):
    assert first.token == second.token
    assert [p for _, p in first.top] == pytest.approx([p for _, p in second.top], abs=0.05)


def assert_kept(backend, kept, length):
    """What `share` and `truncate` may give for a part of a slot."""
    capacity = backend.capacity
    if capacity.recurrent:
        assert kept == 0
    elif kept or not capacity.window_tokens:
        assert length - capacity.page_tokens < kept <= length


def attempt(backend, call, *args):
    """The scripted backend raises at a cut of a state, to catch the engine, and others give 0."""
    with contextlib.suppress(*[ContractError] * backend.capacity.recurrent):
        return call(*args)
    backend.release(args[-2])
    return 0


def test_a_draw_reports_the_likeliest_tokens_best_first(backend, story):
    choice = alone(backend, story)
    assert choice.top[0] == (choice.token, choice.logprob)
    assert 0 >= choice.top[0][1] >= choice.top[1][1] >= choice.top[2][1]


def test_chunks_equal_the_whole(backend, story):
    [first] = backend.step([chunk(0, story, 0, 7)])
    backend.step([chunk(0, story, 7, 8)])
    assert first.drawn == []
    assert_same(draw(backend, 0, story, 8), alone(backend, story))


def test_batch_mates_do_not_see_each_other(backend, story):
    histories = [story, story[:9], story[5:]]
    backend.step([chunk(2, histories[2], 0, len(histories[2]) - 1)])
    results = backend.step(
        [chunk(2, histories[2], len(histories[2]) - 1), chunk(0, story), chunk(1, histories[1])]
    )
    for result, index in zip(results, (2, 0, 1), strict=True):
        assert_same(result.drawn[0], alone(backend, histories[index]))


def test_a_prompt_that_joins_running_decodes_gets_its_own_token(backend, story):
    """A backend that runs ahead computes the prompt, and its last token, before it is asked to."""
    running, newcomer = story[:9], story[12:32]
    running.append(draw(backend, 0, running).token)
    parts = [
        [],
        [chunk(1, newcomer, 0, 11)],
        [chunk(1, newcomer, 11, 19)],
        [chunk(1, newcomer, 19)],
    ]
    for joining in parts:
        decode = Chunk(0, running, len(running) - 1, len(running), 9, GREEDY, draw=True)
        results = backend.step([decode, *joining])
        assert [len(result.drawn) for result in results] == [1, *(c.draw for c in joining)]
        running.append(results[0].drawn[0].token)
    assert_same(results[0].drawn[0], alone(backend, running[:-1]))
    assert_same(results[1].drawn[0], alone(backend, newcomer))


def test_a_shared_prefix_outlives_its_source_and_leaves_it_whole(backend, story):
    other = story[:19] + story[:6]
    backend.step([chunk(0, story, 0, len(story) - 1)])
    shared = attempt(backend, backend.share, 0, 1, 19)
    assert_kept(backend, shared, 19)
    backend.step([chunk(1, other, shared, len(other) - 1)])
    assert_same(draw(backend, 0, story, len(story) - 1), alone(backend, story))
    backend.release(0)
    assert_same(draw(backend, 1, other, len(other) - 1), alone(backend, other))


def test_truncating_forgets_the_end(backend, story):
    other = story[:20] + story[:5]
    draw(backend, 0, story)
    assert backend.truncate(0, len(story)) == len(story)
    kept = attempt(backend, backend.truncate, 0, 20)
    assert_kept(backend, kept, 20)
    assert_same(draw(backend, 0, other, kept), alone(backend, other))


@pytest.mark.parametrize("keeps_source", [True, False])
def test_copies_of_a_whole_slot_go_their_own_ways_in_one_step(backend, story, keeps_source):
    """This is a checkpoint. Without its source, every holder of the state writes at once."""
    spare = backend.capacity.all_slots - 1
    histories = [story[:32] + story[n : 2 * n] for n in (1, 3, 5)]
    backend.step([chunk(0, story, 0, 32)])
    assert [backend.share(*pair, 32) for pair in ((0, spare), (spare, 1), (1, 2))] == [32] * 3
    if not keeps_source:
        backend.release(spare)
    results = backend.step([chunk(n, history, 32) for n, history in enumerate(histories)])
    choices = [result.drawn[0] for result in results]
    if keeps_source:
        backend.release(0)
        assert backend.share(spare, 0, 32) == 32
        backend.release(spare)
        choices.append(draw(backend, 0, story, 32))
    for choice, history in zip(choices, [*histories, story], strict=False):
        assert_same(choice, alone(backend, history))


def test_a_checkpoint_outlasts_any_work_in_other_slots(backend, story):
    spare, other = backend.capacity.all_slots - 2, (story[::-1] * 4)[:96]
    backend.step([chunk(0, story, 0, 32)])
    assert backend.share(0, spare, 32) == 32
    backend.step([chunk(0, story[:32] + other, 32)])
    for slot in (0, 1, 0):
        backend.release(slot)
        backend.step([chunk(slot, other, 0, 80)])
    backend.release(1)
    assert backend.share(spare, 1, 32) == 32
    assert_same(draw(backend, 1, story, 32), alone(backend, story))


def test_host_tokens_come_with_save_and_restore(backend):
    assert supports_host_cache(backend) == bool(backend.capacity.host_tokens)


def test_a_finished_sequence_can_be_kept_and_resumed_in_another_slot(backend, story):
    """It is kept in host memory, or else in a spare slot. Every backend must offer one of them."""
    capacity, other, length = backend.capacity, story[:16] + story[:5], len(story) - 1
    if capacity.recurrent and not capacity.host_tokens:
        length -= length % capacity.page_tokens
    backend.step([chunk(0, story, 0, 16)])
    backend.step([chunk(2, other, backend.share(0, 2, 16), len(other) - 1)])
    backend.step([chunk(0, story, 16, length)])
    if capacity.host_tokens:
        saved, kept = backend.save(0), length
    else:
        assert capacity.spare_slots > 1  # `alone` uses the last one.
        kept = backend.share(0, capacity.slots, length)
    backend.release(0)
    alone(backend, story[::-1])  # Overwrites the KV space that the release freed.
    if capacity.host_tokens:
        assert backend.restore(1, saved)
    else:
        assert backend.share(capacity.slots, 1, kept) == kept > length - capacity.page_tokens
    assert_same(draw(backend, 1, story, kept), alone(backend, story))
    assert_same(draw(backend, 2, other, len(other) - 1), alone(backend, other))


def test_a_real_backend_can_keep_more_sequences_than_it_runs(backend):
    assert backend.capacity.host_tokens or backend.capacity.spare_slots


def test_all_the_capacity_can_be_used_again_and_again(backend, story):
    capacity = backend.capacity
    history = (story * 8)[: capacity.total_tokens // capacity.slots]
    for _ in range(2):
        choices = [draw(backend, slot, history) for slot in range(capacity.slots)]
        assert_same(choices[0], choices[-1])
        for slot in range(capacity.slots):
            backend.release(slot)


def test_scores_are_the_logprobs_that_a_draw_sees(backend, story):
    best = alone(backend, story[:12])
    history = [*story[:12], best.token, story[0]]
    [result] = backend.step([chunk(0, history, scored=range(3, 13))])
    assert [choice.token for choice in result.scored] == history[4:]
    assert result.scored[8].logprob == pytest.approx(best.logprob, abs=0.05)


def test_a_step_may_have_as_many_outputs_as_promised(backend, story):
    outputs = backend.capacity.step_outputs
    [result] = backend.step([chunk(0, (story * 4)[:outputs], scored=range(outputs - 1))])
    assert len(result.scored) + len(result.drawn) == outputs


def test_drafts_are_accepted_up_to_the_first_wrong_one(backend, story):
    if backend.capacity.recurrent:  # It is sent none, and so must not launch a step early either.
        assert not backend.capacity.runs_ahead
        return
    expected = []
    for _ in range(3):
        expected.append(alone(backend, story + expected).token)
    drafts = [*expected[:2], expected[2] + 1, 5]
    [result] = backend.step([chunk(0, story, drafts=drafts)])
    assert [choice.token for choice in result.drawn] == expected
    kept = len(story) + 2
    assert backend.truncate(0, kept) == kept
    assert_same(draw(backend, 0, story + expected, kept), alone(backend, story + expected))


def test_a_mask_is_obeyed(backend, story):
    mask = np.zeros(VOCABULARY, np.uint8)
    ids = [203, 204, 1203, 1204]  # A tiny vocabulary has only the first two.
    mask[ids] = 1
    allowed = np.packbits(mask, bitorder="little").tobytes()
    assert alone(backend, story, allowed=allowed).token in ids


def test_a_draw_follows_its_seed_and_not_its_slot(backend, story):
    seeded = [dataclasses.replace(GREEDY, temperature=3, seed=seed) for seed in range(3)]
    together = backend.step([chunk(n, story[:5], sampling=s) for n, s in enumerate(seeded)])
    tokens = [result.drawn[0].token for result in together]
    assert tokens == [alone(backend, story[:5], sampling=s).token for s in seeded]
    assert len(set(tokens)) > 1
