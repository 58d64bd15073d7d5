"""What a start does on an accelerator: its warm-up steps, and how it sizes the KV cache."""

import gc
import re
from dataclasses import replace

import pytest

from arriero.backends.contract import MAX_TOP_LOGPROBS, Chunk, Sampling
from arriero.errors import Reason
from arriero.planning.errors import PlanError
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import Hardware
from arriero.planning.options import AtLeast, PlanOptions, RequestedLimits
from arriero.planning.plan import make_plan
from arriero.units import MIB
from tests.support import torch_backend

VOCABULARY = 4096
FACTS = ModelFacts(
    *("safetensors", "llama", None, 400_000, "F32", 1_600_000),
    *(1, 32, 32, 4, 4, 256, VOCABULARY, 512, "none"),
)
TOKEN_BYTES = 2 * 4 * 256 * 4
LIMITS = RequestedLimits(context_tokens=256, slots=64, step_tokens=64)
SIZE = 660 * MIB  # The estimate sets 512 aside for graphs and workspaces.


@pytest.fixture(autouse=True)
def _torch(monkeypatch):
    torch_backend.device()
    monkeypatch.setattr(gc, "collect", lambda: 0)  # It takes long in a process with many tests.


def gpu(stranded=0):
    from tests.support.simulated_gpu import SimulatedGpu

    return SimulatedGpu(SIZE, stranded * MIB)


def model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 256}
    config = LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, **sizes)
    return LlamaForCausalLM(config).eval().requires_grad_(False)


def plan_of(limits=LIMITS, kind="gpu", **options):
    return make_plan(FACTS, Hardware(kind), PlanOptions("torch", "F32", limits=limits, **options))


def serve(device, limits=LIMITS, workers=None, kind=None, **options):
    from arriero.backends.torch import serving

    available, plan = device.free_memory(), plan_of(limits, kind or device.kind, **options)
    return serving.serve(model(), plan, device, available, workers)


@pytest.fixture
def workers(monkeypatch):
    """Keeps rank 0's messages in `sent`, for a follower to be run on afterwards."""
    from arriero.backends.torch.distributed import ranks

    monkeypatch.setattr("torch.distributed.broadcast", lambda drawn, src: None)
    recorder = ranks.Workers.__new__(ranks.Workers)
    recorder.sent = []
    recorder._send = recorder.sent.append
    return recorder


def test_no_step_has_zero_sequences_on_any_rank(workers):
    from arriero.backends.torch import serving
    from tests.support.simulated_gpu import Padded

    leader, follower = Padded(fixed_sampler=True), Padded(fixed_sampler=True)
    serve(leader, replace(LIMITS, slots=2, kv_cache_tokens=256, step_tokens=32), workers)
    serving.follow(model(), FACTS, follower, iter(workers.sent))
    assert follower.steps == leader.steps
    # Each of two buckets is compiled, and then its sampler for three sets of stages.
    assert leader.steps[:8] == [(1, 1, 256)] * 8
    assert min(sequences for sequences, _, _ in leader.steps) == 1


def test_the_kv_cache_leaves_room_for_the_costliest_step_though_fusing_strands_memory():
    from arriero.backends.torch.memory import run_largest_step

    with gpu(stranded=580).running() as device:
        planned = plan_of().fit(device.free_memory()).kv_cache_tokens
        assert planned * TOKEN_BYTES > SIZE - 580 * MIB
        backend = serve(device)
        tokens = backend.capacity.total_tokens
        assert 256 < tokens < planned
        assert device.steps[-1] == (64, 64, tokens)  # The largest, with the real cache.

        peak = run_largest_step(backend)
        assert peak.added > 5 * 4 * 64 * VOCABULARY  # Sampling copies the logits many times.
        assert SIZE * 0.08 <= peak.free < SIZE * 0.08 + peak.added

        costly = Sampling({1: 2}, None, 1.2, temperature=1, top_p=0.5, typical_p=0.5)
        costly = replace(costly, logprobs="processed", top_logprobs=MAX_TOP_LOGPROBS)
        device.peak = 0
        backend.step([Chunk(slot, [slot], 0, 1, 1, costly, draw=True) for slot in range(64)])
        assert 0.8 * peak.added < device.peak - device.held <= peak.added


def test_a_shortage_ends_the_start_with_what_was_measured():
    message = r"8192 tokens needs 64\.0 MiB.* step of 64 tokens and 64 outputs leave .* to (\d+),"
    with gpu(stranded=600).running() as device, pytest.raises(PlanError, match=message) as caught:
        serve(device, replace(LIMITS, kv_cache_tokens=8192))
    assert caught.value.reason is Reason.INSUFFICIENT_MEMORY

    advised = int(re.search(message, str(caught.value))[1])
    with gpu(stranded=600).running() as device:
        backend = serve(device, replace(LIMITS, kv_cache_tokens=advised))
    assert backend.capacity.total_tokens == advised


def test_a_larger_step_that_runs_out_of_memory_gives_way_to_the_default():
    limits = replace(LIMITS, step_tokens=AtLeast(64))
    with gpu(stranded=615).running() as device:
        assert plan_of(limits).fit(device.free_memory()).step_tokens == 2048
        assert serve(device, limits).capacity.step_tokens == 64


def test_on_a_tpu_what_loading_strands_comes_out_of_the_kv_cache():
    def tokens(stranded):
        with gpu(stranded).running() as device:
            device.kind = "tpu"
            capacity = serve(device, kind="gpu").capacity
        assert device.steps[-1] == (64, 64, capacity.total_tokens)
        return capacity.total_tokens

    assert (tokens(0) - tokens(40)) * TOKEN_BYTES == pytest.approx(40 * MIB, abs=2 * MIB)


@pytest.mark.parametrize(("kind", "stranded"), [("gpu", 500), ("tpu", 0)])
def test_the_pools_for_adapters_come_out_of_the_kv_cache_once(kind, stranded):
    def kv_bytes(ranks):
        with gpu(stranded).running() as device:
            device.kind = kind
            backend = serve(device, kind="gpu", max_total_lora_rank=ranks)
            pools = backend._adapters._pools
        assert pools.nbytes == 4 * ranks * FACTS.lora_parameters_per_rank
        return backend.capacity.total_tokens * TOKEN_BYTES

    more = 4 * 999 * FACTS.lora_parameters_per_rank
    assert kv_bytes(1) - kv_bytes(1000) == pytest.approx(more, abs=3 * MIB)


def test_the_rank_with_the_least_room_decides(workers, monkeypatch):
    from arriero.backends.torch import serving
    from arriero.backends.torch.distributed import ranks

    margin, rooms = SIZE * 0.08, []
    monkeypatch.setattr(ranks, "least", lambda room, _: min(room, int(margin + 20.5 * MIB)))
    with gpu().running() as leader:
        assert serve(leader, workers=workers).capacity.total_tokens == 20 * MIB // TOKEN_BYTES

    monkeypatch.setattr(ranks, "least", lambda room, _: rooms.append(room))
    with gpu(stranded=500).running() as follower:
        serving.follow(model(), FACTS, follower, iter(workers.sent))
    [room] = rooms
    assert 140 * MIB < room < 158 * MIB
    assert follower.steps == leader.steps
