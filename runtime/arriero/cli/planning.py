"""Makes this process's plan from its options and from the devices that it can really open."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from arriero.backends.hardware import Accelerator
from arriero.backends.loading import entrypoint_of
from arriero.cli.options import ServeOptions
from arriero.errors import OptionError, Reason, Setting
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint
from arriero.model.facts import facts_if_converted, read_facts
from arriero.model.loadable import check_loadable
from arriero.planning.backends import BACKENDS, BackendSpec
from arriero.planning.errors import PlanError
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import DeviceKind, Hardware
from arriero.planning.options import (
    DEFAULT_SLOTS,
    DEFAULT_STEP_TOKENS,
    PlanOptions,
    RequestedLimits,
)
from arriero.planning.plan import Plan, make_plan
from arriero.planning.reports import DepartureError, decode_plan
from arriero.planning.selection import is_too_old, requested_weight_type
from arriero.planning.weight_types import STORED_FORMATS, canonical

log = logging.getLogger(__name__)

Probe = Callable[[BackendSpec, DeviceKind], str | None]
"""Says why a backend cannot use the device, as `Entrypoint.unavailable_reason` does."""

# With device auto, these send the model to the CPU. Any other reason is a mistake in the options.
_ACCELERATOR_UNUSABLE = (
    Reason.UNSUPPORTED_DEVICE,
    Reason.UNSUPPORTED_ARCHITECTURE,
    Reason.BACKEND_UNAVAILABLE,
)


def plan_options(options: ServeOptions) -> PlanOptions:
    inputs = options.max_input_tokens
    limits = RequestedLimits(
        context_tokens=options.max_total_tokens,
        min_context_tokens=inputs + 1 if inputs else 0,
        kv_cache_tokens=options.max_batch_total_tokens,
        slots=options.max_batch_size or DEFAULT_SLOTS,
        step_tokens=options.max_batch_prefill_tokens or DEFAULT_STEP_TOKENS,
    )
    return PlanOptions(
        backend=options.backend,
        quantize=options.quantize,
        dtype=options.dtype,
        num_shard=options.num_shard,
        limits=limits,
        expected=decode_plan(options.plan) if options.plan else None,
        given=frozenset(name for owner in BACKENDS.values() for name in _given(owner, options)),
        max_physical_batch_total_tokens=options.max_physical_batch_total_tokens,
        disable_flash_attention=options.disable_flash_attention,
        type_k=options.type_k,
        type_v=options.type_v,
        # The operator names any other task. So a pod from before there were tasks keeps its own.
        task="generate" if options.plan and options.task == "auto" else options.task,
        max_total_lora_rank=options.max_total_lora_rank or 0,
    )


def without_limits(options: PlanOptions) -> PlanOptions:
    """Drops the token and batch limits, to choose a backend before they are checked.

    The operator sets a pod's limits for the expected backend, and sets them again if it changes.
    """
    return replace(options, limits=RequestedLimits(slots=1))


def check_device(device: str, found: Accelerator | None) -> None:
    if device not in ("auto", "cpu") and (found is None or found.kind != device):
        raise OptionError(
            Setting("device"),
            f" is {device}, but no {device.upper()} can be opened here; ",
            "give this process one and its driver, or set ",
            Setting("device", "cpu"),
            ".",
        )


def _probe(backend: BackendSpec, kind: DeviceKind) -> str | None:
    return entrypoint_of(backend).unavailable_reason(kind)


def plan_checkpoint(
    checkpoint: Checkpoint,
    cache: Cache,
    options: ServeOptions,
    found: Accelerator | None,
    probe: Probe = _probe,
) -> Plan:
    """Reads no safetensors where a cached conversion can serve without them.

    The config alone is enough to choose a backend. The plan is made again from the safetensors'
    headers if that backend loads them itself, or serves whichever weight type they hold.
    """
    requested = plan_options(options)
    check_loadable(checkpoint, requested.task, options.trust_remote_code)
    # Only the safetensors can confirm a stored format, whether the user or the operator names it.
    named = options.quantize, requested.expected and requested.expected.weight_type
    is_about_source = any(canonical(name or "") in STORED_FORMATS for name in named)
    assumed = None if is_about_source else facts_if_converted(checkpoint, cache)
    plan = choose_plan(assumed or read_facts(checkpoint), options, found, probe)
    type_is_known = requested_weight_type(plan.options) or plan.support.default_weight_type
    if assumed and not (plan.converts and type_is_known):
        plan = make_plan(read_facts(checkpoint), plan.hardware, plan.options)
    if plan.source.is_quantized and not plan.served.is_quantized:
        log.info("The %s weights are converted to %s", plan.source.weight_type, plan.weight_type)
    return plan


def choose_plan(
    facts: ModelFacts, options: ServeOptions, found: Accelerator | None, probe: Probe = _probe
) -> Plan:
    """Logs the choice with its reason. The backend later sizes the plan to the free memory.

    Raises `DepartureError` if the operator sized this pod for another backend or weight type.
    """
    check_device(options.device, found)
    requested = plan_options(options)
    unlimited, cpu = without_limits(requested), Hardware("cpu", hosts=options.hosts)
    level = logging.INFO
    if options.device == "cpu":
        plan, why = _probed_plan(facts, cpu, unlimited, probe), "--device is cpu"
    elif found is None:
        plan, why = _probed_plan(facts, cpu, unlimited, probe), "no TPU or NVIDIA GPU can be opened"
    else:
        accelerator = Hardware(found.kind, found.count, options.hosts, bfloat16=found.bfloat16)
        try:
            plan = _probed_plan(facts, accelerator, unlimited, probe)
            why = f"found {found}"
        except PlanError as error:
            named = BACKENDS.get(options.backend)  # Another backend would serve on this GPU.
            is_final = options.device != "auto" or (named and is_too_old(accelerator, named))
            if is_final or error.reason not in _ACCELERATOR_UNUSABLE:
                raise
            plan, level = _probed_plan(facts, cpu, unlimited, probe), logging.WARNING
            why = f"found {found}, but {OptionError(*error.cause)}"
    why = ", but ".join([why, *plan.notes])
    check_backend_options(plan, options)
    if departure := departure_error(plan):
        raise departure
    plan = make_plan(facts, plan.hardware, requested)
    name, kind = plan.backend.name, plan.hardware.kind
    log.log(level, "Using the %s backend on the %s: %s", name, kind.upper(), why)
    if facts.multimodal:
        log.warning(
            "The model is served as text only: the other towers of %s are not loaded, "
            "and a request with an image is refused",
            facts.multimodal,
        )
    if plan.split_problem:
        there = plan.hardware.devices * plan.hardware.hosts
        used = plan.devices, there, plan.split_problem
        log.warning("The model uses only %d of %d devices, as %s", *used)
    return plan


def _probed_plan(facts: ModelFacts, hardware: Hardware, options: PlanOptions, probe: Probe) -> Plan:
    """Probes only the backend that would be used, as a probe imports its framework."""
    while True:
        plan = make_plan(facts, hardware, options)
        if not (why := probe(plan.backend, hardware.kind)):
            return plan
        hardware = replace(hardware, unavailable={**hardware.unavailable, plan.backend.name: why})


def departure_error(plan: Plan) -> DepartureError | None:
    """None if the plan has the backend and the weight type that the operator expects."""
    told, actual = plan.options.expected, (plan.backend.name, plan.weight_type)
    if not told or (told.backend, told.weight_type) == actual:
        return None
    why = " and ".join(plan.notes) or "the pod's own arguments, variables or model ask otherwise"
    if told.backend not in BACKENDS:
        why = f"this runtime has no backend {told.backend!r}"
    elif told.device != plan.hardware.kind:
        why = f"the pod runs on the {plan.hardware.kind.upper()}"
    return DepartureError(told, *actual, why)


def backend_options(backend: BackendSpec, options: ServeOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in backend.options}


def _given(backend: BackendSpec, options: ServeOptions) -> list[str]:
    """The backend's own options that are set. No host cache is what every other backend has."""
    return [
        name
        for name, value in backend_options(backend, options).items()
        if value != getattr(ServeOptions, name) and (name, value) != ("host_cache_tokens", 0)
    ]


def check_backend_options(plan: Plan, options: ServeOptions) -> None:
    """Refuses other backends' options, which would have no effect, and wrong values of its own."""
    backend = plan.backend
    for owner in BACKENDS.values():
        for name in _given(owner, options):
            if name not in backend.options and plan.pools:
                raise OptionError(
                    Setting(name), f" has no effect where the task is {plan.task}; leave it out."
                )
            if name not in backend.options:
                raise OptionError(
                    Setting(name),
                    f" is for {owner.name}, and the backend is {backend.name}; ",
                    "leave it out, or set ",
                    Setting("backend", owner.name),
                    ".",
                )
    entrypoint_of(backend).check_options(plan, backend_options(backend, options))
