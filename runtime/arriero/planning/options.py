"""What the user asked for, by flags or by an InferenceService's fields."""

from dataclasses import dataclass


class AtLeast(int):
    """A default that planning raises on an accelerator with memory left over. An int is final."""


DEFAULT_SLOTS: int = AtLeast(128)  # TGI's router admits as many requests by default.
DEFAULT_STEP_TOKENS: int = AtLeast(512)
DEFAULT_MICRO_BATCH_TOKENS = 512
DEFAULT_LORA_RANKS = 128  # Room for adapters that are not known at start: eight of rank 16.
MAX_LORA_RANKS = 4096
TASK_CHOICES = ("auto", "generate", "embed", "rerank")


@dataclass(frozen=True)
class RequestedLimits:
    """Token and batch limits. Planning chooses those that are None from the available memory."""

    context_tokens: int | None = None
    """max_total_tokens: the longest prompt and answer together."""
    min_context_tokens: int = 0
    """One more than max_input_tokens."""
    kv_cache_tokens: int | None = None
    """max_batch_total_tokens: the size of the KV cache."""
    slots: int = DEFAULT_SLOTS
    """max_batch_size: the sequences that run at once. `Plan.slots` is what was chosen."""
    step_tokens: int = DEFAULT_STEP_TOKENS
    """max_batch_prefill_tokens: the tokens in one step. `Plan.step_tokens` is what was chosen."""

    @property
    def least_context_tokens(self) -> int:
        """The shortest context that meets these limits, or 0 if none was asked for."""
        return self.context_tokens or self.min_context_tokens


@dataclass(frozen=True)
class ExpectedPlan:
    """The backend and the weight type that the operator sized a pod for."""

    backend: str
    weight_type: str
    device: str
    """The kind of device that the two were chosen for."""
    id: str
    """The operator's name for this plan. A runtime that cannot follow the plan quotes it."""
    kv_cache_tokens: int | None = None
    """The spec's kvCacheTokens, for a pod that fills its memory. Larger steps leave as many."""


@dataclass(frozen=True)
class PlanOptions:
    """Except for `limits`, `expected` and `given`, these are the options of `arriero serve`."""

    backend: str = "auto"
    quantize: str | None = None
    dtype: str | None = None
    num_shard: int | None = None
    limits: RequestedLimits = RequestedLimits()
    expected: ExpectedPlan | None = None
    """Followed where the hardware and the other options allow."""
    given: frozenset[str] = frozenset()
    """The options that belong to one backend, and that the user has set."""

    max_physical_batch_total_tokens: int = DEFAULT_MICRO_BATCH_TOKENS
    disable_flash_attention: bool = False
    type_k: str = "F16"
    type_v: str = "F16"

    task: str = "auto"
    max_total_lora_rank: int = 0
    """Room for adapters beside the one that the model's source may be. See `Plan.lora_ranks`."""
