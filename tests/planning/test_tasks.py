"""The plans of embedders and rerankers, and the room for adapters."""

import dataclasses

import pytest

from arriero.cli.check import check_model, check_options
from arriero.cli.main import parse_serve_arguments
from arriero.cli.planning import plan_options
from arriero.errors import OptionError, Reason
from arriero.planning import adapters
from arriero.planning.draft import with_draft
from arriero.planning.errors import PlanError
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import Hardware
from arriero.planning.options import ExpectedPlan, PlanOptions, RequestedLimits
from arriero.planning.plan import make_plan
from arriero.planning.reports import encode_plan
from arriero.units import GIB, MIB
from tests.support.llamas import FACTS_1B, FACTS_8B

CPU = Hardware("cpu")
MINILM = ModelFacts(
    *("safetensors", "bert", None, 22_713_216, "F32", 90_852_864, 6, 384, 1536, 12, 12, 32),
    *(30522, 256, "none"),
    native_kernels=True,
    task="embed",
)
DECODER = dataclasses.replace(FACTS_1B, native_kernels=True, task="embed")


def plan(facts=MINILM, hardware=CPU, changes=None, **options):
    return make_plan(dataclasses.replace(facts, **changes or {}), hardware, PlanOptions(**options))


@pytest.mark.parametrize(
    ("hardware", "changes", "chosen"),
    [
        (CPU, {}, ("native", "Q8_0", "cpu")),
        (CPU, {"format": "gguf"}, ("native", "F32", "cpu")),
        (CPU, {"format": "gguf", "native_kernels": False}, ("llamacpp", "F32", "cpu")),
        (CPU, {"architecture": "mpnet", "native_kernels": False}, ("torch", "F32", "cuda")),
        (Hardware("gpu", 4), {}, ("torch", "F16", "cuda")),
        (Hardware("gpu", bfloat16=False), {"weight_type": "BF16"}, ("torch", "F16", "cuda")),
        (Hardware("gpu"), {"format": "gguf"}, ("llamacpp", "F32", "cuda")),
    ],
)
def test_an_encoder_gets_one_device_and_no_kv_cache(hardware, changes, chosen):
    made = plan(MINILM, hardware, changes)
    assert (made.backend.name, made.weight_type, made.support.image) == chosen
    assert (made.devices, made.kv_cache_tokens, made.needs.per_token) == (1, 0, 0)
    assert (made.context_tokens, made.converts) == (256, False)
    assert made.step_tokens >= 256


def test_a_tpu_is_passed_over():
    with pytest.raises(PlanError, match="no backend can embed on a TPU") as raised:
        plan(hardware=Hardware("tpu"))
    assert raised.value.reason is Reason.UNSUPPORTED_DEVICE


def test_the_longest_input_shrinks_to_the_memory_unless_it_was_asked_for():
    small = Hardware("cpu", memory_bytes=3 * GIB)
    assert plan(DECODER).context_tokens == DECODER.context_length
    fitted = plan(DECODER, small)
    assert 1024 <= fitted.context_tokens == fitted.step_tokens < DECODER.context_length
    assert fitted.total_bytes() <= 3 * GIB
    with pytest.raises(PlanError, match="step of 65536 tokens needs"):
        plan(DECODER, small, limits=RequestedLimits(context_tokens=65536))


def test_an_input_may_take_the_whole_context():
    assert plan(limits=RequestedLimits(min_context_tokens=257)).context_tokens == 256
    assert plan(limits=RequestedLimits(min_context_tokens=101)).context_tokens == 100


