"""Builds the served model from the options: checks them, picks the backend and loads it."""

import logging
from pathlib import Path

from arriero.api.limits import Limits
from arriero.api.served_model import ServedModel
from arriero.api.tracing import Tracing
from arriero.api_key import clean_key
from arriero.backends.contract import Watermark
from arriero.backends.group.group import Group
from arriero.backends.loading import RequestedLimits
from arriero.cli.backends import choose_backend
from arriero.cli.options import ServeOptions
from arriero.engine.engine import Engine
from arriero.errors import OptionError
from arriero.model.architectures.rope import RopeOverride
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, open_checkpoint
from arriero.model.generation_config import GenerationConfig, parse_generation_config
from arriero.model.sources.base import read_json
from arriero.model.sources.folder import FolderFiles

log = logging.getLogger(__name__)


def build_service(options: ServeOptions, group: Group | None = None) -> ServedModel:
    """Blocks for as long as downloading, converting and loading take; on a follower, for ever."""
    inputs, total = options.max_input_tokens, options.max_total_tokens
    if inputs and total and inputs >= total:
        raise OptionError(
            f"--max-input-tokens ({inputs}) must be below --max-total-tokens ({total}), "
            "to leave room for an answer."
        )
    api_key = _api_key(options.api_key)
    rope = RopeOverride.of(options.rope_scaling, options.rope_factor)
    backend_for = choose_backend(options, group)
    cache = Cache(options.cache_dir)
    checkpoint = open_checkpoint(options.model, cache, options.revision, rope)
    selection, load = backend_for(checkpoint)
    defaults = _generation_config(options.generation_config, checkpoint)
    log.log(
        logging.WARNING if selection.wasteful else logging.INFO,
        "Using the %s backend on the %s: %s",
        selection.backend,
        selection.device.upper(),
        selection.reason,
    )
    sizes = RequestedLimits(
        context_tokens=total,
        min_context_tokens=inputs + 1 if inputs else 0,
        pool_tokens=options.max_batch_total_tokens,
        slots=options.max_batch_size,
        step_tokens=options.max_batch_prefill_tokens,
    )
    loaded = load(checkpoint, cache, sizes)

    context = loaded.backend.capacity.sequence_tokens
    cap = options.max_new_tokens or defaults.max_new_tokens
    if cap:
        origin = "--max-new-tokens" if options.max_new_tokens else "the generation config"
        log.info("Every output is capped at %d tokens, by %s", cap, origin)
    if values := defaults.sampling_defaults():
        log.info("Sampling defaults: %s", ", ".join(f"{k}={v}" for k, v in values.items()))
    return ServedModel(
        name=options.served_model_name or checkpoint.name,
        engine=Engine(loaded.backend, loaded.tokenizer, options.speculate, options.step_timeout),
        tokenizer=loaded.tokenizer,
        chat_template=loaded.chat_template,
        limits=Limits(inputs or context - 1, context, cap, options.max_concurrent_requests),
        defaults=defaults,
        revision=checkpoint.files.revision,
        identity=checkpoint.facts.identity,
        watermark=Watermark(options.watermark_gamma, options.watermark_delta),
        api_key=api_key,
        tracing=Tracing(options.otlp_endpoint, options.otlp_service_name),
    )


def _api_key(given: str | None) -> str | None:
    """An empty one must not open the door."""
    key = given and clean_key(given)
    if key == "":
        raise OptionError("The API key is empty; set another, or none.")
    return key


def _generation_config(choice: str, checkpoint: Checkpoint) -> GenerationConfig:
    if choice.lower() == "auto":
        return checkpoint.generation_config()
    if choice.lower() == "none":
        return GenerationConfig()
    folder, name = Path(choice), "generation_config.json"
    if not (folder / name).is_file():
        raise OptionError(
            f"{folder / name} does not exist; give --generation-config auto, none or its folder."
        )
    return parse_generation_config(read_json(FolderFiles(folder), name))
