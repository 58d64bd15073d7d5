"""Embedders and rerankers: where they go, what their pods are told, and what is refused."""

import dataclasses
import json

import pytest

from arriero.planning.facts import ModelFacts
from arriero_operator.api.records import InspectedModel
from arriero_operator.api.spec import InvalidSpecError
from arriero_operator.objects.quantities import DISK, GIB
from arriero_operator.render.check_job import render_check_job
from arriero_operator.render.pod import render_pod
from tests.operator.simulation import Simulation
from tests.operator.specs import model, templated
from tests.operator.test_check import _logging_stays, refusal  # noqa: F401 - a fixture
from tests.operator.test_kubectl_plugin import cluster, manifest, plan  # noqa: F401 - a fixture
from tests.operator.test_render import OWNER
from tests.operator.test_search import reasons
from tests.operator.world import CONFIG, World, request_of
from tests.support.llamas import FACTS_8B
from tests.support.nodes import cpu, h100, l4, t4, tpu

MINILM = ModelFacts(
    *("safetensors", "bert", "abc", 22_713_216, "F32", 90_852_864),
    *(6, 384, 1536, 12, 12, 32, 30522, 256, "none"),
    native_kernels=True,
    task="embed",
)
RERANKER = dataclasses.replace(MINILM, task="rerank", context_length=512)
GGUF = dataclasses.replace(MINILM, format="gguf", weight_type="Q8_0", weight_bytes=25_000_000)
GENERATOR = dataclasses.replace(FACTS_8B, context_length=32768)
DECODER = dataclasses.replace(FACTS_8B, task="embed", native_kernels=True)


def placed(node, facts, **spec):
    request = request_of(facts, **spec)
    placement = World(node).place(facts=facts, **spec).placement
    return placement, render_pod("llm", request, placement.pool, CONFIG)


def flags_of(template):
    arguments = template["spec"]["containers"][0]["args"]
    return dict(each[2:].split("=", 1) for each in arguments if "=" in each)


@pytest.mark.parametrize(
    ("facts", "nodes", "expected"),
    [
        (MINILM, [cpu()], ("cpu", "native", "Q8_0")),
        (MINILM, [tpu("v5e", 1), cpu()], ("cpu", "native", "Q8_0")),
        (RERANKER, [tpu("v5e", 1), h100(), t4(4), cpu()], ("1 x t4", "torch", "F16")),
        (GGUF, [l4(), cpu()], ("1 x l4", "llamacpp", "Q8_0")),
        (DECODER, [t4(4), cpu()], ("cpu", "native", "Q8_0")),  # Two T4s would hold it.
    ],
)
def test_it_takes_one_device_that_can_run_it(facts, nodes, expected):
    placement = World(*nodes).place(facts=facts).placement
    assert (placement.hardware, placement.backend, placement.weight_type) == expected
    assert placement.kv_cache_tokens is None


def test_what_is_passed_over_has_a_reason():
    hardware = [{"kind": "tpu"}, {"kind": "gpu", "count": 2}, {"kind": "gpu", "hosts": 2}]
    decision = World(tpu("v5e", 1), l4(2), l4(2)).place(facts=MINILM, hardware=hardware)
    why = " ".join(reasons(decision).values())
    for part in ("no backend can embed on a TPU", "runs on one device", "cannot span hosts"):
        assert part in why
    assert "inputs have up to 256 tokens" in decision.problem
    assert "KV cache" not in decision.problem
    assert "the model needs" in reasons(World(t4(4)).place(facts=DECODER))["1 x t4"]


@pytest.mark.parametrize(
    ("node", "facts", "spec", "longest"),
    [
        (cpu(), MINILM, {}, 256),
        (cpu(), RERANKER, {"limits": {"maxInputTokens": 512, "maxBatchSize": 8}}, 512),
        (cpu(), MINILM, {"limits": {"maxTotalTokens": 100}}, 100),
        (cpu(), MINILM, {"limits": {"maxInputTokens": 64, "maxTotalTokens": 100}}, 64),
        (cpu(), MINILM, {"resources": {"limits": {"memory": "1Gi"}}}, 256),
        (cpu(), GGUF, {"backend": "llamacpp"}, 256),
        (t4(), RERANKER, {}, 512),
        (l4(), GGUF, {}, 256),
        (h100(), dataclasses.replace(DECODER, context_length=32768), {}, 32768),
        (h100(), GENERATOR, model(task="embed"), 32768),
        (h100(), GENERATOR, {"args": ["--embeddings"]}, 32768),
    ],
)
def test_the_runtime_takes_what_its_pod_is_told(tmp_path, node, facts, spec, longest):
    placement, template = placed(node, facts, **spec)
    flags = flags_of(template)
    assert flags["task"] == (facts.task or "embed")
    assert int(flags["max-input-tokens"]) == placement.context_tokens == longest
    assert int(flags["max-batch-prefill-tokens"]) >= longest
    assert not flags.keys() & {"max-total-tokens", "max-batch-total-tokens", "host-cache-tokens"}
    inspected = InspectedModel(**dataclasses.asdict(facts))
    assert refusal(tmp_path, render_check_job(OWNER, template, inspected, placement.pool)) is None


