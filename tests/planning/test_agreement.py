"""Whatever the operator places, the runtime accepts with the same backend, types and sizes.

Each side runs its own real path. The operator gets the inspect report and nodes, and renders a pod.
The runtime parses that pod's arguments, and sizes itself for the devices that the pod would see.
"""

import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest

from arriero.backends import host
from arriero.backends.hardware import Accelerator
from arriero.backends.llamacpp import entrypoint, loader
from arriero.backends.paged.sizing import paged_capacity
from arriero.cli.inspection import report_of
from arriero.cli.planning import backend_options, choose_plan
from arriero.planning.backends import BACKENDS
from arriero.planning.hardware import USABLE_DEVICE_SHARE, Hardware
from arriero.planning.options import PlanOptions
from arriero.planning.plan import make_plan
from arriero.units import GIB, MIB
from arriero_operator.api.records import InspectedModel
from arriero_operator.api.spec import InvalidSpecError
from arriero_operator.objects.quantities import amounts
from arriero_operator.render.pod import render_pod
from tests.operator.specs import model
from tests.operator.world import CONFIG, World, request_of
from tests.planning.test_layouts import AWQ, HYBRID, LATENT, WINDOWED
from tests.support import nodes
from tests.support.llamas import FACTS_8B, FACTS_70B, FACTS_Q4, LLAMA31_8B, facts_of
from tests.support.plans import installed, serve_options_of

