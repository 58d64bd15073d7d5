"""Builds the served model from the options: checks them, makes a plan and loads the backend."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from arriero.api.limits import DEFAULT_CONCURRENT_REQUESTS, Limits
from arriero.api.served_model import Served, ServedModel
from arriero.api.tracing import Tracing
from arriero.backends import hardware, host
from arriero.backends.contract import Watermark
from arriero.backends.group.group import Group
from arriero.backends.llamacpp.entrypoint import gguf_tokenizer
from arriero.backends.loading import Loaded, LoadRequest, entrypoint_of
from arriero.cli import aliases, entry
from arriero.cli.adapters import AdapterSources
from arriero.cli.bus_error import explain_bus_errors
from arriero.cli.check import check_options
from arriero.cli.draft import load_draft, plan_draft
from arriero.cli.keys import open_keys
from arriero.cli.options import SAME_ON_ALL_HOSTS, ServeOptions
from arriero.cli.planning import backend_options, check_device, plan_checkpoint
from arriero.cli.pooling import build_pooling_model
from arriero.cli.template_file import read_template
from arriero.engine.engine import Engine
from arriero.errors import OptionError, Setting
from arriero.model.adapters.opening import open_model
from arriero.model.architectures.rope import RopeOverride
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, load_tokenizer
from arriero.model.generation_config import GenerationConfig, parse_generation_config
from arriero.model.sources.base import read_json
from arriero.model.sources.folder import FolderFiles
from arriero.model.tokenizer.chat_template import ChatTemplate
from arriero.planning.plan import Plan

log = logging.getLogger(__name__)


def build_served_model(options: ServeOptions, group: Group | None = None) -> Served:
    """Blocks while the model is downloaded, converted and loaded. A follower never returns."""
    check_options(options)
    options = aliases.before_planning(options)
    template = api_keys = None
    if group is None or group.leads:
        api_keys = open_keys(options)
        template = read_template(options.chat_template) if options.chat_template else None
    accelerator = None if options.device == "cpu" else hardware.find_accelerator()
    check_device(options.device, accelerator)  # Before any use of the network.
    cache = Cache(options.cache_dir)
    rope = RopeOverride.of(options.rope_scaling, options.rope_factor)
    checkpoint, own_adapter = open_model(options.model, cache, options.revision, rope)
    if own_adapter and template is None:
        template = own_adapter.own_chat_template(checkpoint)
    adapters = AdapterSources(options, checkpoint, own_adapter, cache)
    options = adapters.for_planning(options)
    plan = plan_checkpoint(checkpoint, cache, options, accelerator)
    options, plan = aliases.after_planning(options, plan)
    defaults = _generation_config(options.generation_config, checkpoint)
    draft_checkpoint = None
    if options.draft_model:
        draft_checkpoint, plan = plan_draft(options.draft_model, options, checkpoint, plan, cache)
    explain_bus_errors()
    if group:
        group.join(_group_settings(plan, options))
    request = LoadRequest(
        checkpoint,
        cache,
        threads=options.n_threads or host.compute_threads(),
        options=backend_options(plan.backend, options),
        trust_remote_code=options.trust_remote_code,
        group=group,
        on_lost=entry.abort,
        load_tokenizer=lambda: load_tokenizer(checkpoint, lambda: gguf_tokenizer(checkpoint)),
    )
    if plan.pools:
        return build_pooling_model(options, plan, request, api_keys)
    downloaded = adapters.download() if group is None or group.leads else None
    draft = None
    if draft_checkpoint and plan.draft:
        draft = load_draft(draft_checkpoint, plan.draft, request)
        if plan.hardware.kind != "cpu":  # The free memory that is measured there now leaves it out.
            plan = replace(plan, draft=None)
    loaded = entrypoint_of(plan.backend).load(plan, request)

    context, slots = loaded.backend.capacity.sequence_tokens, loaded.backend.capacity.slots
    requests = options.max_concurrent_requests or max(DEFAULT_CONCURRENT_REQUESTS, slots)
    cap = options.max_new_tokens or defaults.max_new_tokens
    if cap:
        origin = "--max-new-tokens" if options.max_new_tokens else "the generation config"
        log.info("Every output is capped at %d tokens, by %s", cap, origin)
    if values := defaults.sampling_defaults():
        log.info("Sampling defaults: %s", ", ".join(f"{k}={v}" for k, v in values.items()))
    if options.speculate and loaded.backend.capacity.recurrent:
        log.warning(
            "--speculate is ignored, as this model's recurrent state cannot be cut back to before "
            "a wrong draft; leave it out"
        )
    template_origin = "--chat-template" if options.chat_template else "the adapter"
    assert downloaded  # Only the leader gets here.
    engine = Engine(
        loaded.backend, loaded.tokenizer, options.speculate, options.step_timeout, draft
    )
    model = ServedModel(
        name=adapters.model_name,
        engine=engine,
        tokenizer=loaded.tokenizer,
        chat_template=_chat_template(template, template_origin, loaded),
        limits=Limits(options.max_input_tokens or context - 1, context, cap, requests),
        defaults=defaults,
        revision=(own_adapter or checkpoint).files.revision,
        identity=_identity(plan, template, options),
        watermark=Watermark(options.watermark_gamma, options.watermark_delta),
        api_keys=api_keys,
        parse_special_tokens=options.parse_special_tokens,
        is_multimodal=bool(plan.source.multimodal),
        tracing=Tracing(options.otlp_endpoint, options.otlp_service_name),
        adapters=adapters.served(downloaded, engine),
    )
    if not model.chat_template.is_missing:
        log.info("In chats, %s", model.chat_format.describe())
    return model


def _chat_template(text: str | None, origin: str, loaded: Loaded) -> ChatTemplate:
    if text is not None:
        log.info("The chat template is that of %s", origin)
        return ChatTemplate(
            {"default": text}, loaded.tokenizer, loaded.chat_template.response_template
        )
    if loaded.chat_template.is_missing:
        log.warning(
            "The model has no chat template, so chat requests will be refused; give one with "
            "--chat-template (in an InferenceService, model.chatTemplate), or use /v1/completions"
        )
    return loaded.chat_template


def _identity(plan: Plan, template: str | None, options: ServeOptions) -> str:
    """A stream must not be resumed on a server that makes another prompt of its messages."""
    if template is None and not options.parse_special_tokens:
        return plan.source.identity
    parts = plan.source.identity, template, options.parse_special_tokens
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _group_settings(plan: Plan, options: ServeOptions) -> dict[str, object]:
    """What all hosts of a group must agree on, by the names that a mismatch is reported under."""
    return {
        "the backend": plan.backend.name,
        "the device": plan.hardware.kind,
        "the model": f"{plan.source.identity} in {plan.source.weight_type}",
        "the adapters' total rank": plan.lora_ranks,
        **{Setting(name).as_flag(): getattr(options, name) for name in SAME_ON_ALL_HOSTS},
    }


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
