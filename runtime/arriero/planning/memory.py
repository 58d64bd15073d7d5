"""How much memory and disk each backend needs for a model. All sizes are in bytes.

A change to any total changes the pods that the operator renders, and so restarts them.
"""

import math
from dataclasses import dataclass, replace

from arriero.planning.architectures import GGUF_ENCODERS
from arriero.planning.facts import QUANTIZED_TYPES, ModelFacts
from arriero.planning.hardware import DeviceKind
from arriero.planning.heads import HeadLayout
from arriero.planning.kv_layout import KvGroup
from arriero.planning.options import PlanOptions
from arriero.planning.weight_types import KV_CACHE_BITS, float_bytes, parse_type
from arriero.units import GIB, MIB

KV_GRANULE = 256  # Tokens. llama.cpp rounds its KV cache up to a multiple of this.
CUDA_CONTEXT_BYTES = 256 * MIB

_ANY_TOKENS = 1 << 40
_REQUEST_BYTES = 64 * MIB  # HTTP requests in flight. Every *_PROCESS_BYTES includes it.
_ACCELERATOR_REQUEST_BYTES = 512 * MIB  # The same on a host with accelerators.
_PROCESS_BYTES = 136 * MIB + _REQUEST_BYTES  # Python, the servers and their connections.
_BYTES_PER_VOCABULARY_ENTRY = 1024  # The tokenizers, and the grammar engine's trie.
_NATIVE_SCRATCH_BYTES = 24 * MIB  # 16 for attention or sampling; 8 for threads and page rounding.
_JAX_PROCESS_BYTES = 1472 * MIB + _REQUEST_BYTES  # Most of it is the compiler's.
_JAX_LOGIT_COPIES = 6  # Sampling on the device holds this many at once.
_TORCH_PROCESS_BYTES = 960 * MIB + _REQUEST_BYTES
_TORCH_DEVICE_BYTES = 512 * MIB  # CUDA graphs, workspaces and NCCL's buffers.
_TORCH_LOGIT_COPIES = 10  # More than JAX, as sorting adds 64-bit indices.
_DEQUANTIZING_BYTES = 512 * MIB  # Large steps convert 256 MiB at a time, in and out of graphs.
_LATENT_SCRATCH_BYTES = 96 * MIB
_INDEXER_SCRATCH_BYTES = 256 * MIB  # Scores, for a part of a step at a time.
_INDEXER_COLUMN_BYTES = 8
_INDEXER_VALUES = 32768  # For each token of a step: its queries, and the positions that it chose.
_QUANTIZER_BYTES = 512 * MIB  # A block of rows three times: as read, in float32 and quantized.
_POOLING_LOAD_BYTES = 32 * MIB  # The head, and a block of rows while it is quantized.
_LORA_LOAD_BYTES = 32 * MIB  # One module of an adapter in float32, and a step's products with A.


@dataclass(frozen=True)
class MemoryNeeds:
    """What a model needs on each device."""

    weights: int
    overhead: int
    per_token: int
    """For each token in the KV cache."""
    per_window_token: int = 0
    """The part of `per_token` that is for layers with a window."""
    window_tokens: int = _ANY_TOKENS
    """The most tokens that those layers hold."""
    per_masked_token: int = 0
    """The part of `per_token` that is for a step's attention mask, and no KV."""
    window_copy_tokens: int = 0
    """Once they hold that many, this many more may be on their way from one slot to another."""
    state: int = 0
    """The recurrent state of all slots."""

    def kv_bytes(self, kv_tokens: int) -> int:
        dropped = max(0, kv_tokens - self.window_tokens)
        return self.per_token * kv_tokens - self.per_window_token * dropped

    def total(self, kv_tokens: int) -> int:
        return self.weights + self.overhead + self.state + self._with_copy.kv_bytes(kv_tokens)

    @property
    def _with_copy(self) -> "MemoryNeeds":
        if not self.window_copy_tokens:
            return self
        return replace(self, window_tokens=self.window_tokens + self.window_copy_tokens)

    def tokens_within(self, available: int) -> int:
        """The largest KV cache that fits."""
        return self._with_copy.tokens_in(available - self.total(0))

    def tokens_in(self, room: int) -> int:
        """The largest KV cache of at most `room` bytes. If tokens take none, any count fits."""
        if room < 0:
            return 0
        tokens, per_token = 0, self.per_token
        if room >= (with_full_windows := self.kv_bytes(self.window_tokens)):
            tokens, room = self.window_tokens, room - with_full_windows
            per_token -= self.per_window_token
        tokens += room // per_token if per_token else _ANY_TOKENS
        return tokens - tokens % KV_GRANULE

    def measured(self, per_token: int | None) -> "MemoryNeeds":
        """With the bytes that a loaded model caches for a token, in place of the estimate."""
        if not per_token:
            return self
        windowed = self.per_window_token * per_token // max(1, self.per_token)
        return replace(self, per_token=per_token, per_window_token=windowed)