@pytest.mark.parametrize(
    ("task", "inputs", "total"),
    [("auto", 100, 100), ("auto", 100, 4096), ("embed", 100, 100), ("embed", 200, 100)],
)
def test_only_a_generator_needs_room_for_an_answer(task, inputs, total):
    flags = ["model", "--device=cpu", f"--max-input-tokens={inputs}", f"--max-total-tokens={total}"]
    options = parse_serve_arguments([*flags, f"--task={task}"])
    check_options(options)
    assert make_plan(MINILM, CPU, plan_options(options)).context_tokens == 100
    if inputs >= total:
        with pytest.raises(OptionError, match="must be below"):
            check_options(parse_serve_arguments([*flags, "--task=generate"]))
        with pytest.raises(OptionError, match="must be below"):
            check_model(parse_serve_arguments(flags), FACTS_1B, None, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "generate"}, "--task is generate, but the model is an encoder"),
        ({"task": "rerank"}, "has no head that scores a pair"),
        ({"backend": "jax"}, "jax backend cannot embed"),
        ({"backend": "llamacpp"}, "cannot embed with a model in safetensors"),
        ({"quantize": "Q4_K_M"}, "--quantize Q4_K_M is not supported"),
        ({"max_total_lora_rank": 8}, "[Aa]dapters work only on a model that generates"),
        ({"limits": RequestedLimits(kv_cache_tokens=512)}, "--max-batch-total-tokens sizes a KV"),
        ({"limits": RequestedLimits(context_tokens=257)}, "--max-total-tokens needs a context"),
    ],
)
def test_what_does_not_suit_an_encoder_is_refused_by_name(options, message):
    with pytest.raises(PlanError, match=message):
        plan(**options)


def test_an_embedder_takes_no_draft_model():
    with pytest.raises(PlanError, match="--draft-model has no use"):
        with_draft(plan(DECODER), FACTS_1B)


def test_the_task_flag_overrides_a_decoders_files():
    assert plan(DECODER, task="generate").kv_cache_tokens > 0
    assert plan(FACTS_1B, task="embed").pools


def test_a_pod_that_was_sized_before_there_were_tasks_goes_on_generating():
    told = encode_plan(ExpectedPlan("native", "Q8_0", "cpu", "id"))
    lines = (["m"], ["m", "--plan", told], ["m", "--plan", told, "--task=embed"])
    tasks = [make_plan(DECODER, CPU, plan_options(parse_serve_arguments(a))).task for a in lines]
    assert tasks == ["embed", "generate", "embed"]


@pytest.mark.parametrize(
    ("kind", "backend", "width"), [("cpu", "native", 2), ("cpu", "jax", 4), ("gpu", "torch", 2)]
)
def test_adapters_are_counted_in_the_memory(kind, backend, width):
    alone = plan(FACTS_8B, Hardware(kind), backend=backend)
    both = plan(
        FACTS_8B, Hardware(kind), {"lora_rank": 16}, backend=backend, max_total_lora_rank=48
    )
    # PEFT counts 41,943,040 weights for rank 16 on all of this model's linear layers.
    added = both.needs.total(0) - alone.needs.total(0)
    assert (alone.lora_ranks, both.lora_ranks) == (0, 64)
    assert 0 <= added - 4 * 41_943_040 * width <= 64 * MIB


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"{}", "not a JSON list"),
        (b"[1]", "not a JSON list"),
        (b"[" * 100_000, "not a JSON list"),
        (b'[{"name": "a", "source": 5}]', "entry 1 has no text as its source"),
        (b'[{"name": "a", "source": "s"},\n]', "line 2 column 1|line 1 column 30"),
        (b'[{"name": "a b", "source": "s"}]', "'a b' is no name"),
        (b'[{"name": "a", "source": "s"}, {"name": "a", "source": "t"}]', "Two adapters"),
    ],
    ids=range(7),
)
def test_a_bad_list_of_adapters_says_what_is_wrong(text, message):
    with pytest.raises(OptionError, match=message):
        adapters.decode_entries(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_adapters_reads_however_it_was_saved(encoding):
    entries = [adapters.AdapterEntry("a/b", "hf://a/b", "main"), adapters.AdapterEntry("c", "/c")]
    text = adapters.encode_entries(entries) + "\r\n"
    assert adapters.decode_entries(text.encode(encoding)) == entries
