"""The plan that `arriero serve` makes, for the devices that it finds."""

import logging
from dataclasses import replace

import pytest
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from arriero.backends.hardware import Accelerator
from arriero.cli.options import ServeOptions
from arriero.cli.planning import choose_plan
from arriero.errors import OptionError, Reason
from arriero.planning.backends import BACKENDS
from arriero.planning.errors import PlanError
from arriero.planning.options import ExpectedPlan
from arriero.planning.reports import DepartureError, encode_plan
from arriero.planning.weight_types import GGUF_TYPES, KV_CACHE_BITS, least_weight_bytes, stored_as
from arriero.units import GIB
from tests.support.llamas import FACTS_8B, FACTS_Q4, LLAMA31_8B, facts_of
from tests.support.plans import installed

GPU, TPU = Accelerator("gpu", "NVIDIA L4", 2), Accelerator("tpu", "TPU v5e", 4)
T4 = Accelerator("gpu", "Tesla T4", 1, bfloat16=False)
GEMMA, GEMMA_GGUF = (replace(facts, architecture="gemma2") for facts in (FACTS_8B, FACTS_Q4))
WINDOWED = replace(FACTS_8B, architecture="mistral", sliding_window=4096)


def choose(found, facts=FACTS_8B, unusable=(), told=None, **options):
    plan = told and encode_plan(ExpectedPlan(*told, "gpu", "id"))
    return choose_plan(facts, ServeOptions("m", plan=plan, **options), found, installed(*unusable))


@pytest.mark.parametrize(
    ("found", "hosts", "gguf", "llama", "gemma"),
    [
        (None, 1, "llamacpp", "llamacpp", "torch"),
        (GPU, 1, "llamacpp", "torch", "torch"),
        (TPU, 1, "jax", "jax", "torch-xla"),
        (None, 2, "jax", "jax", "torch"),
        (GPU, 2, "torch", "torch", "torch"),
    ],
)
def test_the_backend_follows_the_device_and_the_model(found, hosts, gguf, llama, gemma):
    plans = [choose(found, facts, hosts=hosts) for facts in (FACTS_Q4, FACTS_8B, GEMMA)]
    assert [plan.backend.name for plan in plans] == [gguf, llama, gemma]
    assert {plan.hardware.kind for plan in plans} == {found.kind if found else "cpu"}


@pytest.mark.parametrize(
    ("found", "more", "kind", "reason", "warns"),
    [
        (None, {}, "cpu", "no TPU or NVIDIA GPU", False),
        (GPU, {"device": "cpu"}, "cpu", "--device", False),
        (GPU, {"device": "gpu", "quantize": "Q4_0"}, "gpu", "2 x NVIDIA L4", False),
        (GPU, {"unusable": ["torch"]}, "gpu", "NVIDIA L4, but no torch", False),
        (T4, {}, "gpu", "Tesla T4, but torch's kernels need a GPU of compute capability 8", False),
        (GPU, {"unusable": ["torch", "llamacpp"]}, "cpu", "no torch and no llamacpp", True),
        (TPU, {"facts": GEMMA_GGUF}, "cpu", "lacks the architecture 'gemma2'", True),
    ],
)
def test_llamacpp_is_chosen_with_a_reason(found, more, kind, reason, warns, caplog):
    caplog.set_level("INFO", "arriero")
    plan = choose(found, **more)
    assert (plan.backend.name, plan.hardware.kind) == ("llamacpp", kind)
    [record] = caplog.records
    assert reason in record.message
    assert (record.levelno == logging.WARNING) == warns


@pytest.mark.parametrize(
    ("more", "backend"),
    [
        ({}, "native"),
        ({"quantize": "Q4_K_M", "n_threads": 3, "host_cache_tokens": 0}, "native"),
        ({"facts": FACTS_8B, "backend": "native"}, "native"),
        ({"facts": FACTS_8B}, "llamacpp"),  # As an earlier release inspected it.
        ({"facts": replace(FACTS_Q4, native_kernels=False)}, "llamacpp"),
        ({"quantize": "Q2_K"}, "llamacpp"),
        ({"unusable": ["native"]}, "llamacpp"),
        ({"type_k": "q8_0"}, "llamacpp"),
        ({"use_mlock": True}, "llamacpp"),
    ],
)
def test_a_cpu_takes_native_and_leaves_the_rest_to_llamacpp(more, backend):
    asked = {"facts": replace(FACTS_8B, native_kernels=True)} | more
    assert choose(None, **asked).backend.name == backend


def test_a_demanded_backend_that_the_cpu_cannot_run_is_named():
    with pytest.raises(PlanError, match=r"native backend cannot be used.*another backend"):
        choose(None, backend="native", unusable=["native"])


@pytest.mark.parametrize("facts", [FACTS_8B, FACTS_Q4, facts_of(LLAMA31_8B | {"vocab_size": 999})])
def test_native_fits_a_pod_that_an_earlier_operator_sized_for_llamacpp(facts):
    ours, theirs = (choose(None, facts, backend=name).needs for name in ("native", "llamacpp"))
    assert ours.total(8192) <= theirs.total(8192)


@pytest.mark.parametrize(
    ("backend", "device", "found", "message"),
    [
        ("llamacpp", "gpu", None, "no GPU"),
        ("llamacpp", "tpu", GPU, "no TPU"),
        ("llamacpp", "gpu", GPU, "no llamacpp"),
        ("llamacpp", "tpu", TPU, "no TPU support"),
        ("torch", "tpu", TPU, "no TPU support"),
        ("torch-xla", "gpu", GPU, "no GPU support"),
    ],
)
def test_a_demanded_accelerator_is_never_swapped_for_the_cpu(backend, device, found, message):
    with pytest.raises(OptionError, match=message):
        choose(found, backend=backend, device=device, unusable=["llamacpp"])


