"""Splitting a llama.cpp step into several calls: when it happens, and that results are equal."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arriero.backends.contract import Chunk, Sampling
from arriero.backends.llamacpp import backend as module
from arriero.backends.llamacpp.batching import split_step
from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import TOKENS, make_tiny
from tests.support.plans import load_llamacpp


@given(st.lists(st.sampled_from([1, 1, 2, 20, 21, 70]), min_size=1, max_size=80))
def test_each_call_is_even_or_small(sizes):
    calls = split_step(sizes, [10**6] * len(sizes), 1000)
    assert sorted(number for call in calls for number in call) == list(range(len(sizes)))
    for own in ([sizes[number] for number in call] for call in calls):
        assert len(set(own)) == 1 or sum(own) < 64


@pytest.mark.parametrize(("cells", "calls"), [(30, [[0, 1, 2]]), (3000, [[2], [0, 1]])])
def test_decodes_get_a_call_of_their_own_only_if_they_are_long(cells, calls):
    assert split_step([1, 1, 62], [cells, cells, 62], 4000) == calls


def test_results_come_in_the_order_of_the_chunks(tmp_path, monkeypatch):
    cache, sizes = Cache(tmp_path / "cache"), RequestedLimits(256, kv_cache_tokens=512, slots=4)
    checkpoint = open_checkpoint(str(make_tiny(tmp_path / "model")), cache)
    backend = load_llamacpp(checkpoint, cache, LlamaCppSettings(1, 1), sizes, "F32").backend
    chunks = [
        Chunk(slot, TOKENS[slot:][:n], 0, n, n, Sampling(logprobs="raw"), True, scored=range(2))
        for slot, n in enumerate([5, 70, 5, 30])
    ]
    logprobs = []
    for calls in ([[0, 1, 2, 3]], [[1], [3, 0, 2]]):
        monkeypatch.setattr(module, "split_step", lambda *_, calls=calls: calls)
        logprobs.append([c.logprob for r in backend.step(chunks) for c in (*r.scored, *r.drawn)])
        for slot in range(4):
            backend.release(slot)
    backend.close()
    assert logprobs[1] == pytest.approx(logprobs[0], abs=0.02)
