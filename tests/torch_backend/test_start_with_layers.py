"""What a start checks and sizes where layers have a state or a window."""

import gc
from dataclasses import replace

import pytest
import transformers

from arriero.backends.torch import serving
from arriero.backends.torch.layers import recurrent
from arriero.backends.torch.memory import run_largest_step
from arriero.errors import ModelError
from arriero.planning.hardware import Hardware
from arriero.planning.kv_layout import KvGroup
from arriero.planning.options import PlanOptions, RequestedLimits
from arriero.planning.plan import make_plan
from arriero.units import MIB
from tests.support.simulated_gpu import Padded, SimulatedGpu
from tests.torch_backend.test_start import FACTS, SIZE, VOCABULARY

LIMITS = RequestedLimits(context_tokens=512, slots=8, step_tokens=16)
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "head_dim": 256}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
WHOLE = KvGroup(1, 4, 256, 256)
WINDOWED = replace(FACTS, layers=2, kv_groups=(replace(WHOLE, window=8), WHOLE))
HYBRID = replace(FACTS, layers=2, kv_groups=(WHOLE,), state_bytes=4 * (4 * 256 * 256 + 3072 * 3))


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # It takes long in a process with many tests.


def tiny(family, first_layer, **more):
    kinds = [first_layer, "full_attention"]
    config = transformers.AutoConfig.for_model(family, layer_types=kinds, **SIZES | more)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def windowed(window=8):
    return tiny("gemma2", "sliding_attention", sliding_window=window)


def hybrid():
    sizes = {"linear_key_head_dim": 256, "linear_value_head_dim": 256}
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    return tiny("qwen3_5_text", "linear_attention", **sizes | heads)


def serve(make_model, facts, device, limits=LIMITS):
    plan = make_plan(facts, Hardware(device.kind), PlanOptions("torch", "F32", limits=limits))
    available = device.free_memory()
    return serving.serve(make_model(), plan, device, available)


@pytest.mark.parametrize(("make_model", "facts"), [(windowed, WINDOWED), (hybrid, HYBRID)])
def test_a_gpus_cache_takes_what_the_states_or_the_windows_pool_leave(make_model, facts):
    with SimulatedGpu(SIZE, stranded=565 * MIB).running() as device:
        device.checked_tokens = 3
        backend = serve(make_model, facts, device)
        capacity, (kv, state) = backend.capacity, backend.cache_bytes
        assert 512 < capacity.total_tokens < 8 * 512
        assert state == (capacity.all_slots + 1) * (facts.state_bytes or 0)
        assert state + kv - capacity.total_tokens * 4 * WHOLE.values_per_token > 10 * MIB
        peak = run_largest_step(backend)
        assert SIZE * 0.08 - MIB < peak.free < SIZE * 0.08 + peak.added + 2 * MIB


def test_a_window_that_the_model_does_not_have_gets_no_pool():
    limits = replace(LIMITS, kv_cache_tokens=4096)
    assert serve(windowed, WINDOWED, Padded(checked_tokens=3), limits).capacity.window_tokens == 8
    backend = serve(lambda: windowed(100), WINDOWED, Padded(checked_tokens=3), limits)
    assert not backend.capacity.window_tokens


def test_a_state_of_another_size_than_planned_ends_the_start():
    with pytest.raises(ModelError, match=f"keeps {HYBRID.state_bytes} bytes .* implies 4;"):
        serve(hybrid, replace(HYBRID, state_bytes=4), Padded())


def test_a_recurrent_module_with_no_layer_of_ours_is_refused(monkeypatch):
    monkeypatch.delitem(recurrent.LAYERS, "Qwen3_5GatedDeltaNet")
    with pytest.raises(ModelError, match="state of its Qwen3_5GatedDeltaNet layers cannot be"):
        serve(hybrid, HYBRID, Padded())


@pytest.mark.parametrize(
    ("family", "first_layer", "more", "why"),
    [
        ("minimax", "linear_attention", {}, "some of its layers have no attention"),
        ("gemma3_text", "full_attention", {"use_bidirectional_attention": True}, "not causal"),
    ],
)
def test_what_the_facts_do_not_show_is_refused_on_its_first_run(family, first_layer, more, why):
    with pytest.raises(ModelError, match=f"'{family}' is not supported, as .*{why}"):
        serve(lambda: tiny(family, first_layer, **more), FACTS, Padded())