@pytest.mark.parametrize(
    ("found", "more", "reason", "message"),
    [
        (None, {"max_batch_size": 257}, Reason.LIMIT_EXCEEDED, "--max-batch-size is 257.* 256"),
        (
            None,
            {"max_total_tokens": 131073},
            Reason.LIMIT_EXCEEDED,
            "131073 tokens, and the model's is 131072",
        ),
        (
            None,
            {"facts": WINDOWED, "max_input_tokens": 4096},
            Reason.LIMIT_EXCEEDED,
            "--backend torch",
        ),
        (None, {"facts": FACTS_Q4, "dtype": "float16"}, Reason.UNSUPPORTED_WEIGHT_TYPE, "is fixed"),
        (None, {"quantize": "int8"}, Reason.UNSUPPORTED_WEIGHT_TYPE, "--quantize int8"),
        (TPU, {"quantize": "Q4_0"}, Reason.UNSUPPORTED_WEIGHT_TYPE, "use one of BF16, INT8"),
        (None, {"facts": GEMMA, "backend": "jax"}, Reason.UNSUPPORTED_ARCHITECTURE, "use torch"),
        (None, {"facts": GEMMA_GGUF, "hosts": 2}, Reason.CANNOT_SPLIT, "cannot span hosts"),
        (GPU, {"num_shard": 4}, Reason.CANNOT_SPLIT, "there are 2 GPUs"),
    ],
)
def test_a_refusal_has_a_typed_reason(found, more, reason, message):
    with pytest.raises(PlanError, match=message) as caught:
        choose(found, **more)
    assert caught.value.reason is reason


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"backend": "torch"}, "too old.* 8.0 or more; set --backend llamacpp"),
        ({"backend": "torch", "facts": GEMMA}, "'gemma2' in safetensors; use a newer GPU"),
        ({"device": "gpu", "facts": GEMMA}, "too old.*--device cpu"),
        ({"device": "gpu", "hosts": 2}, "too old.*llamacpp backend cannot span hosts"),
    ],
)
def test_a_t4_never_runs_torch(more, message):
    with pytest.raises(PlanError, match=message):
        choose(T4, **more)


def test_on_a_t4_llamacpp_keeps_bfloat16_only_where_it_was_told_to():
    assert choose(T4).weight_type == "F16"
    assert choose(T4, told=("llamacpp", "BF16")).weight_type == "BF16"
    assert choose(T4, replace(FACTS_Q4, weight_type="BF16")).weight_type == "BF16"


def test_one_backends_limits_do_not_bind_the_others():
    plan = choose(GPU, WINDOWED, max_batch_size=1024, max_total_tokens=16384)
    assert (plan.context_tokens, plan.step_outputs) == (16384, 1024)


def test_by_default_a_model_takes_the_devices_that_it_divides_over(caplog):
    assert choose(replace(GPU, count=3)).devices == 2
    assert "uses only 2 of 3 devices" in caplog.text


def test_rows_for_scoring_prompts_give_way_to_the_kv_cache_that_was_asked_for():
    plan = choose(None, max_batch_size=8, max_batch_total_tokens=8192)
    least = plan.needs.total(8192)
    assert [plan.fit(memory).step_outputs for memory in (least, least + GIB)] == [8, 64]
    with pytest.raises(PlanError) as caught:
        plan.fit(least - 1)
    assert caught.value.reason is Reason.INSUFFICIENT_MEMORY


@pytest.mark.parametrize("told", [("llamacpp", "BF16"), ("torch", "F16"), ("jax", "BF16")])
def test_a_pod_follows_its_plan_where_it_would_have_chosen_otherwise(told):
    plan = choose(GPU, told=told)
    assert (plan.backend.name, plan.weight_type) == told


@pytest.mark.parametrize(
    ("found", "more", "actual", "why"),
    [
        (GPU, {"unusable": ["torch"]}, ("llamacpp", "BF16"), "no torch"),
        (GPU, {"device": "cpu"}, ("llamacpp", "Q8_0"), "runs on the CPU"),
        (T4, {}, ("llamacpp", "F16"), "compute capability 8.0"),
        (GPU, {"quantize": "q4_0"}, ("llamacpp", "Q4_0"), "own arguments"),
        (GPU, {"told": ("future", "FP8")}, ("torch", "BF16"), "no backend 'future'"),
    ],
)
def test_a_pod_that_cannot_follow_its_plan_names_one_that_it_can(found, more, actual, why):
    with pytest.raises(DepartureError, match=why) as caught:
        choose(found, **{"told": ("torch", "BF16")} | more)
    departure = caught.value.departure
    assert (departure.backend, departure.weight_type, departure.told.id) == (*actual, "id")
    assert choose(found, **more | {"told": actual}).weight_type == actual[1]


def test_every_option_of_a_backend_is_an_option_of_serve():
    named = {name for backend in BACKENDS.values() for name in backend.options}
    assert named <= ServeOptions.__annotations__.keys()


def test_the_sizes_of_the_types_are_ggmls():
    def bits(name):
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[name[:4] if "_K_" in name else name]]
        return 8 * size / weights

    assert {name: bits(name) for name in KV_CACHE_BITS} == KV_CACHE_BITS
    for name in GGUF_TYPES:
        least = least_weight_bytes(FACTS_8B, name)
        assert least == int(FACTS_8B.parameters * bits(name) / 8)
        assert least <= stored_as(FACTS_8B, name).weight_bytes
