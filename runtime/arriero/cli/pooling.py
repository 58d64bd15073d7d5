"""Builds the served model of an embedder or a reranker."""

import logging

from arriero.api.limits import DEFAULT_CONCURRENT_REQUESTS, Limits
from arriero.api.pooling.model import PoolingModel
from arriero.api.tracing import Tracing
from arriero.backends.llamacpp.entrypoint import gguf_tokenizer
from arriero.backends.loading import LoadRequest, entrypoint_of
from arriero.cli.options import ServeOptions
from arriero.engine.pooling.engine import PoolingEngine
from arriero.errors import OptionError, Setting
from arriero.model.pooling.reading import pooling_config, pooling_tokenizer
from arriero.net.api_keys import ApiKeys
from arriero.planning.plan import Plan

log = logging.getLogger(__name__)

# Whoever gives one of these expects other results, or a router that could not work.
_REFUSED = ("chat_template", "draft_model", "lora", "lora_file", "uds_path")
_WITHOUT_EFFECT = (
    *("max_new_tokens", "generation_config", "speculate", "parse_special_tokens"),
    *("watermark_gamma", "watermark_delta", "shard_idle_timeout", "host_cache_tokens"),
)


def check_pooling_options(options: ServeOptions) -> None:
    for name in _REFUSED:
        if getattr(options, name):
            raise OptionError(
                Setting(name),
                " is for a model that generates text, and this one embeds or reranks; ",
                "leave it out.",
            )


def build_pooling_model(
    options: ServeOptions, plan: Plan, request: LoadRequest, api_keys: ApiKeys | None
) -> PoolingModel:
    check_pooling_options(options)
    for name in _WITHOUT_EFFECT:
        if getattr(options, name) != getattr(ServeOptions, name):
            log.info("%s has no effect, as the model generates no text", Setting(name).as_flag())
    checkpoint = request.checkpoint
    config = pooling_config(checkpoint, plan.task)
    tokenizer = pooling_tokenizer(checkpoint, lambda: gguf_tokenizer(checkpoint))
    backend = entrypoint_of(plan.backend).load_pooling(plan, request, config)

    capacity = backend.capacity
    longest = capacity.sequence_tokens
    # A step that is large only to hold the longest input is not filled with short ones: on a CPU
    # it would take minutes, which every query would wait for, and could pass --step-timeout.
    packed = None if capacity.step_tokens > longest else plan.support.pooling_step_tokens
    log.info(
        "An input has up to %d tokens, and a step has up to %d tokens of %d inputs",
        *(longest, capacity.step_tokens, capacity.step_inputs),
    )
    if config.task == "embed":
        log.info(
            "Embeddings have %d dimensions, by %s pooling, and are %snormalized",
            *(config.dimensions, " and ".join(config.modes), "" if config.normalize else "not "),
        )
    if named := [name for name, text in config.prompts.items() if text]:
        default = config.default_prompt or "none"
        log.info("The model's prompts are %s, and the default is %s", ", ".join(named), default)
    requests = options.max_concurrent_requests or DEFAULT_CONCURRENT_REQUESTS
    return PoolingModel(
        name=options.served_model_name or checkpoint.name,
        engine=PoolingEngine(backend, options.step_timeout, packed),
        tokenizer=tokenizer,
        config=config,
        limits=Limits(longest, longest, max_concurrent_requests=requests),
        revision=checkpoint.files.revision,
        api_keys=api_keys,
        tracing=Tracing(options.otlp_endpoint, options.otlp_service_name),
    )
