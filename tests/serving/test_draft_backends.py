"""--draft-model on real backends, with tiny models in this process."""

import asyncio
import json
import os
from unittest import mock

import pytest

from arriero.backends.contract import Sampling
from arriero.cli.assembly import build_served_model
from arriero.cli.main import serve_options
from arriero.engine.request import Request
from arriero.errors import ArrieroError
from tests.support.checkpoints import (
    TOKENS,
    copy_with,
    edit_tensors,
    make_tiny,
    rewrite_gguf,
    to_gguf,
)

SMALL = {"device": "cpu", "n_threads": 1, "max_total_tokens": 128, "max_batch_size": 2}
SMALL |= {"max_batch_total_tokens": 256, "max_batch_prefill_tokens": 16}
SAMPLINGS = Sampling(), Sampling(temperature=0.8, top_k=50, repetition_penalty=1.1, seed=3)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def draft(target, tmp_path_factory):
    """The target with one layer weakened, less padding and a shorter context."""

    def change(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] *= 0.5
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = tensors[name][:384].clone()

    folder = tmp_path_factory.mktemp("draft") / "model"
    edit_tensors(copy_with(target, folder, vocab_size=384, max_position_embeddings=56), change)
    return folder


@pytest.fixture
def build(target, tmp_path, monkeypatch):
    # Loading sets up a process to serve, and this one has other tests to run.
    monkeypatch.setattr("arriero.backends.mapped.guard", lambda backend, *_: backend)
    monkeypatch.setattr("arriero.cli.assembly.explain_bus_errors", lambda: None)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)

    def build(**options):
        return build_served_model(serve_options(str(target), cache_dir=tmp_path, **SMALL | options))

    with mock.patch.dict(os.environ):
        yield build


def generate(engine):
    """The output for each of SAMPLINGS, and the counts of drafts and of accepted ones."""
    steps = []
    engine.on_step = steps.append

    async def run():
        async with engine.running():
            queue = asyncio.Queue()
            requests = [
                Request(TOKENS[:20], 48, sampling, ignore_eos=True, output_kind="final_only")
                for sampling in SAMPLINGS
            ]
            engine.submit(requests, queue.put_nowait)
            updates = [await queue.get() for _ in requests]
        return {update.index: [token.id for token in update.tokens] for update in updates}

    return asyncio.run(run()), sum(s.drafts for s in steps), sum(s.accepted_drafts for s in steps)


@pytest.mark.parametrize("backend", ["llamacpp", "torch"])
def test_the_output_is_the_same_as_without_a_draft(build, draft, backend):
    options = {"backend": backend, "dtype": "float32"}
    plain, _, _ = generate(build(speculate=0, **options).engine)
    fixed, drafts, accepted = generate(build(draft_model=draft, speculate=3, **options).engine)
    assert fixed == plain
    assert 20 < accepted < drafts
    assert generate(build(draft_model=draft, **options).engine)[0] == plain


def test_the_targets_options_do_not_apply_to_the_draft(build, draft, tmp_path, caplog):
    gguf = to_gguf(draft, tmp_path / "draft.gguf")  # Its weight type cannot be changed.
    caplog.set_level("INFO")
    build(draft_model=gguf, quantize="F16", rope_scaling="linear", rope_factor=2.0)
    assert "of F32 weights" in caplog.text
    assert "The context is 56 tokens (the model's is 56)" in caplog.text


def test_another_vocabulary_is_refused_before_anything_is_converted(build, draft, tmp_path):
    other = copy_with(draft, tmp_path / "other")
    content = json.loads((other / "tokenizer.json").read_text())
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(ArrieroError, match=r"vocabulary of --draft-model .* is 'b' and not 'a'"):
        build(draft_model=other)
    assert not list(tmp_path.rglob("*.gguf"))


def test_a_ggufs_vocabulary_is_compared_too(build, draft, tmp_path):
    changes = {"tokenizer.ggml.tokens": [f"t{number}" for number in range(384)]}
    other = rewrite_gguf(to_gguf(draft, tmp_path / "a.gguf"), tmp_path / "b.gguf", changes)
    with pytest.raises(ArrieroError, match="token 4 is 't4'"):
        build(draft_model=other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft_model": "/nowhere"}, "--draft-model: /nowhere does not exist"),
        ({"draft_model": "/", "draft_revision": "a"}, "--draft-revision applies only to a Hub"),
        ({"draft_revision": "a"}, "--draft-revision needs --draft-model"),
        ({"draft_model": "/", "speculate": 0}, "--speculate 0 turns off what --draft-model"),
        ({"draft_model": "/", "hosts": 2}, "--draft-model cannot span hosts"),
    ],
)
def test_an_error_names_the_drafts_options(build, options, message):
    with pytest.raises(ArrieroError, match=message):
        build(**options)