SMALL = facts_of(
    LLAMA31_8B
    | {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    | {"num_key_value_heads": 3, "vocab_size": 49152, "max_position_embeddings": 8192}
)
MISTRAL = replace(FACTS_8B, architecture="mistral", context_length=32768, sliding_window=4096)
GEMMA_GGUF = replace(FACTS_Q4, architecture="gemma2")
MODELS = [
    *(SMALL, FACTS_8B, FACTS_70B, FACTS_Q4, MISTRAL, GEMMA_GGUF),
    replace(FACTS_8B, weight_type="F16", context_length=3000, revision=None),
    replace(FACTS_Q4, llamacpp_only="partial RoPE"),
    replace(FACTS_8B, architecture="gemma2"),
    replace(FACTS_8B, architecture="gpt2"),
    replace(FACTS_8B, architecture="phi3"),
    replace(FACTS_70B, architecture="mixtral", experts=6),
    *(AWQ, HYBRID, LATENT, WINDOWED),
    replace(FACTS_Q4, architecture="gemma3", kv_groups=WINDOWED.kv_groups),
    replace(FACTS_Q4, architecture="mamba", kv_groups=(), state_bytes=40 * MIB),
]
# The others are as a release without the native backend inspected them.
MODELS += [replace(facts, native_kernels=True) for facts in (SMALL, FACTS_8B, FACTS_Q4, MISTRAL)]
SHARED_H100 = nodes.discovered("NVIDIA-H100-80GB-HBM3-SHARED", 81559, replicas=2)
POOLS = [
    [nodes.cpu(64, "512Gi"), nodes.cpu(64, "512Gi")],
    *([make(count)] for make in (nodes.t4, nodes.l4) for count in (1, 4)),
    [nodes.h100()],
    [nodes.l4(4) for _ in range(4)],
    [nodes.gpu("shared", 2, SHARED_H100)],
    *([nodes.tpu(generation, chips)] for generation in ("v5e", "v6e") for chips in (1, 4, 8)),
    nodes.tpu_slice("v5e", "4x4", "slice"),
]
OPTIONS = [{"kind": "cpu"}, {"kind": "cpu", "hosts": 2}]
OPTIONS += [{"kind": "gpu", "type": "h100", "count": count} for count in (3, 4)]


def without_none(fields):
    return {name: value for name, value in fields.items() if value is not None}


def random_case(rng):
    """Uniform draws find tight memory limits far more often than Hypothesis does."""

    def sometimes(value):
        return rng.choice([None, value])

    facts, total = rng.choice(MODELS), sometimes(rng.randint(2, 20_000))
    limits = {
        "maxTotalTokens": total,
        "maxInputTokens": sometimes(rng.randint(1, (total or 10_000) - 1)),
        "maxBatchSize": rng.choice(
            [None, rng.randint(1, 70), rng.randint(1, 70), rng.randint(250, 600)]
        ),
    }
    # Near the size of the weights in one of the types, where the limit decides the KV cache.
    memory = int(facts.parameters * rng.choice([0.6, 1.06, 2, 4])) + rng.randint(0, 6 * GIB)
    quantization = rng.choice([None] * 8 + ["q4_k_m", "Q8_0", "int8", "F16", "BF16"])
    spec = model(**without_none({"quantization": quantization})) | {
        "backend": rng.choice(["auto"] * 6 + list(BACKENDS)),
        "limits": without_none(limits),
        "resources": {"limits": without_none({"memory": sometimes(memory)})},
        "hardware": rng.choice([[]] * 3 + [[option] for option in OPTIONS]),
    }
    return facts, [node for pool in (POOLS[0], *rng.sample(POOLS[1:], 2)) for node in pool], spec


def place(facts, cluster, spec):
    """Returns the placement and its pod, or None if the operator refuses."""
    report = report_of("model", make_plan(facts, Hardware("cpu"), PlanOptions()))
    fields = {"facts": InspectedModel.model_validate(report).facts, **spec}
    try:
        decision = World(*cluster).place(**fields)
    except InvalidSpecError:
        return None
    if not decision.deploy:
        return None
    template = render_pod("llm", request_of(**fields), decision.placement.pool, CONFIG)
    return decision.placement, template["spec"]


def start(facts, options, found, device_memory, limits):
    """Returns the runtime's plan, and the capacity that its backend would have."""
    cgroup = limits.get("memory", 512 * GIB) // 4096 * 4096
    plan = choose_plan(facts, options, found, installed())
    if plan.backend.name == "native":
        return plan, paged_capacity(
            plan.fit(cgroup), page_tokens=16, max_pages_per_sequence=1 << 30
        )
    if plan.backend.name != "llamacpp":
        plan = plan.fit(int(device_memory * USABLE_DEVICE_SHARE) if found else cgroup)
        return plan, paged_capacity(plan, page_tokens=128, max_pages_per_sequence=1024)
    free = [device_memory - 256 * MIB] * found.count if found else []
    chosen = entrypoint.settings_of(plan, backend_options(plan.backend, options), threads=1)
    with (
        mock.patch.object(host, "available_memory", return_value=cgroup),
        mock.patch.object(loader.library, "free_gpu_memory", return_value=free),
    ):
        chosen = loader.offloading_what_fits(plan, chosen)
        assert chosen.n_gpu_layers is None  # All layers are on the GPUs.
        return plan, loader.capacity_for(plan, chosen)


def check_agreement(facts, placement, pod):
    pool, options, found = placement.pool, serve_options_of(pod), None
    limits = amounts(pod["containers"][0]["resources"].get("limits", {}))
    if pool.kind != "cpu":
        found = Accelerator(pool.kind, "device", limits[pool.resource], bfloat16=pool.type != "t4")
    plan, capacity = start(facts, options, found, pool.device_memory_bytes, limits)
    assert (plan.backend.name, plan.weight_type) == (placement.backend, placement.weight_type)
    untold = choose_plan(facts, replace(options, plan=None), found, installed())
    assert (untold.backend, untold.weight_type) == (plan.backend, plan.weight_type)
    assert capacity.sequence_tokens == placement.context_tokens
    assert capacity.total_tokens == placement.kv_cache_tokens
    assert plan.devices == (placement.pool.ways if plan.backend.multi_device else 1)
    requests = amounts(placement.requests)
    assert requests["ephemeral-storage"] >= plan.disk_bytes(downloads=True)


@pytest.mark.slow
def test_whatever_the_operator_places_the_runtime_accepts():
    seen = Counter()

    for seed in range(1000):
        facts, cluster, spec = random_case(random.Random(seed))
        if placed := place(facts, cluster, spec):
            try:
                check_agreement(facts, *placed)
            except Exception as error:
                error.add_note(f"Seed {seed}: {spec} on {placed[0].hardware}, for {facts}")
                raise
            seen[placed[0].backend, placed[0].pool.kind] += 1
    # An operator that placed nothing would pass otherwise.
    assert seen.total() > 300, seen
    assert {backend for backend, _ in seen} == set(BACKENDS)
    assert {kind for _, kind in seen} == {"cpu", "gpu", "tpu"}


CPU, L4, V6E = nodes.cpu(), nodes.l4(), nodes.tpu("v6e", 1)
FOUR = {"hardware": [{"kind": "gpu", "count": 4}]}


def limited(gibibytes, batch):
    return {
        "limits": {"maxBatchSize": batch},
        "resources": {"limits": {"memory": f"{gibibytes}Gi"}},
    }


@pytest.mark.parametrize(
    ("facts", "cluster", "spec", "expected"),
    [
        (GEMMA_GGUF, [V6E, L4], {}, ("1 x l4", "llamacpp", "Q4_K_M", 8192)),
        (GEMMA_GGUF, [V6E, CPU], {}, ("cpu", "llamacpp", "Q4_K_M", 8192)),
        (
            replace(FACTS_Q4, llamacpp_only="partial RoPE"),
            [V6E, CPU],
            {},
            ("cpu", "llamacpp", "Q4_K_M", 8192),
        ),
        *(
            (FACTS_8B, [CPU], limited(n, 8), ("cpu", "llamacpp", "Q8_0", 8192))
            for n in (10, 11, 12)
        ),
        (SMALL, [nodes.t4()], {}, ("1 x t4", "llamacpp", "F16", 8192)),
        (MISTRAL, [L4], {}, ("1 x l4", "torch", "BF16", 8192)),
        (MISTRAL, [CPU], {}, ("cpu", "llamacpp", "Q8_0", 4096)),
        (replace(MISTRAL, native_kernels=True), [CPU], {}, ("cpu", "native", "Q8_0", 8192)),
        (
            replace(FACTS_8B, native_kernels=True),
            [CPU],
            {"args": ["--numa", "distribute"]},
            ("cpu", "llamacpp", "Q8_0", 8192),
        ),
        (
            MISTRAL,
            [V6E, L4],
            {"limits": {"maxTotalTokens": 8192}},
            ("1 x l4", "torch", "BF16", 8192),
        ),
        (
            FACTS_8B,
            [nodes.h100()],
            {"limits": {"maxBatchSize": 512}},
            ("1 x h100", "torch", "BF16", 8192),
        ),
    ],
)
def test_cases_that_depend_on_one_backends_rules(facts, cluster, spec, expected):
    placement, pod = place(facts, cluster, spec)
    shown = placement.hardware, placement.backend, placement.weight_type, placement.context_tokens
    assert shown == expected
    check_agreement(facts, placement, pod)


@pytest.mark.parametrize(
    ("facts", "node", "spec", "reason"),
    [
        (GEMMA_GGUF, V6E, {}, "tpu: the jax backend lacks the architecture 'gemma2'"),
        (MISTRAL, CPU, {"limits": {"maxTotalTokens": 8192}}, "limits.maxTotalTokens needs a "),
        (
            FACTS_8B,
            CPU,
            {"limits": {"maxBatchSize": 257}},
            "limits.maxBatchSize is 257, and the llamacpp",
        ),
        (
            replace(FACTS_8B, architecture="gpt2"),
            nodes.l4(4),
            FOUR,
            "cannot split the architecture",
        ),
        (SMALL, nodes.t4(), {"backend": "torch"}, "1 x t4: the GPU is too old"),
        (replace(SMALL, architecture="gemma2"), nodes.t4(), {}, "compute capability 8.0"),
        (replace(FACTS_70B, architecture="mixtral", experts=6), nodes.l4(8), {}, "6 experts"),
    ],
)
def test_what_the_runtime_would_refuse_is_not_placed(facts, node, spec, reason):
    decision = World(node).place(facts=facts, **spec)
    assert not decision.deploy
    assert reason in decision.problem


def test_a_model_that_an_older_release_left_on_the_wrong_hardware_moves():
    world = World(V6E, L4)
    assert world.hardware(facts=FACTS_Q4) == "1 x v6e"
    world.start_pod(V6E)
    assert request_of(GEMMA_GGUF).basis == world.placements["llm"].basis
    assert world.hardware(facts=GEMMA_GGUF) == "1 x l4"


@pytest.mark.parametrize("node", [CPU, L4])
@pytest.mark.parametrize("facts", [WINDOWED, replace(WINDOWED, format="gguf")])
def test_a_pod_that_was_sized_without_its_windows_still_starts(facts, node):
    placement, pod = place(replace(facts, kv_groups=None), [node], limited(40, 4))
    pool = placement.pool
    found = Accelerator("gpu", "device", 1) if pool.kind == "gpu" else None
    limits = amounts(pod["containers"][0]["resources"]["limits"])
    _, capacity = start(facts, serve_options_of(pod), found, pool.device_memory_bytes, limits)
    assert capacity.window_tokens
    assert capacity.total_tokens >= placement.kv_cache_tokens
