"""Chooses the backend and the weight type for a model on given hardware."""

from dataclasses import dataclass, replace
from typing import get_args

from arriero.errors import OptionError, Part, Reason, Setting
from arriero.planning import architectures
from arriero.planning.backends import BACKENDS, WEIGHT_TYPES, BackendSpec, backends_for
from arriero.planning.errors import PlanError
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import DeviceKind, Hardware
from arriero.planning.options import ExpectedPlan, PlanOptions
from arriero.planning.tasks import task_of
from arriero.planning.weight_types import DTYPES, STORED_FORMATS, canonical, parse_type

TOO_OLD = "torch's kernels need a GPU of compute capability 8.0 or more"


@dataclass(frozen=True)
class Selection:
    backend: BackendSpec
    weight_type: str
    notes: tuple[str, ...] = ()
    """Why a preferred backend or weight type was skipped on this hardware."""


def requested_weight_type(options: PlanOptions) -> str | None:
    """None also if `quantize` only says how the checkpoint is stored, which changes nothing."""
    unquantized = options.dtype and DTYPES[options.dtype]
    quantized = canonical(options.quantize or "")
    if options.quantize and quantized not in STORED_FORMATS:
        parse_type("quantize", options.quantize, WEIGHT_TYPES)
    if unquantized and quantized and unquantized != quantized:
        dtype, quantize = Setting("dtype"), Setting("quantize")
        raise OptionError(dtype, " and ", quantize, " both set the weight type; give only one.")
    return None if quantized in STORED_FORMATS else quantized or unquantized or None


def runs_on(facts: ModelFacts, options: PlanOptions) -> dict[DeviceKind, list[str]]:
    """The backends that can load the model on each kind of device, the automatic choice first."""
    found: dict[DeviceKind, list[str]] = {}
    automatic = PlanOptions(task=options.task)
    backends = backends_for(task_of(facts, options)).values()
    for hardware in map(Hardware, get_args(DeviceKind)):
        able = [each for each in backends if not _load_error(each, facts, hardware, automatic)]
        if able:
            first = _candidates(facts, hardware, automatic)[0]
            found[hardware.kind] = [each.name for each in sorted(able, key=lambda b: b != first)]
    return found


def select(facts: ModelFacts, hardware: Hardware, options: PlanOptions) -> Selection:
    errors: list[PlanError] = []
    notes: list[str] = []
    for backend in _candidates(facts, hardware, options):
        error = _load_error(backend, facts, hardware, options)
        error = error or _weight_type_error(backend, facts, hardware, options)
        if error:
            errors.append(error)
        elif is_too_old(hardware, backend):
            notes.append(TOO_OLD)
        elif backend.name in hardware.unavailable:
            notes.append(hardware.unavailable[backend.name])
        else:
            weight_type = requested_weight_type(options)
            if weight_type is None:
                weight_type = _default_weight_type(backend, facts, hardware, options)
                lacks_type = weight_type == "BF16" and not hardware.bfloat16
                if lacks_type and not _keeps_bfloat16(backend, facts, hardware, options):
                    weight_type = "F16"
                    notes.append("the GPU has no bfloat16")
            return Selection(backend, weight_type, tuple(notes))
    if notes == [TOO_OLD]:
        raise _too_old_error(facts, hardware, options, errors)
    raise _unavailable_error(hardware, notes) if notes else errors[0]


def is_too_old(hardware: Hardware, backend: BackendSpec) -> bool:
    support = backend.devices.get(hardware.kind)
    return bool(support and support.needs_ampere and not hardware.bfloat16)


def _keeps_bfloat16(
    backend: BackendSpec, facts: ModelFacts, hardware: Hardware, options: PlanOptions
) -> bool:
    """llama.cpp can emulate it, so a file or a pod that has it already goes on with it."""
    told = _expected_on(hardware, options)
    is_told = told is not None and told.backend == backend.name
    return backend.runs_gguf and (facts.format == "gguf" or is_told)


def _too_old_error(
    facts: ModelFacts, hardware: Hardware, options: PlanOptions, others: list[PlanError]
) -> PlanError:
    cause: list[Part] = [f"the GPU is too old, as {TOO_OLD}"]
    remedy: list[Part] = ["use a newer GPU, or set ", Setting("device", "cpu")]
    llamacpp = BACKENDS["llamacpp"]
    if error := next(iter(others), None) or _load_error(llamacpp, facts, hardware, options):
        cause += [", and ", *error.cause]
    elif options.backend != "auto":
        remedy = ["set ", Setting("backend", "llamacpp"), ", or use a newer GPU"]
    return PlanError(Reason.BACKEND_UNAVAILABLE, cause, remedy)


def _unavailable_error(hardware: Hardware, reasons: list[str]) -> PlanError:
    subject = hardware.kind.upper()
    remedy: list[Part] = ["fix that, or set ", Setting("device", "cpu")]
    if hardware.kind == "cpu":
        subject = f"{' and '.join(hardware.unavailable)} backend"
        remedy = ["fix that, or use another backend"]
    cause = f"the {subject} cannot be used, as {' and '.join(reasons)}"
    return PlanError(Reason.BACKEND_UNAVAILABLE, [cause], remedy)