def whole_granules(tokens: int) -> int:
    return tokens + -tokens % KV_GRANULE


def compute_type(weight_type: str, kind: DeviceKind) -> str:
    """The type of activations and of the KV cache. A CPU multiplies float32 fastest."""
    if weight_type not in ("INT8", *QUANTIZED_TYPES):
        return weight_type
    return "F32" if kind == "cpu" else "BF16"


# In the four estimates below, `facts` describe the weights as they are served, `devices` is the
# number that the model is split over, and `outputs` is the rows of logits in one step. Their
# `state` is that of one slot.


def native_needs(
    facts: ModelFacts, kind: DeviceKind, devices: int, outputs: int, options: PlanOptions
) -> MemoryNeeds:
    attention = 2 * (facts.heads + facts.kv_heads) * facts.head_dim
    # The tensors of one layer, and a product's input again in the order that the kernels read it.
    per_step_token = facts.hidden_size + attention + 2 * facts.intermediate_size
    overhead = 4 * (options.limits.step_tokens * per_step_token + outputs * facts.vocab_size)
    overhead += _PROCESS_BYTES + _BYTES_PER_VOCABULARY_ENTRY * facts.vocab_size
    return MemoryNeeds(
        facts.weight_bytes, overhead + _NATIVE_SCRATCH_BYTES, facts.kv_bytes_per_token
    )


def llamacpp_needs(
    facts: ModelFacts, kind: DeviceKind, devices: int, outputs: int, options: PlanOptions
) -> MemoryNeeds:
    step_tokens = min(options.limits.step_tokens, options.max_physical_batch_total_tokens)
    activations = step_tokens * _activation_bytes(facts)
    logits = 2 * 4 * outputs * facts.vocab_size  # In the graph, and again in the output buffer.
    process = _PROCESS_BYTES + _BYTES_PER_VOCABULARY_ENTRY * facts.vocab_size
    # Each cached token adds a column to the step's mask, and without flash attention to its scores.
    column = step_tokens * (4 + 4 * facts.heads if options.disable_flash_attention else 2)
    if len(facts.latent_groups) > 1:  # An indexer scores each too.
        column += step_tokens * _INDEXER_COLUMN_BYTES
    key_bits, value_bits = (
        KV_CACHE_BITS[parse_type(name, getattr(options, name), tuple(KV_CACHE_BITS))]
        for name in ("type_k", "type_v")
    )
    share = math.ceil(facts.layers / devices) / facts.layers  # Each GPU holds whole layers.

    def kv_bytes(group: KvGroup) -> int:
        bits = group.key_size * key_bits + group.value_size * value_bits
        whole = int(group.layers * group.kv_heads * bits / 8)
        return whole - math.floor(whole * (1 - share))

    return MemoryNeeds(
        weights=math.ceil(facts.weight_bytes * share),
        overhead=process + activations + logits + CUDA_CONTEXT_BYTES * (kind == "gpu"),
        per_token=sum(map(kv_bytes, facts.kv_layout)) + column,
        per_window_token=sum(kv_bytes(group) for group in facts.kv_layout if group.window),
        per_masked_token=column,
        window_copy_tokens=facts.longest_window * (kind == "cpu"),
        state=math.ceil((facts.state_bytes or 0) * share),
    )