@pytest.mark.parametrize(
    "args",
    [["--max-total-tokens=256"], ["--max-input-tokens=64"], ["--task=auto"]],
)
def test_args_override_what_an_embedders_pod_is_told(tmp_path, args):
    placement, template = placed(cpu(), MINILM, args=args)
    assert len(flags_of(template).keys() & {"max-input-tokens", "max-total-tokens"}) == 1
    inspected = InspectedModel(**dataclasses.asdict(MINILM))
    assert refusal(tmp_path, render_check_job(OWNER, template, inspected, placement.pool)) is None


@pytest.mark.parametrize(
    ("node", "spec"),
    [(l4(), {}), (cpu(memory="16Gi"), {}), (cpu(), {"resources": {"limits": {"memory": "16Gi"}}})],
)
def test_a_long_input_is_shortened_to_the_memory_but_not_below_the_usual(tmp_path, node, spec):
    placement, template = placed(node, DECODER, **spec)
    assert 8192 <= placement.context_tokens < DECODER.context_length
    assert placement.needed_bytes <= (placement.pool.device_memory_bytes or 16 * GIB)
    inspected = InspectedModel(**dataclasses.asdict(DECODER))
    assert refusal(tmp_path, render_check_job(OWNER, template, inspected, placement.pool)) is None


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"tgiRouter": {"image": "tgi"}}, "spec.tgiRouter: remove it"),
        (model(draft={"source": "hf://org/small"}), "spec.model.draft: remove it"),
        (model(adapters=[]), "spec.model.adapters: remove it"),
        (templated(), "spec.model.chatTemplate: remove it"),
        ({"limits": {"kvCacheTokens": 512}}, "spec.limits.kvCacheTokens: remove it"),
        ({"limits": {"maxNewTokens": 8}}, "spec.limits.maxNewTokens: remove it"),
        ({"limits": {"maxInputTokens": 257}}, "maxInputTokens: lower it, as the model takes 256"),
        (model(task="generate"), "model.task is generate, but the model is an encoder"),
        (model(task="rerank"), "model.task is rerank, but the model has no head"),
    ],
)
def test_what_does_not_suit_the_inspected_model_is_refused_by_name(spec, words):
    with pytest.raises(InvalidSpecError, match=words):
        request_of(MINILM, **spec)


def test_the_status_shows_the_task_and_a_new_task_is_sized_again():
    sim = Simulation([l4(2)], {})
    sim.run(40)
    before = sim.resource["status"]
    assert before["task"] == "generate"
    assert not before["model"].keys() & {"task", "loraRank"}
    sim.edit(**model(task="embed"))
    sim.run(100)
    status = sim.resource["status"]
    assert (sim.health[0], status["task"], status["model"]) == ("Ready", "embed", before["model"])
    assert "kvCacheTokens" not in status["placement"]
    assert status["placement"]["basis"] != before["placement"]["basis"]


def test_the_plan_shows_the_task_and_the_room_for_adapters(plan, capsys):  # noqa: F811
    report = dataclasses.asdict(MINILM)
    assert plan(cluster(tpu("v5e", 1), cpu()), [manifest()], facts=report) == 0
    shown = capsys.readouterr().out
    for part in ("23M parameters", "embed on a TPU", "up to 256 tokens, in steps of 512"):
        assert part in shown
    assert plan(cluster(cpu()), [manifest()], "-ojson", facts=report) == 0
    assert json.loads(capsys.readouterr().out)[0]["task"] == "embed"
    assert plan(cluster(h100()), [manifest(**model(adapters=[]))]) == 0
    assert "for ranks that sum to 128" in capsys.readouterr().out


def test_adapters_count_in_memory_and_on_disk():
    def size(facts=FACTS_8B, **spec):
        return request_of(facts, **spec).size(World(cpu()).place().placement.pool)

    plain, weights = size(), 256 * FACTS_8B.lora_parameters_per_rank
    roomy = size(**model(adapters=[]), limits={"maxTotalLoraRank": 256})
    assert roomy.requests["memory"] - plain.requests["memory"] >= 2 * weights
    assert roomy.requests[DISK] - plain.requests[DISK] >= 4 * weights

    tuned = dataclasses.replace(FACTS_8B, lora_rank=16)
    assert size(tuned).needed_bytes > plain.needed_bytes
    assert size(tuned, **model("pvc://tuned")).disk_bytes == size(tuned).disk_bytes
    with pytest.raises(InvalidSpecError, match=r"spec\.tgiRouter"):
        size(tuned, tgiRouter={"image": "tgi"})
