"""How much memory serving a model takes, and how much KV cache a given amount leaves."""

from dataclasses import dataclass

from arriero.errors import OptionError
from arriero.model.facts import ModelFacts
from arriero.units import MIB, format_bytes

DEFAULT_STEP_TOKENS = 512
DEFAULT_SLOTS = 128  # TGI's router admits as many requests by default.

_PROCESS_BYTES = 200 * MIB  # Python, the servers and their connections.
_BYTES_PER_VOCABULARY_ENTRY = 1024  # The tokenizers, and the grammar engine's trie.
_MIN_POOL_TOKENS = 8192  # Lets short contexts run side by side.
_KV_GRANULE = 256  # Tokens. llama.cpp rounds its cache up to this.
# The KV cache is committed at start, so a default leaves room for whatever else runs here.
_DEFAULT_SHARE_OF_SPARE = 0.5


@dataclass(frozen=True)
class MemoryNeeds:
    weights: int
    overhead: int
    per_token: int

    def total(self, kv_tokens: int) -> int:
        return self.weights + self.overhead + self.per_token * kv_tokens


@dataclass(frozen=True)
class KvPlan:
    context_tokens: int
    """The most that one sequence holds."""
    pool_tokens: int
    """The most that all sequences hold together."""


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
) -> KvPlan:
    """Fills in whichever of the two sizes was not given, and checks that the result fits."""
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

    spare_tokens = max(0, available - needs.total(0)) // needs.per_token
    fitting = spare_tokens - spare_tokens % _KV_GRANULE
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

    if pool_tokens is None:
        share = int(fitting * _DEFAULT_SHARE_OF_SPARE)
        affordable = max(share - share % _KV_GRANULE, min(fitting, _MIN_POOL_TOKENS), least_pool)
        pool_tokens = min(affordable, max(context_tokens or model_context, _MIN_POOL_TOKENS))
    return KvPlan(context_tokens or min(model_context, pool_tokens), pool_tokens)
