"""What each backend can do. Nothing else in the runtime or the operator states this.

CONTRIBUTING.md shows how to add an entry.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from arriero.planning import architectures, memory
from arriero.planning.facts import ModelFacts, Task
from arriero.planning.hardware import DeviceKind
from arriero.planning.options import PlanOptions
from arriero.planning.steps import GPU_STEPS, TPU_STEPS, StepSize
from arriero.planning.weight_types import GGUF_TYPES, NATIVE_TYPES

ImageVariant = Literal["cpu", "cuda", "tpu", "xla"]

MAX_SLOTS = 1024  # Our own bound on max_batch_size. A step must fit one message between hosts.
_TPU_SLOTS = 512  # With 256 pages each, the page table fills half of a TPU's scalar memory.


@dataclass(frozen=True)
class DeviceSupport:
    """What a backend can do on one kind of device."""

    image: ImageVariant
    """The runtime image that has the backend, built for this device."""
    weight_types: tuple[str, ...]
    default_weight_type: str | None
    """None serves a BF16 or a quantized checkpoint as BF16, and any other as F16."""
    priority: int | None
    """`auto` takes the backend with the lowest that can load the model. None is never automatic."""
    is_fallback: bool = False
    """`auto` also takes it when the first choice lacks the weight type or an option, or cannot
    start."""
    max_slots: int = MAX_SLOTS
    fills_memory: bool = False
    """Unless a size is given, the KV cache takes all of the device's free memory."""
    larger_steps: tuple[StepSize, ...] = ()
    """What the default step and slots may grow to, out of memory that the KV cache would fill."""
    needs_ampere: bool = False
    """Its kernels need a GPU of compute capability 8.0 or more, as Triton's do."""
    keeps_quantized: bool = False
    """Quantized safetensors stay so in memory. If not, they are converted like any others."""
    pooling_step_tokens: int = 512
    """The default step of an embedder or a reranker. On a CPU, a larger one leaves the caches."""


@dataclass(frozen=True)
class BackendSpec:
    name: str
    entrypoint: str
    """Its `arriero.backends.loading.Entrypoint` class, as module:name. Imported once chosen."""
    devices: Mapping[DeviceKind, DeviceSupport]
    loads: Callable[[ModelFacts], bool]
    """Whether it implements the model's architecture, in the model's format."""
    memory_needs: Callable[[ModelFacts, DeviceKind, int, int, PlanOptions], memory.MemoryNeeds]
    is_automatic: Callable[[ModelFacts], bool] = lambda facts: True
    """Whether `auto` may take it for a model that it loads."""
    runs_gguf: bool = False
    """It runs GGUF files as they are, and converts safetensors to GGUF on disk first.

    Other backends dequantize a GGUF as they load it, so `auto` prefers this one for a GGUF.
    """
    sliding_window: bool = False
    """It implements the sliding window of a safetensors model. If not, the context ends there."""
    pools_windows: bool = False
    """Its layers with a window keep little more than that window of each sequence."""
    bounds_spare_slots: bool = False
    """Slots for cached prefixes count towards a device's `max_slots`."""
    scratch_slots: int = 0
    """Further recurrent states, which a step's padding writes to."""
    multi_device: bool = False
    """It splits a model over a host's accelerators. If not, it uses only the first."""
    split_problem: Callable[[ModelFacts, int], str | None] = lambda facts, devices: None
    """Why it cannot split the model over so many devices."""
    multi_host: bool = False
    loads_on_host: bool = False
    """The weights are whole in host memory before they move to the accelerator."""
    trims_heap: bool = False
    """Its steps make no large allocations, so the server can return freed memory at once."""
    options: tuple[str, ...] = ()
    """The options of `arriero serve` that only this backend takes."""


def _native_or_transformers(facts: ModelFacts) -> bool:
    """Reading the facts refuses the safetensors that torch cannot run."""
    return facts.format == "safetensors" or architectures.is_native(facts)


_FLOATS = ("BF16", "F16", "F32")
_LLAMA_MAX_SEQ = 256

