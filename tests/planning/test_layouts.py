"""Plans for models with windows, latent attention, a recurrent state or quantized weights."""

import dataclasses
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arriero.errors import OptionError
from arriero.planning.draft import with_draft
from arriero.planning.errors import PlanError
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import Hardware
from arriero.planning.kv_layout import KvGroup
from arriero.planning.memory import KV_GRANULE, MemoryNeeds
from arriero.planning.options import PlanOptions, RequestedLimits
from arriero.planning.plan import make_plan
from arriero.planning.selection import runs_on
from arriero.units import GIB, MIB
from arriero_operator.api.records import InspectedModel
from tests.support.llamas import FACTS_1B, FACTS_8B

CPU, GPU, TPU = Hardware("cpu"), Hardware("gpu"), Hardware("tpu")
H100 = Hardware("gpu", memory_bytes=73 * GIB)
HYBRID = replace(
    FACTS_8B,
    architecture="qwen3_next",
    kv_groups=(KvGroup(8, 8, 128, 128),),
    state_bytes=150 * MIB,
    torch_only="recurrent layers",
)
WINDOWED = replace(
    FACTS_8B,
    architecture="gemma3_text",
    kv_groups=(KvGroup(28, 8, 128, 128, 1024), KvGroup(4, 8, 128, 128)),
)
LATENT = replace(FACTS_8B, architecture="deepseek_v3", kv_groups=(KvGroup(32, 1, 576, 0),))
AWQ = replace(FACTS_8B, weight_type="AWQ", weight_bytes=5_700_000_000, native_kernels=True)


def limited(**limits):
    return PlanOptions(limits=RequestedLimits(**limits))


@given(st.integers(0, 10**10), st.integers(1, 10**5), st.integers(0, 10**5), st.integers(1, 400))
def test_the_kv_cache_that_fits_is_the_largest(room, full, windowed, granules):
    needs = MemoryNeeds(0, 0, full + windowed, windowed, granules * KV_GRANULE)
    tokens = needs.tokens_in(room)
    assert needs.kv_bytes(tokens) <= room < needs.kv_bytes(tokens + KV_GRANULE)


def test_layers_with_a_window_stop_growing_with_the_context():
    plan = make_plan(WINDOWED, GPU, limited(slots=4, context_tokens=65536, kv_cache_tokens=65536))
    assert 6 * 1024 < plan.window_cache_tokens < 8 * 1024  # Four slots, and two spare ones.
    layer = 8 * 256 * 2
    assert plan.needs.kv_bytes(65536) == layer * (4 * 65536 + 28 * plan.window_cache_tokens)
    on_tpu = make_plan(WINDOWED, TPU, plan.options)
    assert (on_tpu.window_cache_tokens, on_tpu.needs.kv_bytes(65536)) == (0, layer * 32 * 65536)


def test_default_slots_give_way_to_a_long_context_and_given_ones_do_not():
    card = Hardware("gpu", memory_bytes=22 * GIB)
    plan = make_plan(WINDOWED, card, limited(context_tokens=131072))
    assert plan.slots < 128
    assert plan.total_bytes() <= card.memory_bytes
    with pytest.raises(PlanError, match="131072 tokens needs"):
        make_plan(WINDOWED, card, limited(context_tokens=131072, slots=128))


def test_every_device_holds_the_whole_latent():
    for devices in (1, 8):
        plan = make_plan(LATENT, Hardware("gpu", devices), PlanOptions())
        assert (plan.devices, plan.needs.per_token) == (devices, 32 * 576 * 2)


def test_default_slots_keep_the_states_small_and_grow_with_spare_memory():
    least = make_plan(HYBRID, GPU, PlanOptions())
    assert (least.slots, least.spare_slots, least.needs.state) == (16, 8, 25 * 150 * MIB)
    roomy = make_plan(HYBRID, H100, PlanOptions())
    assert least.slots < roomy.slots < 1024
    assert roomy.total_bytes() <= H100.memory_bytes


def test_states_that_do_not_fit_are_named():
    with pytest.raises(PlanError, match=r"recurrent state 112.*lower --max-batch-size"):
        make_plan(HYBRID, H100, limited(slots=512))


def test_llamacpp_counts_spare_slots_among_its_256():
    plan = make_plan(replace(HYBRID, format="gguf"), CPU, limited(slots=250))
    assert (plan.backend.name, plan.spare_slots) == ("llamacpp", 6)


@pytest.mark.parametrize(("target", "draft"), [(HYBRID, FACTS_1B), (FACTS_8B, HYBRID)])
def test_a_recurrent_model_has_no_draft_and_is_none(target, draft):
    with pytest.raises(PlanError, match="recurrent state"):
        with_draft(make_plan(target, GPU, PlanOptions()), draft)


def test_only_backends_that_can_run_the_model_are_listed_or_advised():
    assert runs_on(HYBRID, PlanOptions()) == {"cpu": ["torch"], "gpu": ["torch"]}
    assert runs_on(AWQ, PlanOptions())["tpu"] == ["jax", "torch-xla"]
    assert runs_on(AWQ, PlanOptions())["gpu"] == ["torch", "llamacpp", "jax"]
    for backend in ("auto", "torch", "jax"):
        with pytest.raises(PlanError, match=r"; use torch \(on a CPU or GPU\)\.$"):
            make_plan(HYBRID, TPU, PlanOptions(backend))
    with pytest.raises(PlanError, match="recurrent layers"):
        make_plan(HYBRID, TPU, PlanOptions())


@pytest.mark.parametrize(
    ("hardware", "options", "weight_type", "gigabytes"),
    [
        (GPU, PlanOptions(), "AWQ", 5.7),
        (GPU, PlanOptions(quantize="awq_marlin"), "AWQ", 5.7),
        (GPU, PlanOptions(dtype="bfloat16"), "BF16", 16.1),
        (TPU, PlanOptions(), "BF16", 16.1),
        (CPU, PlanOptions(quantize="awq"), "Q8_0", 8.5),
        (CPU, PlanOptions("torch"), "F32", 32.1),
    ],
)
def test_quantized_weights_are_sized_as_what_they_become(hardware, options, weight_type, gigabytes):
    plan = make_plan(AWQ, hardware, options)
    assert plan.weight_type == weight_type
    assert plan.needs.weights == pytest.approx(gigabytes * 1e9, rel=0.02)


@pytest.mark.parametrize("facts", [FACTS_8B, AWQ])
def test_no_checkpoint_is_quantized_to_a_stored_format(facts):
    with pytest.raises(OptionError, match=f"--quantize gptq .* this one is {facts.weight_type}"):
        make_plan(facts, GPU, PlanOptions(quantize="gptq"))


@pytest.mark.parametrize("facts", [HYBRID, WINDOWED, LATENT, replace(HYBRID, kv_groups=())])
def test_the_facts_pass_through_the_status_unchanged(facts):
    stored = InspectedModel.model_validate(dataclasses.asdict(facts)).to_json()
    assert ModelFacts.from_report(json.loads(InspectedModel(**stored).as_report())) == facts
