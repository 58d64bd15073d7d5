"""`arriero check`: what `arriero serve` would refuse, found without a device or any weights."""

import dataclasses
import json
import sys

from arriero.api_key import clean_key
from arriero.backends.llamacpp import settings
from arriero.backends.loading import RequestedLimits
from arriero.cli import logs
from arriero.cli.backends import _llamacpp_settings, _refuse_others_options, _type_on, _weight_type
from arriero.cli.options import ServeOptions
from arriero.errors import OptionError
from arriero.model.architectures.rope import RopeOverride
from arriero.planning import memory
from arriero.planning.facts import ModelFacts

_ANY = sys.maxsize


def read_facts(text: str) -> tuple[ModelFacts, int]:
    """With the context that a sliding window leaves to llama.cpp and JAX."""
    try:
        report = json.loads(text)
        facts = ModelFacts(**{f.name: report[f.name] for f in dataclasses.fields(ModelFacts)})
        return facts, report.get("served_context_length") or facts.context_length
    except (ValueError, KeyError, TypeError, AttributeError):
        raise OptionError("--facts must be the output of `arriero inspect --json`.") from None


def check_options(options: ServeOptions) -> None:
    logs.set_up_logging(options.log_level, options.json_output)
    inputs, total = options.max_input_tokens, options.max_total_tokens
    if inputs and total and inputs >= total:
        raise OptionError(
            f"--max-input-tokens ({inputs}) must be below --max-total-tokens ({total}), "
            "to leave room for an answer."
        )
    if options.api_key is not None and not clean_key(options.api_key):
        raise OptionError("The API key is empty; set another, or none.")
    RopeOverride.of(options.rope_scaling, options.rope_factor)
    _weight_type(options, (*settings.WEIGHT_TYPES, "INT8"))


def check_model(
    options: ServeOptions, facts: ModelFacts, windowed: int, available: int | None, devices: int
) -> None:
    """`available` is the memory of each of the `devices`. What is in doubt passes."""
    if options.device == "auto":
        raise OptionError("Give --device with --facts, as the backend depends on it.")
    device, backend = options.device, str(options.backend)
    if backend == "auto":
        asked = _weight_type(options, (*settings.WEIGHT_TYPES, "INT8"))
        backend = memory.default_backend(
            device, facts.format == "gguf", facts.needs_transformers, asked, options.hosts
        )
    if unfit := memory.UNFIT.get((backend, device)):
        raise OptionError(f"--backend {backend} cannot be used here: {unfit}.")
    _refuse_others_options(options, backend)

    sizes = RequestedLimits(
        slots=options.max_batch_size, step_tokens=options.max_batch_prefill_tokens
    )
    if backend == "llamacpp":
        needs = _llamacpp_needs(options, facts, sizes)
        available = available if device == "cpu" else None  # It offloads as much as fits.
    else:
        types = memory.JAX_WEIGHT_TYPES if backend == "jax" else memory.TORCH_WEIGHT_TYPES
        weight_type = _type_on(options, types[device])
        served = memory.stored_as(
            facts, weight_type or memory.default_weight_type(facts, device, backend)
        )
        needs_of = memory.jax_needs if backend == "jax" else memory.torch_needs
        needs = needs_of(served, device, devices, sizes.outputs, sizes.step_tokens)
    context = facts.context_length if backend.startswith("torch") else windowed
    extended = options.rope_scaling or options.rope_factor
    memory.plan_kv(
        needs,
        _ANY if available is None else available,
        _ANY if extended else context,
        options.max_total_tokens,
        options.max_batch_total_tokens,
        options.max_input_tokens + 1 if options.max_input_tokens else 0,
    )


def _llamacpp_needs(
    options: ServeOptions, facts: ModelFacts, sizes: RequestedLimits
) -> memory.MemoryNeeds:
    chosen = _llamacpp_settings(options, use_gpu=options.device == "gpu")
    weight_type = _weight_type(options, settings.WEIGHT_TYPES)
    if facts.format == "gguf":
        settings.refuse_weight_type(weight_type)
    else:  # The least that the conversion can weigh.
        bits = settings.bits_per_weight(weight_type or memory.DEFAULT_WEIGHT_TYPE)
        facts = dataclasses.replace(facts, weight_bytes=int(facts.parameters * bits / 8))
    return memory.memory_needs(
        facts,
        slots=sizes.outputs,
        step_tokens=min(sizes.step_tokens, chosen.physical_batch_tokens),
        kv_bits=sum(map(settings.bits_per_weight, (chosen.type_k, chosen.type_v))) / 2,
        flash_attention=chosen.flash_attention,
    )
