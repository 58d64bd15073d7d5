"""Builds the served model from the options: checks them, picks the backend and loads it."""

import logging
from pathlib import Path

from arriero.api.service import Limits, Service
from arriero.api.tracing import Tracing
from arriero.backends import hardware, host
from arriero.backends.contract import Watermark
from arriero.backends.llamacpp.settings import (
    KV_TYPES,
    WEIGHT_TYPES,
    LlamaCppSettings,
    ggml_type_name,
)
from arriero.backends.selection import select_backend
from arriero.cli.options import ServeOptions
from arriero.engine.engine import Engine
from arriero.errors import OptionError
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, open_checkpoint
from arriero.model.files.base import read_json
from arriero.model.files.folder import FolderFiles
from arriero.model.generation_config import GenerationConfig, parse_generation_config
from arriero.model.rope import RopeOverride

log = logging.getLogger(__name__)

_DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}


def build_service(options: ServeOptions) -> Service:
    """Blocks for as long as downloading, converting and loading take."""
    inputs, total = options.max_input_tokens, options.max_total_tokens
    if inputs and total and inputs >= total:
        raise OptionError(
            f"--max-input-tokens ({inputs}) must be below --max-total-tokens ({total}), "
            "to leave room for an answer."
        )
    api_key, weight_type = _api_key(options.api_key), _weight_type(options)
    rope = RopeOverride.of(options.rope_scaling, options.rope_factor)

    from arriero.backends.llamacpp import library, loader

    found = None if options.device == "cpu" else hardware.find_accelerator()
    selection = select_backend(options.backend, options.device, found, library.has_gpu())
    settings = _llamacpp_settings(options, use_gpu=selection.device == "gpu")
    cache = Cache(options.cache_dir)
    checkpoint = open_checkpoint(options.model, cache, options.revision, rope)
    defaults = _generation_config(options.generation_config, checkpoint)
    log.log(
        logging.WARNING if selection.wasteful else logging.INFO,
        "Using the %s backend on the %s: %s",
        selection.backend,
        selection.device.upper(),
        selection.reason,
    )
    log.info(
        "Threads: %d for decoding, %d for batches", settings.n_threads, settings.n_threads_batch
    )
    sizes = loader.Sizes(
        context_tokens=total,
        min_context_tokens=inputs + 1 if inputs else 0,
        pool_tokens=options.max_batch_total_tokens,
        slots=options.max_batch_size,
        step_tokens=options.max_batch_prefill_tokens,
    )
    loaded = loader.load(checkpoint, cache, settings, sizes, weight_type)

    context = loaded.backend.capacity.sequence_tokens
    cap = options.max_new_tokens or defaults.max_new_tokens
    if cap:
        origin = "--max-new-tokens" if options.max_new_tokens else "the generation config"
        log.info("Every output is capped at %d tokens, by %s", cap, origin)
    if values := defaults.sampling_defaults():
        log.info("Sampling defaults: %s", ", ".join(f"{k}={v}" for k, v in values.items()))
    return Service(
        name=options.served_model_name or checkpoint.name,
        engine=Engine(loaded.backend, loaded.tokenizer, options.speculate, options.step_timeout),
        tokenizer=loaded.tokenizer,
        chat_template=loaded.chat_template,
        limits=Limits(inputs or context - 1, context, cap, options.max_concurrent_requests),
        defaults=defaults,
        revision=checkpoint.files.revision,
        watermark=Watermark(options.watermark_gamma, options.watermark_delta),
        api_key=api_key,
        tracing=Tracing(options.otlp_endpoint, options.otlp_service_name),
    )


def _api_key(given: str | None) -> str | None:
    """A key from a Secret often ends in a newline. An empty one must not open the door."""
    if given is None:
        return None
    key = given.removeprefix("\ufeff").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise OptionError("The API key is empty or not printable ASCII; set another, or none.")
    return key


def _weight_type(options: ServeOptions) -> str | None:
    unquantized = options.dtype and _DTYPES[options.dtype]
    quantized = options.quantize and ggml_type_name("--quantize", options.quantize, WEIGHT_TYPES)
    if unquantized and quantized and unquantized != quantized:
        raise OptionError("--dtype and --quantize both set the weight type; give only one.")
    return quantized or unquantized or None


def _llamacpp_settings(options: ServeOptions, use_gpu: bool) -> LlamaCppSettings:
    threads = options.n_threads or host.compute_threads()
    return LlamaCppSettings(
        n_threads=threads,
        n_threads_batch=options.n_threads_batch or threads,
        physical_batch_tokens=options.max_physical_batch_total_tokens,
        use_gpu=use_gpu,
        n_gpu_layers=options.n_gpu_layers,
        split_mode=options.split_mode.lower(),
        numa=options.numa,
        mmap=not options.disable_mmap,
        mlock=options.use_mlock,
        offload_kqv=not options.disable_offload_kqv,
        flash_attention=not options.disable_flash_attention,
        type_k=ggml_type_name("--type-k", options.type_k, KV_TYPES),
        type_v=ggml_type_name("--type-v", options.type_v, KV_TYPES),
    )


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
