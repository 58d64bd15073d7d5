"""Plans a draft model beside its target: on the same devices, with a KV cache of a fixed size."""

import contextlib
from dataclasses import replace

from arriero.errors import Part, Reason, Setting
from arriero.planning.errors import PlanError
from arriero.planning.facts import ModelFacts
from arriero.planning.memory import whole_granules
from arriero.planning.options import PlanOptions, RequestedLimits
from arriero.planning.plan import Plan, make_plan

SAME_VOCABULARY = "use a smaller model of the same family"

_MAX_PADDING = 512  # Models of one family pad their embeddings to different multiples.
_SLOTS = 32  # By default the engine drafts for no larger batch.
_USUAL_CONTEXT = 8192
_CONTEXTS = 4
_MAX_CPU_KV_TOKENS = 8192  # On a CPU, drafts pay only in small batches.
_MAX_ACCELERATOR_KV_TOKENS = 32768


def check_hosts(hosts: int) -> None:
    if hosts > 1:
        cause: list[Part] = ["a model with ", Setting("draft_model"), " cannot span hosts"]
        raise PlanError(Reason.CANNOT_SPLIT, cause, ["leave that out, or use one host"])


def check_vocab_size(target: ModelFacts, draft: ModelFacts) -> None:
    """All that headers can tell. The runtime also compares the tokens."""
    if abs(target.vocab_size - draft.vocab_size) > _MAX_PADDING:
        sizes = f" has {draft.vocab_size} tokens, and the model {target.vocab_size}"
        cause: list[Part] = ["the vocabulary of ", Setting("draft_model"), sizes]
        raise PlanError(Reason.MODEL_UNUSABLE, cause, [SAME_VOCABULARY])


def check_rewinds(target: ModelFacts, draft: ModelFacts) -> None:
    """Both models must be able to take back a rejected draft."""
    if target.state_bytes or draft.state_bytes:
        whose = "the model has" if target.state_bytes else "it has"
        why = f" cannot be used, as {whose} a recurrent state that cannot be cut back"
        raise PlanError(Reason.MODEL_UNUSABLE, [Setting("draft_model"), why], ["leave it out"])


def with_draft(target: Plan, facts: ModelFacts) -> Plan:
    """The target's plan, with the draft's as `Plan.draft`. Pure. Raises `PlanError`."""
    if target.pools:
        cause: list[Part] = [Setting("draft_model"), f" has no use, as the task is {target.task}"]
        raise PlanError(Reason.MODEL_UNUSABLE, cause, ["leave it out"])
    check_hosts(target.hardware.hosts)
    check_vocab_size(target.source, facts)
    check_rewinds(target.source, facts)
    draft = _choose_backend(target, facts)
    options = replace(draft.options, limits=_limits(target, draft.served.context_length))
    draft = make_plan(facts, draft.hardware, options)
    return replace(target, draft=draft).fit(target.hardware.memory_bytes)


def _choose_backend(target: Plan, facts: ModelFacts) -> Plan:
    """The target's backend, in its default weight type: one framework, and the same noise."""
    hardware = replace(target.hardware, memory_bytes=None)
    # Tensor parallelism over processes would cost a small model more than it saves.
    num_shard = 1 if "num_shard" in target.backend.options else None
    limits = RequestedLimits(slots=1)
    options = PlanOptions(target.backend.name, num_shard=num_shard, limits=limits, task="generate")
    try:
        return make_plan(facts, hardware, options)
    except PlanError as error:
        if hardware.kind == "cpu":  # Backends of one image can share a CPU.
            with contextlib.suppress(PlanError):
                other = make_plan(facts, hardware, replace(options, backend="auto"))
                if other.support.image == target.support.image:
                    return other
        cause = [Setting("draft_model"), " cannot run beside the model, as ", *error.cause]
        raise PlanError(error.reason, cause, [SAME_VOCABULARY]) from None


def _limits(target: Plan, longest: int) -> RequestedLimits:
    """They follow from what was asked for, and not from the memory, which the target may fill."""
    asked = target.options.limits
    context = asked.context_tokens or max(_USUAL_CONTEXT, asked.min_context_tokens)
    context = min(context, longest, target.served.context_length)
    most = _MAX_CPU_KV_TOKENS if target.hardware.kind == "cpu" else _MAX_ACCELERATOR_KV_TOKENS
    kv_tokens = whole_granules(max(context, min(_CONTEXTS * context, most)))
    kv_tokens = min(kv_tokens, asked.kv_cache_tokens or kv_tokens)
    return RequestedLimits(
        context_tokens=min(context, kv_tokens),
        kv_cache_tokens=kv_tokens,
        slots=min(asked.slots, _SLOTS),
        step_tokens=asked.step_tokens,
    )