_SPECS = (
    BackendSpec(
        name="native",
        entrypoint="arriero.backends.native.entrypoint:Native",
        devices={"cpu": DeviceSupport("cpu", NATIVE_TYPES, "Q8_0", 5)},
        loads=lambda facts: architectures.is_native(facts) and facts.native_kernels is not False,
        memory_needs=memory.native_needs,
        # So a service that an earlier release inspected keeps its backend, and its pods.
        is_automatic=lambda facts: bool(facts.native_kernels),
        runs_gguf=True,
        sliding_window=True,
        trims_heap=True,
    ),
    BackendSpec(
        name="llamacpp",
        entrypoint="arriero.backends.llamacpp.entrypoint:LlamaCpp",
        devices={
            "cpu": DeviceSupport(
                "cpu", GGUF_TYPES, "Q8_0", 10, is_fallback=True, max_slots=_LLAMA_MAX_SEQ
            ),
            "gpu": DeviceSupport(
                "cuda", GGUF_TYPES, None, 20, is_fallback=True, max_slots=_LLAMA_MAX_SEQ
            ),
        },
        loads=lambda facts: facts.format == "gguf" or architectures.is_native(facts),
        memory_needs=memory.llamacpp_needs,
        runs_gguf=True,
        trims_heap=True,
        pools_windows=True,
        bounds_spare_slots=True,
        multi_device=True,
        options=(
            *("n_threads_batch", "max_physical_batch_total_tokens", "n_gpu_layers", "split_mode"),
            *("numa", "disable_mmap", "use_mlock", "disable_offload_kqv"),
            *("disable_flash_attention", "type_k", "type_v", "host_cache_tokens"),
        ),
    ),
    BackendSpec(
        name="jax",
        entrypoint="arriero.backends.jax.entrypoint:Jax",
        devices={
            "cpu": DeviceSupport("tpu", (*_FLOATS, "INT8"), "F32", 20),
            "gpu": DeviceSupport("cuda", (*_FLOATS, "INT8"), "BF16", None, fills_memory=True),
            "tpu": DeviceSupport(
                "tpu",
                ("BF16", "INT8"),
                "BF16",
                10,
                max_slots=_TPU_SLOTS,
                fills_memory=True,
                larger_steps=TPU_STEPS,
            ),
        },
        loads=architectures.is_native,
        memory_needs=memory.jax_needs,
        multi_device=True,
        multi_host=True,
    ),
    BackendSpec(
        name="torch",
        entrypoint="arriero.backends.torch.entrypoint:Torch",
        devices={
            "cpu": DeviceSupport("cuda", _FLOATS, "F32", 30),
            "gpu": DeviceSupport(
                "cuda",
                _FLOATS,
                "BF16",
                10,
                fills_memory=True,
                larger_steps=GPU_STEPS,
                needs_ampere=True,
                keeps_quantized=True,
            ),
        },
        loads=_native_or_transformers,
        memory_needs=memory.torch_needs,
        sliding_window=True,
        pools_windows=True,
        scratch_slots=1,
        multi_device=True,
        split_problem=architectures.tensor_parallel_problem,
        multi_host=True,
        options=("num_shard",),
    ),
    BackendSpec(
        name="torch-xla",
        entrypoint="arriero.backends.torch.entrypoint:Torch",
        devices={
            "cpu": DeviceSupport("xla", _FLOATS, "F32", None),
            # No larger steps: each bucket compiles every layer, and every expert takes every token.
            "tpu": DeviceSupport(
                "xla", ("BF16",), "BF16", 20, max_slots=_TPU_SLOTS, fills_memory=True
            ),
        },
        loads=lambda facts: _native_or_transformers(facts) and not facts.torch_only,
        memory_needs=memory.xla_needs,
        sliding_window=True,
        loads_on_host=True,
    ),
)

BACKENDS = {spec.name: spec for spec in _SPECS}
BACKEND_CHOICES = ("auto", *BACKENDS)
WEIGHT_TYPES = tuple(
    dict.fromkeys(
        name for spec in _SPECS for each in spec.devices.values() for name in each.weight_types
    )
)
"""Every type that some backend can serve."""

_POOLING_SPECS = (
    replace(
        BACKENDS["native"],
        # It quantizes safetensors as it loads them, which our own code can do only to Q8_0.
        devices={"cpu": DeviceSupport("cpu", ("Q8_0", *_FLOATS), "Q8_0", 5)},
        loads=lambda facts: bool(facts.native_kernels) or _is_unmarked_native(facts),
        is_automatic=lambda facts: True,
        memory_needs=memory.native_pooling_needs,
    ),
    replace(
        BACKENDS["llamacpp"],
        devices={
            kind: replace(support, pooling_step_tokens=2048 if kind == "gpu" else 512)
            for kind, support in BACKENDS["llamacpp"].devices.items()
        },
        loads=lambda facts: facts.format == "gguf",
        memory_needs=memory.llamacpp_pooling_needs,
        multi_device=False,
        options=("n_gpu_layers", "numa", "disable_mmap", "use_mlock"),
    ),
    replace(
        BACKENDS["torch"],
        # With no kernels of ours, it runs on any GPU.
        devices={
            "cpu": DeviceSupport("cuda", _FLOATS, "F32", 30, is_fallback=True),
            "gpu": DeviceSupport("cuda", _FLOATS, None, 10, pooling_step_tokens=16384),
        },
        loads=lambda facts: facts.format == "safetensors",
        memory_needs=memory.torch_pooling_needs,
        multi_device=False,
        multi_host=False,
        options=(),
    ),
)
POOLING_BACKENDS = {spec.name: spec for spec in _POOLING_SPECS}
"""The backends that run embedders and rerankers, each on one device."""


def _is_unmarked_native(facts: ModelFacts) -> bool:
    """For facts from a release that did not say whether our kernels can run the model."""
    return facts.native_kernels is None and architectures.is_native(facts)


def backends_for(task: Task) -> Mapping[str, BackendSpec]:
    return BACKENDS if task == "generate" else POOLING_BACKENDS
