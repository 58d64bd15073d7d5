"""The sampling kernel draws the tokens that backends/sampler.py draws."""

import numpy as np
import pytest

from arriero.backends.contract import Capacity, Chunk, Sampling
from arriero.backends.native import library
from arriero.backends.native.backend import NativeBackend
from arriero.backends.native.program import Program
from arriero.backends.native.runner import Runner
from arriero.backends.sampler import finish_chunk
from tests.support.native_backend import INSTRUCTION_SETS

ROWS = 16
SETTINGS = [
    {},
    {"temperature": 1e-6},
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 2, "top_p": 0.999},
    {"temperature": 1.5, "min_p": 0.02},
    {"temperature": 1, "top_p": 0.5, "min_p": 0.3},
    {"temperature": 5, "top_k": 600},
    {"temperature": 1, "top_k": 1 << 40},
    {"temperature": 1, "top_k": -1, "top_p": 0},
    {"temperature": 1, "min_p": 1},
    {"temperature": 1e30, "top_k": 3},
    # The kernel lacks these, and must not be given them.
    {"temperature": 1, "typical_p": 0.3},
    {"temperature": 1, "logit_bias": {7: 50}},
    {"temperature": 1, "logprobs": "processed", "top_logprobs": 2},
]


def sampler_of(logits, kernels):
    """A backend whose model is only these logits."""
    program = Program(ROWS, ROWS)
    program.sample(program.tensor(logits.shape[1]))
    program.logits[:] = logits
    runner = Runner(program, library.usable_kernels()[kernels], 2)
    return NativeBackend(runner, Capacity(ROWS, 16, 16 * ROWS, ROWS, ROWS, 16), "F32")


def chunks_with(**settings):
    seeds = [*range(ROWS - 1), (1 << 64) - 1]
    return [
        Chunk(n, [0] * (n + 1), n, n + 1, 1, Sampling(seed=seed, **settings), True)
        for n, seed in enumerate(seeds)
    ]


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize("vocabulary", [9, 1001, 128256])
def test_the_same_seed_draws_the_same_token(vocabulary, kernels):
    logits = np.random.default_rng(0).normal(0, 3, (ROWS, vocabulary)).astype(np.float32)
    logits[::2] = logits[::2].round()  # Many ties, at every cut.
    backend = sampler_of(logits, kernels)
    for settings in SETTINGS:
        chunks = chunks_with(**settings)
        expected = [finish_chunk(chunk, lambda position: logits[position]) for chunk in chunks]
        assert backend.step(chunks) == expected, settings


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_logit_that_is_not_finite_fails_only_its_own_sequence(temperature, kernels):
    logits = np.zeros((ROWS, 1001), np.float32)
    logits[1, 1000], logits[2, 3] = np.nan, np.inf
    results = sampler_of(logits, kernels).step(chunks_with(temperature=temperature))
    assert [n for n, result in enumerate(results) if result.error] == [1, 2]
