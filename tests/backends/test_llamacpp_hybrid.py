"""GGUFs with a state or a window on real llama.cpp, against transformers."""

import asyncio
import contextlib
import ctypes
import dataclasses
import logging
import random
import re

import gguf
import numpy as np
import pytest
import torch

from arriero.backends.contract import Chunk, Sampling
from arriero.backends.llamacpp import loader
from arriero.backends.llamacpp.backend import LlamaCppBackend
from arriero.backends.llamacpp.library import initialize, llama
from arriero.backends.llamacpp.model import Model
from arriero.engine.engine import Engine
from arriero.engine.request import Request
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.facts import read_facts
from arriero.planning.options import RequestedLimits
from tests.support.adapters import load_adapter
from tests.support.checkpoints import ONE_THREAD, TOKENS, make_tiny, to_gguf, token_logprobs
from tests.support.gguf_headers import EXPERTS, INDEXER, SSM, header, made_up_model
from tests.support.hybrid_gguf import (
    FAMILIES,
    VOCABULARY,
    load,
    oracle_logprobs,
    write_gguf,
    write_header,
)
from tests.support.plans import cpu_plan

ROUNDING = 0.03  # The KV cache is in F16. A lost state or window moves a logprob by over 0.3.
RAW = Sampling(logprobs="raw", top_logprobs=5)
SIZES = RequestedLimits(context_tokens=512, kv_cache_tokens=2048, slots=3, step_tokens=128)


@pytest.fixture(params=FAMILIES)
def architecture(request):
    return request.param


@pytest.fixture
def loaded(architecture, tmp_path):
    loaded = load(architecture, tmp_path, SIZES)
    with contextlib.closing(loaded.backend):
        yield loaded


def assert_as_oracle(top, expected):
    assert [logprob for _, logprob in top] == pytest.approx(
        [expected[token] for token, _ in top], abs=ROUNDING
    )


def test_a_chunked_prompt_scores_as_in_transformers(loaded, architecture):
    scores = []
    for start, end in ((0, 1), (1, 50), (50, 53), (53, 99)):
        chunk = Chunk(1, TOKENS, start, end, len(TOKENS), RAW, scored=range(start, end))
        scores += [choice.logprob for choice in loaded.backend.step([chunk])[0].scored]
    expected = oracle_logprobs(architecture, TOKENS[:99])[range(99), TOKENS[1:100]]
    assert scores == pytest.approx(expected, abs=ROUNDING)


