"""How much memory serving a model takes, and how much KV cache a given amount leaves.

The operator sizes pods with this, and the runtime checks its own memory with it, so they agree.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from arriero.errors import OptionError
from arriero.planning.facts import ModelFacts
from arriero.planning.heads import HeadLayout
from arriero.units import GIB, MIB, format_bytes

DeviceKind = Literal["cpu", "gpu", "tpu"]

UNFIT = {  # Why a backend cannot use a kind of device.
    ("llamacpp", "tpu"): "llama.cpp has no TPU support",
    ("torch", "tpu"): "the torch backend has no TPU support, unlike torch-xla",
    ("torch-xla", "gpu"): "torch-xla has no GPU support, unlike torch",
}

GROUP_BACKENDS = ("jax", "torch")  # Those that can span hosts.

DEFAULT_WEIGHT_TYPE = "Q8_0"
JAX_WEIGHT_TYPES: dict[DeviceKind, tuple[str, ...]] = {
    "tpu": ("BF16", "INT8"),
    "gpu": ("BF16", "INT8", "F16", "F32"),
    "cpu": ("BF16", "INT8", "F16", "F32"),
}
TORCH_WEIGHT_TYPES: dict[DeviceKind, tuple[str, ...]] = {
    "tpu": ("BF16",),
    "gpu": ("BF16", "F16", "F32"),
    "cpu": ("BF16", "F16", "F32"),
}
DEFAULT_STEP_TOKENS = 512
DEFAULT_SLOTS = 128  # TGI's router admits as many requests by default.
USABLE_DEVICE_SHARE = 0.92  # The rest is for the driver, and for fragmentation.

# A change to a total changes the pods that the operator renders, and so restarts them.
_REQUEST_BYTES = 64 * MIB  # Bodies, and what they become. Every *_PROCESS_BYTES includes it.
_ACCELERATOR_REQUEST_BYTES = 512 * MIB  # The same, within `host_bytes`.
_PROCESS_BYTES = 136 * MIB + _REQUEST_BYTES  # Python, the servers and their connections.
_BYTES_PER_VOCABULARY_ENTRY = 1024  # The tokenizers, and the grammar engine's trie.
_MIN_POOL_TOKENS = 8192  # Lets short contexts run side by side.
_KV_GRANULE = 256  # Tokens. llama.cpp rounds its cache up to this.
# The KV cache is committed at start, so a default leaves room for whatever else runs here.
_DEFAULT_SHARE_OF_SPARE = 0.5
_CUDA_CONTEXT_BYTES = 256 * MIB
_JAX_PROCESS_BYTES = 1472 * MIB + _REQUEST_BYTES  # Most of it is the compiler's.
_TORCH_PROCESS_BYTES = 960 * MIB + _REQUEST_BYTES
_TORCH_DEVICE_BYTES = 512 * MIB  # Graphs, workspaces and NCCL's buffers. The driver has its own.
_TORCH_LOGIT_COPIES = 10  # Sorting adds indices of 64 bits.
_LOGIT_COPIES = 6  # That sampling on the device holds at once.
_QUANTIZER_BYTES = 512 * MIB  # Its blocks of rows, as read, in float32 and as written.

# Bits for each weight of the layers, at most. The K types mix in wider ones.
_BITS = {
    "F32": 32,
    "F16": 16,
    "BF16": 16,
    "Q8_0": 8.5,
    "Q6_K": 6.57,
    "Q5_K_M": 5.75,
    "Q5_K_S": 5.55,
    "Q5_1": 6,
    "Q5_0": 5.5,
    "Q4_K_M": 4.9,
    "Q4_K_S": 4.6,
    "Q4_1": 5,
    "Q4_0": 4.5,
    "Q3_K_L": 4.3,
    "Q3_K_M": 4,
    "Q3_K_S": 3.5,
    "Q2_K": 3.1,
}
_K_BLOCK = 256  # Rows that are no multiple of this fall back to a type of up to 8.5 bits.


@dataclass(frozen=True)
class MemoryNeeds:
    weights: int
    overhead: int
    per_token: int

    def total(self, kv_tokens: int) -> int:
        return self.weights + self.overhead + self.per_token * kv_tokens

    def tokens_within(self, available: int) -> int:
        """The largest KV cache that fits."""
        tokens = max(0, available - self.total(0)) // self.per_token
        return tokens - tokens % _KV_GRANULE


@dataclass(frozen=True)
class KvPlan:
    context_tokens: int
    """The most that one sequence holds."""
    pool_tokens: int
    """The most that all sequences hold together."""


def whole_granules(tokens: int) -> int:
    return tokens + -tokens % _KV_GRANULE


def default_backend(
    device: DeviceKind,
    is_gguf: bool,
    needs_transformers: bool,
    weight_type: str | None = None,
    hosts: int = 1,
) -> str:
    """`weight_type` is the one that was asked for."""
    if hosts > 1 and device != "tpu":
        return "torch" if needs_transformers or device == "gpu" else "jax"
    if device == "tpu":
        return "torch-xla" if needs_transformers else "jax"
    unquantized = not is_gguf and weight_type in (None, *TORCH_WEIGHT_TYPES[device])
    return "torch" if needs_transformers or (device == "gpu" and unquantized) else "llamacpp"


def default_weight_type(facts: ModelFacts, device: DeviceKind, backend: str) -> str:
    if backend != "llamacpp":
        return compute_type("INT8", device)
    if facts.format == "gguf":
        return facts.weight_type
    if device == "gpu":
        return "BF16" if facts.weight_type == "BF16" else "F16"
    return DEFAULT_WEIGHT_TYPE


def compute_type(weight_type: str, device: DeviceKind) -> str:
    """Of JAX's activations and KV cache. A CPU multiplies float32 fastest."""
    return weight_type if weight_type != "INT8" else "F32" if device == "cpu" else "BF16"


