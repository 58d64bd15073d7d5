"""Every pooling backend against sentence-transformers. Where there is a GPU, also on that."""

from functools import cache

import numpy as np
import pytest

from arriero.model.pooling.config import Encoding
from tests.support.checkpoints import to_gguf
from tests.support.pooling import (
    PAIRS,
    TEXTS,
    encode,
    make_cross_encoder,
    make_embedder,
    reference_embeddings,
    reference_logits,
)
from tests.support.pooling_backends import on_each_device, pooled, running

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPT = "Represent this work: "
EMBEDDERS = {
    "bert": {},
    "roberta": {"family": "roberta", "modes": ["cls"]},
    "xlm-roberta": {"family": "xlm-roberta"},
    "qwen3": {"family": "qwen3"},
    "llama": {"family": "llama", "modes": ["mean"]},
    "without-prompt": {"include_prompt": False},
}
NOT_IN_GGUF = {
    "every-mode": {
        "modes": MODES,
        "include_prompt": False,
        "dense": [(48, "Tanh"), (8, "Identity")],
    }
}
RERANKERS = ["bert", "xlm-roberta"]
# In float32. native and llama.cpp attend to keys and values in float16.
ROUNDING = {"torch": 1e-4, "native": 0.01, "llamacpp": 0.01}


@pytest.fixture(params=[*on_each_device("llamacpp", "torch"), ("native", "cpu")], ids="-".join)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    @cache
    def made(name):
        folder = make_embedder(
            tmp_path_factory.mktemp(name), normalize=False, **(EMBEDDERS | NOT_IN_GGUF)[name]
        )
        return folder, reference_embeddings(folder, prompt=PROMPT)

    return made


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    @cache
    def made(family):
        folder = make_cross_encoder(tmp_path_factory.mktemp(family), family)
        return folder, reference_logits(folder)[:, None]

    return made


@pytest.fixture
def start(target, tmp_path):
    def started(folder, **limits):
        if target[0] == "llamacpp":
            return running(to_gguf(folder, tmp_path / "model.gguf"), *target, None, **limits)
        return running(folder, *target, "F32", **limits)

    return started


def check_alone_and_batched(backend, inputs, expected):
    close = pytest.approx(expected, abs=ROUNDING[backend.description.backend])
    assert pooled(backend, inputs) == close
    assert np.concatenate([pooled(backend, [each]) for each in inputs]) == close
    assert pooled(backend, inputs[::-1])[::-1] == close


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_match(name, embedder, start):
    folder, expected = embedder(name)
    with start(folder) as backend:
        check_alone_and_batched(backend, encode(folder, TEXTS, prompt=PROMPT), expected)


@pytest.mark.parametrize("target", [*on_each_device("torch"), ("native", "cpu")], ids="-".join)
def test_every_mode_and_dense_modules_match(embedder, start):
    folder, expected = embedder("every-mode")
    with start(folder) as backend:
        check_alone_and_batched(backend, encode(folder, TEXTS, prompt=PROMPT), expected)


@pytest.mark.parametrize("family", RERANKERS)
def test_scores_match(family, reranker, start):
    folder, expected = reranker(family)
    with start(folder) as backend:
        check_alone_and_batched(backend, encode(folder, PAIRS), expected)


@pytest.mark.parametrize("name", ["roberta", "qwen3"])
def test_a_step_may_fill_the_capacity(name, embedder, start, target):
    folder, _ = embedder(name)
    text = " ".join(TEXTS * 3)
    [longest], tokens = encode(folder, [text], truncate_to=128), range(10, 266)
    with start(folder, step_tokens=1024, slots=256) as backend:
        capacity, close = backend.capacity, {"abs": ROUNDING[target[0]]}
        assert (backend.description.backend, backend.description.device) == target
        assert (capacity.sequence_tokens, capacity.step_tokens) == (len(longest.tokens), 1024)
        expected = reference_embeddings(folder, [text] * 8)
        assert pooled(backend, [longest] * 8) == pytest.approx(expected, **close)

        shortest = [Encoding([token]) for token in tokens]
        assert len(shortest) == capacity.step_inputs
        alone = np.concatenate([pooled(backend, [each]) for each in shortest[::51]])
        assert pooled(backend, shortest)[::51] == pytest.approx(alone, **close)
