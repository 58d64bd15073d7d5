"""Finds what `arriero serve` would refuse, with no device and no weights: `arriero check`."""

import json
import logging
import os
from dataclasses import replace

from arriero.api.lora.file import AdapterFile
from arriero.backends.loading import entrypoint_of
from arriero.cli.adapters import lora_entries, total_ranks
from arriero.cli.aliases import after_planning
from arriero.cli.options import ServeOptions
from arriero.cli.planning import (
    check_backend_options,
    departure_error,
    plan_options,
    without_limits,
)
from arriero.cli.pooling import check_pooling_options
from arriero.cli.template_file import MissingTemplateError, read_template
from arriero.errors import OptionError, Setting
from arriero.model.architectures.rope import RopeOverride
from arriero.planning.draft import check_hosts, with_draft
from arriero.planning.facts import ModelFacts
from arriero.planning.hardware import Hardware
from arriero.planning.plan import make_plan
from arriero.planning.selection import requested_weight_type
from arriero.planning.tasks import no_room_for_answer

log = logging.getLogger(__name__)

_ANY_CONTEXT = 2**31 - 1


def parse_facts(text: str, flag: str = "--facts") -> ModelFacts:
    try:
        return ModelFacts.from_report(json.loads(text))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise OptionError(f"{flag} must be the output of `arriero inspect --json`.") from None


def check_options(options: ServeOptions) -> None:
    """The checks that need no model."""
    inputs, total = options.max_input_tokens, options.max_total_tokens
    requested = plan_options(options)
    # An embedder gives no answer. So with equal limits and no known task, the plan decides.
    generates = requested.task == "generate" or (requested.task == "auto" and inputs != total)
    if generates and inputs and total and inputs >= total:
        raise no_room_for_answer(inputs, total)
    RopeOverride.of(options.rope_scaling, options.rope_factor)
    requested_weight_type(requested)
    _check_draft_options(options)
    lora_entries(options)
    if options.lora_file and os.path.exists(options.lora_file):  # noqa: PTH110 - never raises
        AdapterFile(options.lora_file)  # One that is missing may be on the server's volume.


def check_template(options: ServeOptions, must_exist: bool) -> None:
    """The file may be on a volume that only the server mounts."""
    try:
        if options.chat_template:
            read_template(options.chat_template)
    except MissingTemplateError:
        if must_exist:
            raise
        log.warning("%s does not exist here, so it is not checked", options.chat_template)


def _check_draft_options(options: ServeOptions) -> None:
    draft_model = Setting("draft_model")
    if options.draft_model:
        check_hosts(options.hosts)
        if options.speculate == 0:
            off = Setting("speculate", "0")
            raise OptionError(off, " turns off what ", draft_model, " is for; give only one.")
    elif options.draft_revision:
        raise OptionError(Setting("draft_revision"), " needs ", draft_model, "; leave it out.")


def check_model(
    options: ServeOptions,
    facts: ModelFacts,
    memory_bytes: int | None,
    devices: int,
    draft_facts: ModelFacts | None = None,
) -> None:
    """`devices` counts those of all hosts, and each has `memory_bytes`. A doubtful case passes."""
    if options.device == "auto":
        raise OptionError("Give --device with --facts, as the backend depends on it.")
    if options.rope_scaling or options.rope_factor:  # Only the model's files say how far it goes.
        facts = replace(facts, context_length=_ANY_CONTEXT)
    hardware = Hardware(options.device, max(1, devices // options.hosts), options.hosts)
    # Only their headers give the ranks of --lora, so each counts as the least that it can be.
    ranks = total_ranks(options, [1] * len(options.lora or ()))
    options = replace(options, max_total_lora_rank=ranks or None)
    requested = plan_options(options)
    plan = make_plan(facts, hardware, without_limits(requested))
    check_backend_options(plan, options)
    if plan.pools:
        check_pooling_options(options)
    if departure_error(plan):
        return  # The operator will choose other sizes, and check those.
    options, plan = after_planning(options, make_plan(facts, hardware, requested))
    if options.draft_model and draft_facts:
        plan = with_draft(plan, draft_facts)
    if memory_bytes is not None:
        entrypoint_of(plan.backend).check_memory(plan, memory_bytes)