def stored_as(facts: ModelFacts, weight_type: str) -> ModelFacts:
    """The facts after a conversion, with an upper estimate of its weights."""
    if facts.format == "gguf" and weight_type == facts.weight_type:
        return facts
    if weight_type == "INT8":  # The embedding and the head are not quantized.
        layers = facts.layers * _layer_weights(facts)
        size = layers + 2 * (facts.parameters - layers)
        return replace(facts, weight_type=weight_type, weight_bytes=size)
    bits = _BITS[weight_type]
    odd_rows = facts.hidden_size % _K_BLOCK or facts.intermediate_size % _K_BLOCK
    if "_K" in weight_type and odd_rows:
        bits = _BITS["Q8_0"]
    head = facts.vocab_size * facts.hidden_size  # It is kept more precise.
    head_bits = max(bits, _BITS["Q8_0" if odd_rows else "Q6_K"])
    vectors = 4 * (4 * facts.layers + 1) * facts.hidden_size  # Norms and biases, in float32.
    size = math.ceil(((facts.parameters - head) * bits + head * head_bits) / 8) + vectors
    return replace(facts, weight_type=weight_type, weight_bytes=size)


def _layer_weights(facts: ModelFacts) -> int:
    attention = 2 * (facts.heads + facts.kv_heads) * facts.head_dim
    return facts.hidden_size * (attention + 3 * facts.intermediate_size)


def conversion_bytes(facts: ModelFacts) -> int:
    """The peak of converting to GGUF, which holds a block of rows at a time."""
    return _PROCESS_BYTES + _BYTES_PER_VOCABULARY_ENTRY * facts.vocab_size + _QUANTIZER_BYTES


def disk_bytes(facts: ModelFacts, converted: ModelFacts | None, downloads: bool) -> int:
    """The cache at its fullest. Quantizing reads an unquantized copy."""
    files = facts.weight_bytes * downloads
    if converted:
        files += converted.weight_bytes + facts.weight_bytes * converted.weight_type.startswith("Q")
    return int(files * 1.02) + 512 * MIB  # Tokenizers, logs and temporary files.