@pytest.mark.parametrize(
    ("architecture", "kv_tokens"),
    [("qwen35", 2048), ("mamba2", 2048), ("gemma3", 2048), ("gemma3", 256)],
)
def test_whatever_a_slot_is_said_to_hold_continues_as_in_transformers(
    architecture, kv_tokens, tmp_path
):
    """Long enough for llama.cpp to reuse the cells of windows, in a small pool and a full one."""
    sizes = RequestedLimits(256, kv_cache_tokens=kv_tokens, slots=3, step_tokens=128)
    backend, rng = load(architecture, tmp_path, sizes).backend, random.Random(0)
    capacity = backend.capacity
    assert bool(capacity.window_tokens) == (architecture == "gemma3")
    assert bool(capacity.window_cache_tokens) == (architecture == "gemma3" and kv_tokens > 256)
    slots, longest = range(capacity.all_slots), min(256, kv_tokens // capacity.all_slots)
    held, kept = [[] for _ in slots], []
    for _ in range(30):
        source, target = rng.sample(slots, 2)
        length = rng.choice([len(held[source]), rng.randint(0, len(held[source]))])
        backend.release(target)
        shared = backend.share(source, target, length)
        assert shared == length or (shared == 0 and length < len(held[source]))
        held[target] = held[source][:shared]
        kept.append(shared == length)
        if len(held[source]) > longest // 2:
            held[source] = held[source][: backend.truncate(source, longest // 3)]

        chunks = []
        for slot in rng.sample(slots, capacity.slots):
            if len(held[slot]) > longest - 44:
                backend.release(slot)
                held[slot] = []
            start, count = len(held[slot]), rng.choice([1, 1, 7, 40])
            held[slot] += rng.choices(range(VOCABULARY), k=count)
            drafts = [5, 6, 7] if count == 1 and not capacity.recurrent else []
            chunks.append(Chunk(slot, held[slot], start, start + count, 1, RAW, True, drafts))
        for chunk, result in zip(chunks, backend.step(chunks), strict=True):
            assert_as_oracle(result.drawn[0].top, oracle_logprobs(architecture, chunk.history)[-1])
            assert backend.truncate(chunk.slot, chunk.end) == chunk.end
    backend.close()
    assert {True, False} == set(kept)


def test_a_step_over_windows_is_no_longer_than_llama_cpp_runs_at_once(architecture, tmp_path):
    settings = dataclasses.replace(ONE_THREAD, physical_batch_tokens=2)
    with contextlib.closing(load(architecture, tmp_path, SIZES, settings).backend) as backend:
        assert backend.capacity.step_tokens == (2 if architecture == "gemma3" else 128)
        prompt, count = TOKENS[:1], min(3, backend.capacity.step_tokens)
        for result in backend.step([Chunk(n, prompt, 0, 1, 1, RAW, True) for n in range(count)]):
            assert_as_oracle(result.drawn[0].top, oracle_logprobs(architecture, prompt)[-1])


SPECIAL_CASES = {
    "plamo2": SSM | {"attention.head_count_kv": [0, 0, 2], "ssm.group_count": 0},
    "minimax-m3": EXPERTS
    | INDEXER
    | {"attention.indexer.block_size": 4, "attention.indexer.local_blocks": 1}
    | {"attention.indexer.top_k": 2, "expert_shared_count": 1, "expert_gating_func": 2},
}
"""llama.cpp gets one wrong in a batch, and the other in a KV cache that slots share."""


@pytest.mark.parametrize("name", SPECIAL_CASES)
def test_a_special_case_gives_the_same_in_a_batch_as_with_one_slot(name, tmp_path):
    header(tmp_path, name, SPECIAL_CASES[name] | {"block_count": 3})
    handle, path = made_up_model(tmp_path / "model.gguf"), tmp_path / "whole.gguf"
    llama.llama_model_save_to_file(handle, bytes(path))
    llama.llama_model_free(handle)
    checkpoint = open_checkpoint(str(path), Cache(tmp_path))

    def start(slots):
        sizes = RequestedLimits(256, kv_cache_tokens=256 * slots, slots=slots)
        plan = cpu_plan(checkpoint, "llamacpp", None, sizes)
        capacity, model = loader.capacity_for(plan, ONE_THREAD), Model([path], ONE_THREAD)
        backend = LlamaCppBackend(model, capacity, ONE_THREAD, plan.served, tmp_path)
        return contextlib.closing(backend)

    def chunk(slot, tokens, start=0):
        return Chunk(slot, tokens, start, len(tokens), 1, RAW, draw=True)

    tokens = [token % 64 for token in TOKENS]
    prompts = [tokens[:41], tokens[40:81], tokens[80:121]]
    with start(4) as batched, start(1) as single:
        for slot, prompt in enumerate(prompts):
            batched.step([chunk(slot, prompt[:39])])
        assert batched.share(0, 3, 39) == 39
        batched.release(0)
        slots = list(zip((3, 1, 2), prompts, strict=True))
        batched.step([chunk(slot, prompt[:40], 39) for slot, prompt in slots[1:]])
        batched.step([chunk(3, prompts[0][:40], 39)])
        results = batched.step([chunk(slot, prompt, 40) for slot, prompt in slots])
        for prompt, result in zip(prompts, results, strict=True):
            [alone] = single.step([chunk(0, prompt)])
            single.release(0)
            assert dict(result.drawn[0].top) == pytest.approx(dict(alone.drawn[0].top), abs=5e-3)


@pytest.mark.parametrize("architecture", ["qwen35", "gemma3"])
def test_an_adapter_that_overflows_leaves_the_other_slots_as_they_were(architecture, tmp_path):
    path = write_gguf(architecture, tmp_path)
    checkpoint = open_checkpoint(str(path), Cache(tmp_path))
    name, shapes = "blk.1.attn_v.weight", {"a": (1, 64), "b": (64, 1)}  # Its values are F16.
    tensors = {f"{name}.lora_{k}": np.full(v, 6e4, np.float32) for k, v in shapes.items()}
    keys = {"general.type": "adapter", "adapter.type": "lora"}
    lora = write_header(tmp_path / "lora.gguf", architecture, {}, tensors, **keys)
    plan = cpu_plan(checkpoint, "llamacpp", None, SIZES, max_total_lora_rank=1)
    with contextlib.closing(
        loader.load(checkpoint, Cache(tmp_path), plan, ONE_THREAD).backend
    ) as b:
        b.add_adapter(1, load_adapter(lora, path, tmp_path))
        b.step([Chunk(0, TOKENS, 0, 30, 1, RAW)])
        assert b.share(0, 2, 30) == 30
        assert b.step([Chunk(1, TOKENS[:9], 0, 9, 1, RAW, True, adapter=1)])[0].error
        chunks = [Chunk(n, TOKENS[:31], 30 * (n != 1), 31, 1, RAW, True) for n in range(3)]
        for result in b.step(chunks):
            assert_as_oracle(result.drawn[0].top, oracle_logprobs(architecture, TOKENS[:31])[-1])


def test_conversations_keep_their_windows_in_a_cache_of_full_size(tmp_path):
    """Each one's steps take the cells that have left the others' windows."""
    loaded = load("gemma3", tmp_path, RequestedLimits(512, kv_cache_tokens=1024, slots=48))
    engine, rng = Engine(loaded.backend, loaded.tokenizer), random.Random(0)
    assert not engine.capacity.window_cache_tokens

    async def converse():
        async with engine.running():
            for history in [[], [], []] * 5:  # A template leaves the answers out.
                before, updates = len(history), asyncio.Queue()
                history += rng.choices(range(VOCABULARY), k=45)
                request = Request(history[:], 15, RAW, ignore_eos=True, output_kind="final_only")
                engine.submit([request], updates.put_nowait)
                update = await updates.get()
                assert update.finish.cached_tokens >= before - 16
            assert_as_oracle(update.tokens[0].top, oracle_logprobs("gemma3", history)[-1])

    with contextlib.closing(loaded.backend):
        asyncio.run(converse())


def test_a_next_turn_reuses_the_history(loaded, architecture):
    engine = Engine(loaded.backend, loaded.tokenizer)

    async def turn(prompt):
        updates, tokens = asyncio.Queue(), []
        engine.submit([Request(prompt, 20, RAW, ignore_eos=True)], updates.put_nowait)
        while True:
            update = await updates.get()
            tokens += update.tokens
            if update.finish or update.error:
                break
        answer = [token.id for token in tokens]
        expected = oracle_logprobs(architecture, prompt + answer)[len(prompt) - 1 :]
        for token, row in zip(tokens, expected, strict=False):
            assert_as_oracle(token.top, row)
        return answer, update.finish.cached_tokens

    async def converse():
        async with engine.running():
            first = TOKENS[:150]
            answer, _ = await turn(first)
            second = first + answer + TOKENS[150:]
            assert (await turn(second))[1] >= len(first + answer) - 1
            # A template drops the last answer's thoughts, and the tag that opened them.
            assert (await turn(second[:-2] + TOKENS[:30]))[1] >= len(second) - 32

    asyncio.run(converse())


def test_the_plan_has_the_bytes_that_llama_cpp_allocates(architecture, tmp_path, caplog):
    checkpoint = open_checkpoint(str(write_gguf(architecture, tmp_path)), Cache(tmp_path))
    sizes = RequestedLimits(2048, kv_cache_tokens=16384, slots=32, step_tokens=128)
    plan = cpu_plan(checkpoint, "llamacpp", None, sizes)
    with caplog.at_level(logging.DEBUG, "arriero.backends.llamacpp.library"):
        loader.load(checkpoint, Cache(tmp_path), plan, ONE_THREAD).backend.close()

    def allocated(kind):
        return sum(map(float, re.findall(rf"{kind} buffer size = +(\S+) MiB", caplog.text))) * 2**20

    needs, tokens = plan.fitted_needs, plan.kv_cache_tokens
    assert bool(needs.state) == (architecture != "gemma3")
    assert needs.state == pytest.approx(allocated("RS"), rel=0.02)
    kv_bytes = needs.kv_bytes(tokens) - needs.per_masked_token * tokens
    assert kv_bytes == pytest.approx(allocated("KV"), rel=0.02)


def test_the_host_cache_counts_the_state_of_each_saved_slot(loaded):
    backend = loaded.backend
    backend.step([Chunk(0, TOKENS, 0, 1, 1, RAW)])
    per_token = 2 * 128 + 512 * 3  # At most: a column of the mask, and the KV.
    assert backend.capacity.host_tokens
    assert len(backend.save(0)) < (1 + backend.capacity.host_state_tokens) * per_token


def as_q2_0(floats, path):
    params = llama.llama_model_quantize_default_params()
    params.ftype, params.nthread = 41, 1
    initialize()
    assert not llama.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(params))


def as_f8_e4m3(floats, path):
    """llama.cpp cannot quantize to this type. Only its converter writes it."""
    reader, writer = gguf.GGUFReader(floats), gguf.GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        if key.startswith(("llama.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_file_type(42)
    for tensor in reader.tensors:
        if "ffn_up" in tensor.name:
            stored = torch.tensor(tensor.data).to(torch.float8_e4m3fn).view(torch.int8).numpy()
            writer.add_tensor(tensor.name, stored, raw_dtype=43)
        else:
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(("write", "name"), [(as_q2_0, "Q2_0"), (as_f8_e4m3, "F8_E4M3")])
def test_a_type_that_the_gguf_package_lacks_is_served(write, name, tmp_path):
    floats = to_gguf(make_tiny(tmp_path / "model", intermediate_size=128), tmp_path / "f.gguf")
    write(floats, path := tmp_path / "q.gguf")
    checkpoint = open_checkpoint(str(path), Cache(tmp_path))
    facts = read_facts(checkpoint)
    assert (facts.weight_type, checkpoint.tensors["blk.0.ffn_up.weight"].type) == (name, name)
    assert cpu_plan(checkpoint, "auto", None, RequestedLimits()).backend.name == "llamacpp"
    ours, exact = (token_logprobs(each, Cache(tmp_path)) for each in (path, floats))
    assert 0 < np.abs(ours - exact).mean() < (0.1 if name == "F8_E4M3" else 3)