def jax_needs(
    facts: ModelFacts, kind: DeviceKind, devices: int, outputs: int, options: PlanOptions
) -> MemoryNeeds:
    """`make test-tpu` compares this estimate with the TPU compiler's own figure."""
    heads = HeadLayout(facts.heads, facts.kv_heads, facts.head_dim, devices, kind == "tpu")
    width = float_bytes(compute_type(facts.weight_type, kind))
    stored = 1 if facts.weight_type == "INT8" else width
    own_heads = heads.groups_per_device * (heads.group_size + 1)
    attention = 2 * own_heads * facts.head_dim
    layer = facts.hidden_size * (attention + 3 * math.ceil(facts.intermediate_size / devices))
    others = (facts.parameters - facts.layers * facts.layer_parameters) / devices
    per_step_token = 8 * facts.hidden_size + 3 * facts.intermediate_size // devices
    overhead = 4 * options.limits.step_tokens * per_step_token
    overhead += _JAX_LOGIT_COPIES * 4 * outputs * facts.vocab_size
    if kind == "cpu":
        overhead += _JAX_PROCESS_BYTES + _BYTES_PER_VOCABULARY_ENTRY * facts.vocab_size
    return MemoryNeeds(
        weights=math.ceil(facts.layers * layer * stored + others * width),
        overhead=overhead,
        per_token=2 * facts.layers * heads.groups_per_device * heads.cached_head_dim * width,
    )


