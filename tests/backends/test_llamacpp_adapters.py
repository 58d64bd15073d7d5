"""LoRA on real llama.cpp, against PEFT."""

import contextlib
import ctypes
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from arriero.backends.contract import Chunk, Sampling
from arriero.backends.llamacpp import loader
from arriero.backends.llamacpp.library import llama
from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.planning.options import RequestedLimits
from tests.support.adapters import PeftOracle, as_gguf, load_adapter, make_adapter, make_three
from tests.support.checkpoints import TOKENS, make_tiny
from tests.support.plans import cpu_plan

ROUNDING = 0.02  # The adapters and the KV cache are in F16. An adapter moves a logprob by over 0.3.
PROMPT = TOKENS[:12]
RAW = Sampling(logprobs="raw")
NAMES = [None, "narrow", "wide", "mixed"]  # By id.


@pytest.fixture(scope="module", params=["llama", "qwen3"])
def base(request, tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("base"), request.param)


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return make_three(folder, base) | {"plain": make_adapter(folder / "plain", base, lora_alpha=12)}


@pytest.fixture(scope="module")
def peft(base, folders):
    return PeftOracle(base, folders)


@pytest.fixture
def adapter(base, folders, tmp_path):
    return lambda source: load_adapter(folders.get(source, source), base, tmp_path)


@pytest.fixture
def backend(base, adapter, tmp_path, request):
    cache, limits = Cache(tmp_path), RequestedLimits(256, kv_cache_tokens=512, slots=8)
    checkpoint = open_checkpoint(str(base), cache)
    plan = cpu_plan(checkpoint, "llamacpp", "F32", limits, max_total_lora_rank=31)
    settings = LlamaCppSettings(1, 1, flash_attention=getattr(request, "param", True))
    loaded = loader.load(checkpoint, cache, plan, settings, pytest.fail)
    with contextlib.closing(loaded.backend) as backend:
        assert backend.capacity.lora_ranks == 31
        for adapter_id, name in enumerate(NAMES[1:], 1):
            backend.add_adapter(adapter_id, adapter(name))
        yield backend


def scoring(slot, adapter, tokens=PROMPT, start=0):
    end = len(tokens)
    return Chunk(slot, tokens, start, end, end, RAW, scored=range(start, end - 1), adapter=adapter)


def scores(backend, adapter):
    [result] = backend.step([scoring(7, adapter)])
    backend.release(7)
    return [choice.logprob for choice in result.scored]


def only_down_proj(adapter, name):
    """The adapter's first module, under any name."""
    first = adapter.modules[0]
    modules = [dataclasses.replace(first, name=name)]
    return SimpleNamespace(modules=modules, read=lambda _: adapter.read(first))


def close_to(expected):
    return pytest.approx(expected, abs=ROUNDING)


def test_three_adapters_and_the_base_share_a_step(backend, peft):
    ids = [2, 0, 1, 3, 2]
    prompts = [TOKENS[slot : 2 * slot + 8] for slot in range(len(ids))]
    results = backend.step([scoring(slot, ids[slot], prompts[slot]) for slot in range(len(ids))])
    for adapter, prompt, result in zip(ids, prompts, results, strict=True):
        found = [choice.logprob for choice in result.scored]
        assert found == close_to(peft.token_logprobs(prompt, NAMES[adapter]))
        assert not adapter or np.abs(found - peft.token_logprobs(prompt)).max() > 0.3


def test_each_adapter_verifies_its_own_drafts(backend, peft):
    chunks, expected = [], []
    for adapter, name in enumerate(NAMES):
        tokens = list(PROMPT)
        for _ in range(3):
            tokens.append(int(peft.logprobs(tokens, name)[-1].argmax()))
        expected.append((tokens[12:], close_to(peft.token_logprobs(tokens, name)[11:])))
        chunks.append(Chunk(adapter, PROMPT, 0, 12, 12, RAW, True, tokens[12:14], adapter=adapter))
    drawn = [result.drawn for result in backend.step(chunks)]
    assert [([c.token for c in each], [c.logprob for c in each]) for each in drawn] == expected


