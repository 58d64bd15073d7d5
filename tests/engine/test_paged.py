"""The page allocator, the step layout and running ahead, under the real scheduler."""

from hypothesis import given, settings
from hypothesis import strategies as st

from arriero.engine.request import Request
from tests.engine.test_scheduling import _requests, ids, prompt, repetitive
from tests.support.scripted import continuation, counting


@settings(max_examples=150)
@given(
    waves=st.lists(st.lists(_requests, min_size=1, max_size=6), min_size=1, max_size=3),
    script=st.sampled_from([counting, repetitive]),
    max_drafts=st.sampled_from([0, 3]),
    slots=st.integers(1, 5),
    page_tokens=st.sampled_from([1, 4, 16]),
    total_tokens=st.sampled_from([112, 160, 512]),
)
def test_any_mix_gives_each_request_its_own_tokens(bench, waves, script, max_drafts, **capacity):
    paged = bench(script, max_drafts, paged=True, sequence_tokens=112, **capacity)
    requests = [request for wave in waves for request in wave]
    for request, updates in zip(requests, paged.run(*waves), strict=True):
        assert ids(updates) == continuation(script, request.prompt, request.max_new_tokens)


def test_the_next_step_is_launched_before_this_one_is_fetched(bench):
    paged = bench(paged=True, page_tokens=4)
    paged.run([Request(prompt(100, 5), 6), Request(prompt(200, 9), 6)])
    # The prompts; the first decode, with the second behind it; then always one ahead.
    assert paged.runner.events == ["launch", "fetch", "launch", *["launch", "fetch"] * 5]