def _candidates(facts: ModelFacts, hardware: Hardware, options: PlanOptions) -> list[BackendSpec]:
    """The backends to try, best first. Never empty."""
    kind, task = hardware.kind, task_of(facts, options)
    backends = backends_for(task)
    if options.backend != "auto":
        if options.backend not in backends:
            cause = f"the {options.backend} backend cannot {task}"
            raise PlanError(Reason.UNSUPPORTED_ARCHITECTURE, [cause], _use_one_of([*backends]))
        return [backends[options.backend]]
    ranked = sorted(
        (facts.format == "gguf" and not backend.runs_gguf, priority, name)
        for name, backend in backends.items()
        if kind in backend.devices and (priority := backend.devices[kind].priority) is not None
        if backend.is_automatic(facts)
    )
    if not ranked:
        cause = f"no backend can {task} on a {kind.upper()}"
        raise PlanError(Reason.UNSUPPORTED_DEVICE, [cause], ["use a GPU or a CPU"])
    automatic = [backends[name] for *_, name in ranked]
    able = [each for each in automatic if not _load_error(each, facts, hardware, options)]
    # If none is able, the one that comes closest to the model has the most telling error.
    closest = replace(facts, torch_only=None)
    first, *others = able or sorted(automatic, key=lambda backend: not backend.loads(closest))
    candidates = [first, *(backend for backend in others if backend.devices[kind].is_fallback)]
    told = _expected_on(hardware, options)
    expected = backends.get(told.backend) if told else None
    if expected and not _load_error(expected, facts, hardware, options):
        candidates = [expected, *(backend for backend in candidates if backend is not expected)]
    # On an accelerator, a stray llama.cpp option is refused later. It must not displace torch.
    if kind != "cpu":
        return candidates
    return [each for each in candidates if options.given.issubset(each.options)] or candidates


def _expected_on(hardware: Hardware, options: PlanOptions) -> ExpectedPlan | None:
    expected = options.expected
    return expected if expected and expected.device == hardware.kind else None


def _load_error(
    backend: BackendSpec, facts: ModelFacts, hardware: Hardware, options: PlanOptions
) -> PlanError | None:
    """Why the backend cannot run this model on this hardware in any weight type."""
    subject, kind = f"the {backend.name} backend", hardware.kind
    task = task_of(facts, options)
    able = {name: other for name, other in backends_for(task).items() if other.loads(facts)}
    anywhere = [
        f"{name} (on a {' or '.join(map(str.upper, other.devices))})"
        for name, other in able.items()
    ]
    if kind not in backend.devices:
        others = [name for name, other in able.items() if kind in other.devices]
        cause = f"{subject} has no {kind.upper()} support"
        return PlanError(Reason.UNSUPPORTED_DEVICE, [cause], _use_one_of(others or anywhere))
    if not backend.loads(facts):
        cause = f"{subject} lacks the architecture {facts.architecture!r}"
        if facts.format == "safetensors" and backend.name == "llamacpp":  # A GGUF of it may run.
            cause += " in safetensors"
        if architectures.is_native(facts):
            cause = f"{subject} lacks a type that this {facts.weight_type} file has weights in"
        if facts.torch_only and backend.name == "torch-xla":
            cause = f"the model has {facts.torch_only}, which {subject} lacks"
        if task != "generate" and backend.name != "native":
            cause = f"{subject} cannot {task} with a model in {facts.format}"
        if facts.llamacpp_only:
            cause = f"the model has {facts.llamacpp_only}, which only llama.cpp can run"
        return PlanError(Reason.UNSUPPORTED_ARCHITECTURE, [cause], _use_one_of(anywhere))
    if hardware.hosts > 1 and not backend.multi_host:
        others = [name for name, other in able.items() if other.multi_host]
        remedy = [*_use_one_of(others), ", or one host"] if others else ["use one host"]
        return PlanError(Reason.CANNOT_SPLIT, [f"{subject} cannot span hosts"], remedy)
    return None


def _use_one_of(backends: list[str]) -> list[Part]:
    return [f"use {' or '.join(backends)}"]


def _weight_type_error(
    backend: BackendSpec, facts: ModelFacts, hardware: Hardware, options: PlanOptions
) -> PlanError | None:
    requested = requested_weight_type(options)
    covered = STORED_FORMATS.get(canonical(options.quantize or ""))
    if not (requested or covered):
        return None
    given = Setting("dtype", options.dtype)
    if options.quantize:
        given = Setting("quantize", options.quantize)
    if backend.runs_gguf and facts.format == "gguf":
        remedy: list[Part] = ["leave out ", given, ", or name another file, as in repo:Q4_K_M"]
        return PlanError(
            Reason.UNSUPPORTED_WEIGHT_TYPE, ["a GGUF file's weight type is fixed"], remedy
        )
    types = backend.devices[hardware.kind].weight_types
    if requested in types or (facts.is_quantized and facts.weight_type in (covered or ())):
        return None
    if covered:
        stored = f" is for a checkpoint that is stored so, and this one is {facts.weight_type}"
        remedy = [f"name such a checkpoint, leave it out, or use one of {', '.join(types)}"]
        return PlanError(Reason.UNSUPPORTED_WEIGHT_TYPE, [given, stored], remedy)
    where = f" is not supported by the {backend.name} backend on a {hardware.kind.upper()}"
    return PlanError(
        Reason.UNSUPPORTED_WEIGHT_TYPE, [given, where], [f"use one of {', '.join(types)}"]
    )


def _default_weight_type(
    backend: BackendSpec, facts: ModelFacts, hardware: Hardware, options: PlanOptions
) -> str:
    support, expected = backend.devices[hardware.kind], _expected_on(hardware, options)
    if backend.runs_gguf and facts.format == "gguf":
        return facts.weight_type
    if (
        expected
        and expected.backend == backend.name
        and expected.weight_type in support.weight_types
    ):
        return expected.weight_type
    if facts.is_quantized and support.keeps_quantized:
        return facts.weight_type
    needs_range = facts.is_quantized or facts.weight_type == "BF16"
    return support.default_weight_type or ("BF16" if needs_range else "F16")
