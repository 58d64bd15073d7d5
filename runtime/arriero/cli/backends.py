"""Turns the options into a backend's own settings. A framework is imported only once chosen."""

import dataclasses
import logging
import os
from collections.abc import Callable

from arriero.backends import hardware, host
from arriero.backends.llamacpp.settings import (
    KV_TYPES,
    WEIGHT_TYPES,
    LlamaCppSettings,
    ggml_type_name,
)
from arriero.backends.loading import Loaded, Sizes
from arriero.backends.selection import Selection, select_backend
from arriero.cli.options import LLAMACPP_ONLY, ServeOptions
from arriero.errors import OptionError
from arriero.model import memory
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, text_of
from arriero.model.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Load = Callable[[Checkpoint, Cache, Sizes], Loaded]

_DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}


def choose_backend(options: ServeOptions) -> tuple[Selection, Load]:
    """Refuses a wrong option now, before anything is downloaded."""

    def llamacpp_has_gpu() -> bool:
        from arriero.backends.llamacpp import library

        return library.has_gpu()

    found = None if options.device == "cpu" else hardware.find_accelerator()
    selection = select_backend(options.backend, options.device, found, llamacpp_has_gpu)
    prepare = _jax if selection.backend == "jax" else _llamacpp
    return selection, prepare(options, selection.device)


def _weight_type(options: ServeOptions, choices: tuple[str, ...]) -> str | None:
    unquantized = options.dtype and _DTYPES[options.dtype]
    quantized = options.quantize and ggml_type_name("--quantize", options.quantize, choices)
    if unquantized and quantized and unquantized != quantized:
        raise OptionError("--dtype and --quantize both set the weight type; give only one.")
    return quantized or unquantized or None


def _llamacpp(options: ServeOptions, device: memory.DeviceKind) -> Load:
    weight_type = _weight_type(options, WEIGHT_TYPES)
    settings = _llamacpp_settings(options, use_gpu=device == "gpu")
    from arriero.backends.llamacpp import loader

    def load(checkpoint: Checkpoint, cache: Cache, sizes: Sizes) -> Loaded:
        threads = settings.n_threads, settings.n_threads_batch
        log.info("Threads: %d for decoding, %d for batches", *threads)
        return loader.load(checkpoint, cache, settings, sizes, weight_type)

    return load


def _jax(options: ServeOptions, device: memory.DeviceKind) -> Load:
    weight_type = _weight_type(options, memory.JAX_WEIGHT_TYPES[device])
    if weight_type not in (None, *memory.JAX_WEIGHT_TYPES[device]):
        raise OptionError(f"--dtype {options.dtype} does not work on a TPU; use bfloat16.")
    for field in dataclasses.fields(options):
        if field.name in LLAMACPP_ONLY and getattr(options, field.name) != field.default:
            flag = f"--{field.name.replace('_', '-')}"
            raise OptionError(f"{flag} is for llama.cpp, and the backend is jax; leave it out.")
    threads = options.n_threads or host.compute_threads()
    os.environ["NPROC"] = str(threads)  # XLA would count the host's cores, whatever the quota.

    from arriero.backends.jax.devices import start_jax

    devices = start_jax(device)
    from arriero.backends.jax import loader

    def load(checkpoint: Checkpoint, cache: Cache, sizes: Sizes) -> Loaded:
        log.info("Threads: %d", threads)
        tokenizer, template = text_of(checkpoint, lambda: _llamacpp_tokenizer(checkpoint))
        served = weight_type or memory.default_weight_type(checkpoint.facts, device, "jax")
        backend = loader.load(checkpoint, cache, device, devices, sizes, served)
        return Loaded(backend, tokenizer, template)

    return load


def _llamacpp_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    from arriero.backends.llamacpp.model import Model, without_aborting

    parts, settings = checkpoint.fetch(), LlamaCppSettings(1, 1)
    return without_aborting(
        lambda: Model(parts, settings, vocab_only=True).tokenizer(), str(parts[0])
    )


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
