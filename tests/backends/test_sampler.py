"""The host sampler, against transformers' logits processors and the formulas."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from arriero.backends.contract import Chunk, Sampling, Watermark
from arriero.backends.sampler import finish_chunk
from arriero.backends.watermark import red_list

SIZE = 700


def run(logits, history=(1,), prompt_length=1, **sampling):
    end = len(history)
    chunk = Chunk(0, list(history), end - 1, end, prompt_length, Sampling(**sampling), draw=True)
    return finish_chunk(chunk, lambda _: logits)


def distribution(logits, **options):
    [choice] = run(logits, logprobs="processed", top_logprobs=len(logits), **options).drawn
    dense = np.full(len(logits), -np.inf)
    for token, logprob in choice.top:
        dense[token] = logprob
    return dense


def random_logits(seed, size=SIZE):
    return np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 1.7]),
    size=st.sampled_from([SIZE, 2100]),
    top_k=st.sampled_from([0, 1, 20, 600, 5000]),
    top_p=st.sampled_from([0.01, 0.5, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.05]),
    typical_p=st.sampled_from([0.3, 0.9, 1.0]),
    repetition_penalty=st.sampled_from([0.8, 1.0, 1.5]),
)
def test_the_distribution_is_transformers(seed, size, **options):
    logits = random_logits(seed, size)
    history = [3, 3, *np.argsort(-logits)[:2].tolist()]
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(options["repetition_penalty"]),
        transformers.TemperatureLogitsWarper(options["temperature"]),
        options["top_k"] and transformers.TopKLogitsWarper(options["top_k"]),
        transformers.TopPLogitsWarper(options["top_p"]),
        transformers.MinPLogitsWarper(options["min_p"]),
        options["typical_p"] < 1 and transformers.TypicalLogitsWarper(options["typical_p"]),
    ]
    scores = torch.tensor(logits[None]).double()
    for processor in filter(None, processors):
        scores = processor(torch.tensor([history]), scores)
    ours = distribution(logits, history=history, **options)
    np.testing.assert_allclose(ours, scores[0].log_softmax(-1), atol=1e-4)


def test_samples_follow_the_distribution_across_blocks():
    logits = np.full(SIZE, -np.inf, np.float32)
    shares = {0: 0.4, 255: 0.05, 256: 0.25, 300: 0.2, SIZE - 1: 0.1}
    logits[list(shares)] = np.log(list(shares.values()))
    tokens = [run(logits, temperature=1, seed=seed).drawn[0].token for seed in range(4000)]
    assert set(tokens) == set(shares)
    for token, share in shares.items():
        assert tokens.count(token) / len(tokens) == pytest.approx(share, abs=0.025)


def test_a_sample_is_keyed_by_seed_and_position_and_survives_rounding():
    logits = random_logits(0, 49152)
    nudged = logits + random_logits(1, 49152) * 1e-4

    def tokens(logits):
        results = (run(logits, [1] * n, temperature=2, seed=2**64 - 1) for n in range(1, 101))
        return [result.drawn[0].token for result in results]

    assert tokens(logits) == tokens(nudged)
    assert len(set(tokens(logits))) > 90


@pytest.mark.parametrize(
    ("options", "shifts"),
    [
        ({"frequency_penalty": 0.5}, {2: -1.0, 3: -0.5}),
        ({"presence_penalty": 0.5}, {2: -0.5, 3: -0.5}),
        ({"relative_frequency_penalty": 1.0}, {1: -0.4, 2: -0.4, 3: -0.2}),
        ({"logit_bias": {4: 2.0, 1: -3.0}}, {4: 2.0, 1: -3.0}),
    ],
)
def test_penalties_shift_the_right_tokens(options, shifts):
    logits = np.zeros(6, np.float32)
    ours = distribution(logits, history=[1, 1, 2, 2, 3], prompt_length=2, **options)
    assert ours - ours[0] == pytest.approx([shifts.get(token, 0) for token in range(6)], abs=1e-5)
    assert not logits.any()


def test_raw_logprobs_ignore_the_options():
    logits = random_logits(2)
    [choice] = run(logits, temperature=0.1, top_k=1, logprobs="raw").drawn
    assert choice.logprob == pytest.approx(
        float(torch.tensor(logits).log_softmax(0).max()), abs=1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-30},
        {"temperature": 1000, "top_p": 0},
        {"temperature": 1, "min_p": 1},
        {"temperature": 1, "typical_p": 0},
        {"temperature": 0.01, "repetition_penalty": 1e-300},
        {"temperature": 1, "repetition_penalty": 1e300},
    ],
)
def test_extreme_options_still_give_a_token(options):
    result = run(random_logits(3), history=range(50), logprobs="processed", **options)
    assert result.error is None
    assert np.isfinite(result.drawn[0].logprob)


def test_logits_that_are_not_numbers_give_an_error_and_no_token():
    logits = random_logits(4)
    logits[9] = np.nan
    result = run(logits)
    assert "finite" in result.error
    assert result.drawn == []


@pytest.mark.parametrize(("previous", "size", "gamma"), [(1, 50, 0.5), (128000, 128256, 0.25)])
def test_the_watermark_splits_the_vocabulary_as_tgi_does_on_a_cpu(previous, size, gamma):
    generator = torch.Generator().manual_seed(15485863 * previous)
    shuffled = torch.randperm(size, generator=generator).tolist()
    assert sorted(red_list(previous, size, gamma)) == sorted(shuffled[int(gamma * size) :])


def test_the_watermark_favours_the_green_tokens():
    ours = distribution(np.zeros(SIZE, np.float32), history=[7], watermark=Watermark(0.5, 2.0))
    red = np.isin(np.arange(SIZE), red_list(7, SIZE, 0.5))
    assert ours[~red] - ours[red] == pytest.approx(np.full(SIZE // 2, 2.0))


def test_a_filter_changes_no_sample_among_the_tokens_that_it_keeps():
    logits = random_logits(0, 5000) / 3
    kept = np.where(logits >= np.sort(logits)[-40], logits, -np.inf)
    for seed in range(50):
        [filtered] = run(logits, temperature=1, top_k=40, seed=seed).drawn
        assert filtered == run(kept, temperature=1, seed=seed).drawn[0]