def request_bytes(on_cpu: bool) -> int:
    """What the sizing leaves for HTTP requests in flight, and the server holds them to."""
    return _REQUEST_BYTES if on_cpu else _ACCELERATOR_REQUEST_BYTES


def host_bytes(facts: ModelFacts, device: DeviceKind, count: int) -> int:
    """Beside accelerators: their runtime and compiler, and the largest tensor on its way."""
    runtime = (7680 if device == "tpu" else 1536) * MIB + request_bytes(on_cpu=False)
    return runtime + count * GIB + 4 * facts.vocab_size * facts.hidden_size


def can_shard(facts: ModelFacts, count: int) -> bool:
    """Whether tensor parallelism can split the heads. KV heads are copied if they are too few."""
    kv_heads = facts.kv_heads
    return facts.heads % count == 0 and (kv_heads % count == 0 or count % kv_heads == 0)


def needs_on(
    facts: ModelFacts, backend: str, device: DeviceKind, count: int, slots: int
) -> MemoryNeeds:
    """On each of `count` accelerators, or on the host."""
    if backend == "jax":
        return jax_needs(facts, device, max(1, count), slots, DEFAULT_STEP_TOKENS)
    if backend != "llamacpp":
        ranks = max(1, count) if backend == "torch" else 1  # torch-xla uses one chip.
        return torch_needs(facts, device, ranks, slots, DEFAULT_STEP_TOKENS)
    whole = memory_needs(facts, slots=slots)
    if device == "cpu":
        return whole
    share = math.ceil(facts.layers / count) / facts.layers  # Each device has whole layers.
    return MemoryNeeds(
        weights=math.ceil(whole.weights * share),
        overhead=whole.overhead + _CUDA_CONTEXT_BYTES,
        per_token=whole.per_token - math.floor(facts.kv_bytes_per_token * (1 - share)),
    )