def test_a_step_starts_with_the_adapter_that_the_last_ended_with(backend, monkeypatch):
    switches, switch = [], llama.llama_set_adapters_lora
    monkeypatch.setattr(llama, "llama_set_adapters_lora", lambda *a: switches.append(switch(*a)))
    for end in range(1, 5):
        backend.step([scoring(slot, slot % 2, TOKENS[:end], end - 1) for slot in range(4)])
    assert len(switches) == 4


def test_an_adapters_kv_returns_from_host_memory(backend, peft):
    backend.step([scoring(0, 2, PROMPT[:6])])
    saved = backend.save(0)
    backend.release(0)
    scores(backend, 1)
    assert backend.restore(3, saved)
    [result] = backend.step([scoring(3, 2, start=6)])
    assert [c.logprob for c in result.scored] == close_to(peft.token_logprobs(PROMPT, "wide")[6:])


def test_a_gguf_adapter_keeps_its_scale_and_rows(backend, peft, adapter, base, folders, tmp_path):
    backend.add_adapter(4, adapter(as_gguf(tmp_path / "plain.gguf", folders["plain"], base)))
    assert scores(backend, 4) == close_to(peft.token_logprobs(PROMPT, "plain"))


def test_a_matrix_may_have_its_gguf_name(backend, adapter):
    backend.add_adapter(4, only_down_proj(adapter("plain"), "model.layers.0.mlp.down_proj"))
    backend.add_adapter(5, only_down_proj(adapter("plain"), "blk.0.ffn_down"))
    assert scores(backend, 4) == scores(backend, 5) != close_to(scores(backend, 0))


def test_the_active_adapter_can_be_replaced(backend, peft, adapter):
    scores(backend, 2)
    backend.remove_adapter(2)
    backend.add_adapter(4, adapter("plain"))  # Perhaps at the address of the last.
    assert scores(backend, 4) == close_to(peft.token_logprobs(PROMPT, "plain"))
    backend.remove_adapter(4)
    assert scores(backend, 0) == close_to(peft.token_logprobs(PROMPT))


def test_a_failed_load_harms_nothing_and_leaves_no_file(backend, peft, adapter, tmp_path):
    deeper = only_down_proj(adapter("plain"), "model.layers.9.mlp.down_proj")
    files = set(tmp_path.rglob("*"))
    with pytest.raises(ModelError, match=r"blk\.9\.ffn_down\.weight' does not exist"):
        backend.add_adapter(4, deeper)
    assert set(tmp_path.rglob("*")) == files
    assert scores(backend, 3) == close_to(peft.token_logprobs(PROMPT, "mixed"))


@pytest.mark.parametrize("backend", [True, False], indirect=True, ids=["flash", "plain"])
@pytest.mark.parametrize("draw", [True, False], ids=["whole prompt", "part of one"])
def test_an_adapter_that_overflows_harms_no_other_sequence(backend, peft, adapter, draw):
    plain, tokens = adapter("plain"), TOKENS[:100]

    def huge(module):
        return [np.sign(matrix) * 6e4 for matrix in plain.read(module)]

    backend.add_adapter(4, SimpleNamespace(modules=plain.modules, read=huge))
    backend.step([scoring(0, 2, tokens[:6])])
    backend.share(0, 1, 6)
    bad = Chunk(2, TOKENS[: 150 - draw], 0, 149, 150 - draw, RAW, draw, adapter=4)
    failed, base = backend.step([bad, scoring(3, 0)])
    assert "overflowed" in failed.error
    assert [c.logprob for c in base.scored] == close_to(peft.token_logprobs(PROMPT))
    for slot in (0, 1):
        going_on = dataclasses.replace(scoring(slot, 2, tokens, start=6), scored=range(90, 99))
        result, failed = backend.step([going_on, bad])
        assert "overflowed" in failed.error
        expected = peft.token_logprobs(tokens, "wide")[90:]
        assert [c.logprob for c in result.scored] == close_to(expected)


def test_removal_frees_the_weights(backend, adapter):
    class Mallinfo(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    def allocated():
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = Mallinfo
        fields = mallinfo().fields
        return fields[4] + fields[7]  # hblkhd and uordblks.

    wide = adapter("wide")
    weights = sum(2 * module.rank * (module.inputs + module.outputs) for module in wide.modules)
    backend.add_adapter(4, wide)
    before = allocated()
    backend.remove_adapter(4)
    assert before - allocated() >= weights