def torch_needs(
    facts: ModelFacts, kind: DeviceKind, devices: int, outputs: int, options: PlanOptions
) -> MemoryNeeds:
    """This estimate has not been checked on an accelerator."""
    # Every rank gathers the output of Phi-3's fused projection, and so caches all of its heads.
    ways = 1 if facts.architecture == "phi3" else devices
    width = float_bytes(compute_type(facts.weight_type, kind))

    def kv_bytes(group: KvGroup) -> int:
        keys, values = (
            HeadLayout(facts.heads, group.kv_heads, size, ways, kind == "tpu")
            for size in (group.key_size, group.value_size)
        )
        size = keys.cached_head_dim + values.cached_head_dim
        return group.layers * keys.groups_per_device * size * width

    weights = facts.parameters * width
    overhead = options.limits.step_tokens * _activation_bytes(facts)
    overhead += _TORCH_LOGIT_COPIES * 4 * outputs * facts.vocab_size
    overhead += _latent_scratch_bytes(facts, facts.heads // devices, width, options)
    if kind == "cpu":
        overhead += _TORCH_PROCESS_BYTES + _BYTES_PER_VOCABULARY_ENTRY * facts.vocab_size
        overhead += facts.vocab_size * facts.hidden_size * width  # oneDNN's copy of a tied head.
    else:
        overhead += _TORCH_DEVICE_BYTES
    if facts.is_quantized:  # Beside such small layers, each rank's copy of the embedding counts.
        weights = facts.weight_bytes + (devices - 1) * facts.vocab_size * facts.hidden_size * width
        overhead += _DEQUANTIZING_BYTES
    return MemoryNeeds(
        weights=math.ceil(weights / devices),
        overhead=overhead,
        per_token=sum(map(kv_bytes, facts.kv_layout)),
        per_window_token=sum(kv_bytes(group) for group in facts.kv_layout if group.window),
        state=facts.state_bytes or 0,
    )


def xla_needs(
    facts: ModelFacts, kind: DeviceKind, devices: int, outputs: int, options: PlanOptions
) -> MemoryNeeds:
    """torch-xla expands a latent to keys and values for each head."""
    if facts.latent_groups:
        facts = replace(facts, kv_groups=None)
    return torch_needs(facts, kind, devices, outputs, options)


def _latent_scratch_bytes(facts: ModelFacts, heads: int, width: int, options: PlanOptions) -> int:
    """Latent attention widens each head to the latent. A second group is a sparse indexer's."""
    if not (latents := facts.latent_groups):
        return 0
    per_token, fixed = 3 * latents[0].key_size * heads * width, _LATENT_SCRATCH_BYTES
    if len(latents) > 1:
        per_token, fixed = per_token + _INDEXER_VALUES * width, fixed + _INDEXER_SCRATCH_BYTES
    return fixed + options.limits.step_tokens * per_token


def native_pooling_needs(
    facts: ModelFacts, kind: DeviceKind, devices: int, outputs: int, options: PlanOptions
) -> MemoryNeeds:
    """A pooling model has no KV cache. Its `per_token` is for each token of a step."""
    needs = native_needs(facts, kind, devices, 0, _without_step(options))
    attention = 2 * (facts.heads + facts.kv_heads) * facts.head_dim
    per_token = 4 * (2 * facts.hidden_size + 2 * attention + 2 * facts.intermediate_size)
    return MemoryNeeds(needs.weights, needs.overhead + _POOLING_LOAD_BYTES, per_token)


def llamacpp_pooling_needs(
    facts: ModelFacts, kind: DeviceKind, devices: int, outputs: int, options: PlanOptions
) -> MemoryNeeds:
    needs = llamacpp_needs(facts, kind, devices, 0, _without_step(options))
    # llama.cpp attends over a whole step at once, through a mask in 32 and in 16 bits.
    per_token = 6 * options.limits.step_tokens + _activation_bytes(facts)
    if facts.architecture not in GGUF_ENCODERS:  # A decoder's step goes through a KV cache.
        per_token += facts.kv_bytes_per_token
    return MemoryNeeds(needs.weights, needs.overhead, per_token)


def torch_pooling_needs(
    facts: ModelFacts, kind: DeviceKind, devices: int, outputs: int, options: PlanOptions
) -> MemoryNeeds:
    needs = torch_needs(facts, kind, devices, 0, _without_step(options))
    return MemoryNeeds(needs.weights, needs.overhead, 2 * _activation_bytes(facts))


def _activation_bytes(facts: ModelFacts) -> int:
    """For each token of a step, in float32."""
    return 4 * (8 * facts.hidden_size + 3 * facts.intermediate_size)


def _without_step(options: PlanOptions) -> PlanOptions:
    return replace(options, limits=replace(options.limits, step_tokens=0))


def lora_bytes(facts: ModelFacts, ranks: int, width: int) -> int:
    """Adapters whose ranks sum to `ranks`, at `width` bytes a weight. Each device has them all."""
    return ranks and ranks * facts.lora_parameters_per_rank * width + _LORA_LOAD_BYTES


def request_bytes(on_cpu: bool) -> int:
    """The memory that the estimates leave for HTTP requests in flight. The server enforces it."""
    return _REQUEST_BYTES if on_cpu else _ACCELERATOR_REQUEST_BYTES


def host_bytes(facts: ModelFacts, kind: DeviceKind, devices: int) -> int:
    """Host memory beside accelerators: their runtime and compiler, and the largest tensor."""
    runtime = (7680 if kind == "tpu" else 1536) * MIB + request_bytes(on_cpu=False)
    return runtime + devices * GIB + 4 * facts.vocab_size * facts.hidden_size


def conversion_bytes(facts: ModelFacts) -> int:
    """The peak memory of a conversion to GGUF, which holds one block of rows at a time."""
    return _PROCESS_BYTES + _BYTES_PER_VOCABULARY_ENTRY * facts.vocab_size + _QUANTIZER_BYTES


def disk_bytes(facts: ModelFacts, converted: ModelFacts | None, downloads: bool) -> int:
    """The peak size of the model cache. Quantizing first writes an unquantized GGUF."""
    files = (facts.weight_bytes + (facts.unused_bytes or 0)) * downloads
    if converted:
        unquantized = 2 * facts.parameters if facts.is_quantized else facts.weight_bytes
        files += converted.weight_bytes + unquantized * converted.weight_type.startswith("Q")
    return int(files * 1.02) + 512 * MIB  # Tokenizers, logs and temporary files.