def jax_needs(
    facts: ModelFacts, device: DeviceKind, count: int, outputs: int, step_tokens: int
) -> MemoryNeeds:
    """On each device. A test holds it to the TPU compiler's own figure."""
    heads = HeadLayout(facts.heads, facts.kv_heads, facts.head_dim, count, device == "tpu")
    width = int(_BITS[compute_type(facts.weight_type, device)]) // 8
    stored = 1 if facts.weight_type == "INT8" else width
    own_heads = heads.groups_per_device * (heads.group_size + 1)
    attention = 2 * own_heads * facts.head_dim
    layer = facts.hidden_size * (attention + 3 * math.ceil(facts.intermediate_size / count))
    others = (facts.parameters - facts.layers * _layer_weights(facts)) / count
    activations = 4 * step_tokens * (8 * facts.hidden_size + 3 * facts.intermediate_size // count)
    overhead = activations + _LOGIT_COPIES * 4 * outputs * facts.vocab_size
    if device == "cpu":
        overhead += _JAX_PROCESS_BYTES + _BYTES_PER_VOCABULARY_ENTRY * facts.vocab_size
    return MemoryNeeds(
        weights=math.ceil(facts.layers * layer * stored + others * width),
        overhead=overhead,
        per_token=2 * facts.layers * heads.groups_per_device * heads.cached_head_dim * width,
    )


def torch_needs(
    facts: ModelFacts, device: DeviceKind, count: int, outputs: int, step_tokens: int
) -> MemoryNeeds:
    """On each device. No accelerator has checked this estimate."""
    ways = 1 if facts.architecture == "phi3" else count  # Each rank gathers its fused projection.
    heads = HeadLayout(facts.heads, facts.kv_heads, facts.head_dim, ways, device == "tpu")
    width = int(_BITS[facts.weight_type]) // 8
    activations = 4 * step_tokens * (8 * facts.hidden_size + 3 * facts.intermediate_size)
    overhead = activations + _TORCH_LOGIT_COPIES * 4 * outputs * facts.vocab_size
    if device == "cpu":
        overhead += _TORCH_PROCESS_BYTES + _BYTES_PER_VOCABULARY_ENTRY * facts.vocab_size
        overhead += facts.vocab_size * facts.hidden_size * width  # oneDNN's copy of a tied head.
    else:
        overhead += _TORCH_DEVICE_BYTES
    return MemoryNeeds(
        weights=math.ceil(facts.parameters * width / count),
        overhead=overhead,
        per_token=2 * facts.layers * heads.groups_per_device * heads.cached_head_dim * width,
    )


def memory_needs(
    facts: ModelFacts,
    *,
    slots: int = DEFAULT_SLOTS,
    step_tokens: int = DEFAULT_STEP_TOKENS,
    kv_bits: float = 16,
    flash_attention: bool = True,
) -> MemoryNeeds:
    """An upper estimate for the llama.cpp backend, in bytes."""
    activations = 4 * step_tokens * (8 * facts.hidden_size + 3 * facts.intermediate_size)
    logits = 2 * 4 * slots * facts.vocab_size  # In the graph, and again in the output buffer.
    # Each cached token adds a column to the step's mask, and without flash attention to its scores.
    column = step_tokens * (2 if flash_attention else 4 + 4 * facts.heads)
    return MemoryNeeds(
        weights=facts.weight_bytes,
        overhead=_PROCESS_BYTES
        + _BYTES_PER_VOCABULARY_ENTRY * facts.vocab_size
        + activations
        + logits,
        per_token=int(facts.kv_bytes_per_token * kv_bits / 16) + column,
    )


def plan_kv(
    needs: MemoryNeeds,
    available: int,
    model_context: int,
    context_tokens: int | None = None,
    pool_tokens: int | None = None,
    min_context_tokens: int = 0,
    fill_for: int = 0,
) -> KvPlan:
    """Fills in whichever of the two sizes was not given, and checks that the result fits.

    With `fill_for`, the memory has no other use, and the cache takes all that so many slots could.
    """
    if max(context_tokens or 0, min_context_tokens) > model_context:
        flag = "--max-total-tokens" if context_tokens else "--max-input-tokens"
        raise OptionError(
            f"{flag} needs a context of {context_tokens or min_context_tokens} tokens, and the "
            f"model's is {model_context}; lower it, or extend the model with --rope-scaling."
        )
    least_context = context_tokens or min_context_tokens
    if pool_tokens and least_context > pool_tokens:
        raise OptionError(
            f"--max-batch-total-tokens ({pool_tokens}) cannot hold one context of "
            f"{least_context} tokens; raise it."
        )

    fitting = needs.tokens_within(available)
    least_pool = pool_tokens or least_context or min(_KV_GRANULE, model_context)
    if least_pool > fitting:
        remedy = f"lower the token limits to {fitting}" if fitting else "use smaller weights"
        raise OptionError(
            f"A KV cache of {least_pool} tokens needs {format_bytes(needs.total(least_pool))} "
            f"of memory (weights {format_bytes(needs.weights)}, KV cache "
            f"{format_bytes(needs.per_token * least_pool)}, overhead "
            f"{format_bytes(needs.overhead)}) and {format_bytes(available)} is available; "
            f"{remedy}, or allow more memory."
        )

    if pool_tokens is None and fill_for:
        pool_tokens = min(fitting, fill_for * whole_granules(context_tokens or model_context))
    if pool_tokens is None:
        share = int(fitting * _DEFAULT_SHARE_OF_SPARE)
        affordable = max(share - share % _KV_GRANULE, min(fitting, _MIN_POOL_TOKENS), least_pool)
        pool_tokens = min(affordable, max(context_tokens or model_context, _MIN_POOL_TOKENS))
    return KvPlan(context_tokens or min(model_context, pool_tokens), pool_tokens)
