"""Translates an InferenceService's spec and a pool into the inputs of `arriero.planning`."""

import contextlib
from dataclasses import replace

from arriero.planning.aliases import as_our_flags
from arriero.planning.backends import BACKENDS
from arriero.planning.draft import with_draft
from arriero.planning.errors import PlanError
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import Hardware
from arriero.planning.options import (
    DEFAULT_SLOTS,
    DEFAULT_STEP_TOKENS,
    ExpectedPlan,
    PlanOptions,
    RequestedLimits,
)
from arriero.planning.plan import Plan, make_plan
from arriero.planning.reports import Setting
from arriero_operator.api import accelerators
from arriero_operator.api.records import Departure, Pool
from arriero_operator.api.spec import Limits, Spec
from arriero_operator.objects import names

USUAL_CONTEXT = 8192
_MIN_OUTPUT_TOKENS = 1024  # Added to a long maxInputTokens, for the default context.


def context_tokens(limits: Limits, model_context: int) -> int:
    """maxTotalTokens, or its default for a model whose longest context is `model_context`."""
    longest_prompt = limits.max_input_tokens or 0
    longest = min(model_context, limits.kv_cache_tokens or model_context)
    usual = min(max(USUAL_CONTEXT, longest_prompt + _MIN_OUTPUT_TOKENS), longest)
    return limits.max_total_tokens or max(usual, longest_prompt + 1)


def longest_input(limits: Limits) -> int | None:
    """What the spec asks of an embedder or a reranker, whose input takes the whole context."""
    return limits.max_input_tokens or limits.max_total_tokens


def extends_context(spec: Spec) -> bool:
    """Whether args scale RoPE. Only the runtime can tell how long a context that allows."""
    return any(argument.startswith("--rope-") for argument in as_our_flags(spec.args))


def _backend_options_in(args: list[str]) -> frozenset[str]:
    flags = {argument.partition("=")[0] for argument in as_our_flags(args)}
    known = (name for backend in BACKENDS.values() for name in backend.options)
    return frozenset(name for name in known if Setting(name).as_flag() in flags)


def hardware_of(pool: Pool) -> Hardware:
    """Leaves the memory unlimited, as placement compares the plan's needs with it afterwards."""
    gpu = accelerators.GPUS.get(pool.type or "") if pool.kind == "gpu" else None
    return Hardware(pool.kind, max(1, pool.per_host), pool.hosts, bfloat16=not gpu or gpu.bfloat16)


def plan_for(
    spec: Spec,
    facts: ModelFacts,
    hardware: Hardware,
    departure: Departure | None = None,
    draft_facts: ModelFacts | None = None,
) -> Plan:
    """Raises `PlanError`. A `departure` replaces the spec's backend and weight type."""
    limits = RequestedLimits(slots=spec.limits.max_batch_size or DEFAULT_SLOTS)
    given = _backend_options_in(spec.args)  # So that they choose llama.cpp with no failed start.
    options = PlanOptions(spec.backend, spec.model.quantization, limits=limits, given=given)
    options = replace(options, task=spec.task, max_total_lora_rank=spec.lora_ranks)
    if departure:
        as_stored = facts.format == "gguf" and departure.weight_type == facts.weight_type
        quantize = None if as_stored else departure.weight_type
        options = replace(options, backend=departure.backend, quantize=quantize)
    # The default context depends on the backend, so that is chosen first.
    chosen = make_plan(facts, hardware, options)
    if chosen.pools:  # The least that will do. See `roomiest_pooling`.
        context = longest_input(spec.limits) or min(USUAL_CONTEXT, chosen.served.context_length)
        step = max(context, int(DEFAULT_STEP_TOKENS))
        limits = replace(limits, context_tokens=context, step_tokens=step)
        return make_plan(facts, hardware, replace(options, limits=limits))
    context = context_tokens(spec.limits, chosen.served.context_length)
    if asked := spec.limits.kv_cache_tokens:
        # As the pod is told, so that both size its steps alike.
        told = ExpectedPlan(chosen.backend.name, chosen.weight_type, hardware.kind, "", asked)
        options = replace(options, expected=told)
    if extends_context(spec):
        facts = replace(facts, context_length=max(facts.context_length, context))
    options = replace(options, limits=replace(limits, context_tokens=context))
    plan = make_plan(facts, hardware, options)
    return with_draft(plan, draft_facts) if draft_facts else plan


def roomiest_pooling(least: Plan, limits: Limits, memory_bytes: int | None) -> Plan:
    """The plan with the model's own input length and the usual step, as far as memory allows."""
    opened = RequestedLimits(longest_input(limits), slots=least.options.limits.slots)
    with contextlib.suppress(PlanError):
        plan = replace(least, options=replace(least.options, limits=opened)).fit(memory_bytes)
        if plan.context_tokens >= least.context_tokens:
            return plan
    return least


def plan_key(spec: Spec, pool: Pool, plan: Plan) -> str:
    """A digest of what decides whether pods can follow the plan.

    It goes in the pod template, so it covers only what changes that template anyway.
    """
    planned = plan.backend.name, plan.weight_type
    return names.digest([pool.id, *planned, spec.model.source, spec.args, spec.pod_template])


def departure_key(plan_key: str, replace_digest: str) -> str:
    """What a departure applies to. So a new arriero.dev/replace annotation ends it."""
    return names.digest([plan_key, replace_digest])


def plan_id(plan_key: str, departure: Departure | None) -> str:
    """The id that pods are told, and that they quote when they depart."""
    chosen = departure and [departure.backend, departure.weight_type]
    return f"{plan_key}.{names.digest(chosen)}" if chosen else plan_key


def plan_key_in(plan_id: str) -> str:
    return plan_id.partition(".")[0]
