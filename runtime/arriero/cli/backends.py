"""Turns the options into a backend's own settings. A framework is imported only once chosen."""

import logging
import os
from collections.abc import Callable
from importlib.util import find_spec

from arriero.backends import hardware, host
from arriero.backends.group.group import Group
from arriero.backends.llamacpp.settings import (
    KV_TYPES,
    WEIGHT_TYPES,
    LlamaCppSettings,
    ggml_type_name,
)
from arriero.backends.loading import Loaded, RequestedLimits
from arriero.backends.selection import Selection, check_device, select_backend
from arriero.backends.torch.devices.start import gpu_obstacle, start_torch
from arriero.cli import entry
from arriero.cli.bus_error import explain_bus_errors
from arriero.cli.options import ONLY_FOR, SAME_ON_ALL_HOSTS, ServeOptions
from arriero.errors import OptionError
from arriero.extras import how_to_install
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, load_tokenizer
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.tokenizer.base import Tokenizer
from arriero.planning import memory

log = logging.getLogger(__name__)

Load = Callable[[Checkpoint, Cache, RequestedLimits], Loaded]

_DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}


def choose_backend(
    options: ServeOptions, group: Group | None = None
) -> Callable[[Checkpoint], tuple[Selection, Load]]:
    """Refuses a missing device now, and any other wrong option before weights are downloaded."""
    found = None if options.device == "cpu" else hardware.find_accelerator()
    check_device(options.device, found)
    asked = _weight_type(options, (*WEIGHT_TYPES, "INT8"))

    def for_model(checkpoint: Checkpoint) -> tuple[Selection, Load]:
        def choices(kind: memory.DeviceKind) -> list[str]:
            is_gguf = isinstance(checkpoint, GgufCheckpoint)
            best = memory.default_backend(
                kind, is_gguf, checkpoint.needs_transformers, asked, options.hosts
            )
            converts = best == "torch" and not (checkpoint.needs_transformers or group)
            return [best, "llamacpp"] if converts else [best]

        selection = select_backend(options.backend, options.device, found, choices, _obstacle)
        _refuse_others_options(options, selection.backend)
        explain_bus_errors()
        if group:
            _join(group, options, selection, checkpoint)
        if selection.backend == "llamacpp":
            return selection, _llamacpp(options, selection)
        prepare = _jax if selection.backend == "jax" else _torch
        return selection, prepare(options, selection, group)

    return for_model


def _join(
    group: Group, options: ServeOptions, selection: Selection, checkpoint: Checkpoint
) -> None:
    if selection.backend not in memory.GROUP_BACKENDS:
        raise OptionError(
            f"The {selection.backend} backend cannot span hosts; use jax or torch, or one host."
        )
    settings = {"the backend": selection.backend, "the device": selection.device}
    settings["the model"] = f"{checkpoint.facts.identity} in {checkpoint.facts.weight_type}"
    flags = {f"--{name.replace('_', '-')}": getattr(options, name) for name in SAME_ON_ALL_HOSTS}
    group.join(settings | flags)


def _refuse_others_options(options: ServeOptions, backend: str) -> None:
    for name, owner in ONLY_FOR.items():
        value = getattr(options, name)
        is_off = (name, value) == ("host_cache_tokens", 0)  # As on every other backend.
        if owner != backend and value != getattr(ServeOptions, name) and not is_off:
            raise OptionError(
                f"--{name.replace('_', '-')} is for {owner}, and the backend is {backend}; "
                f"leave it out, or pass --backend {owner}."
            )


def _obstacle(backend: str) -> str | None:
    if backend == "torch" and not (find_spec("torch") and find_spec("transformers")):
        return f"the torch extra is not installed ({how_to_install('torch')})"
    if backend == "torch":
        return gpu_obstacle()
    if backend == "llamacpp":
        from arriero.backends.llamacpp import library

        if not library.has_gpu():
            return "llama-cpp-python was built without CUDA (CMAKE_ARGS=-DGGML_CUDA=ON)"
    return None


def _weight_type(options: ServeOptions, choices: tuple[str, ...]) -> str | None:
    unquantized = options.dtype and _DTYPES[options.dtype]
    quantized = options.quantize and ggml_type_name("--quantize", options.quantize, choices)
    if unquantized and quantized and unquantized != quantized:
        raise OptionError("--dtype and --quantize both set the weight type; give only one.")
    return quantized or unquantized or None


def _llamacpp(options: ServeOptions, selection: Selection) -> Load:
    weight_type = _weight_type(options, WEIGHT_TYPES)
    settings = _llamacpp_settings(options, use_gpu=selection.device == "gpu")
    from arriero.backends.llamacpp import loader

    def load(checkpoint: Checkpoint, cache: Cache, sizes: RequestedLimits) -> Loaded:
        threads = settings.n_threads, settings.n_threads_batch
        log.info("Threads: %d for decoding, %d for batches", *threads)
        return loader.load(checkpoint, cache, settings, sizes, weight_type, entry.abort)

    return load


def _type_on(options: ServeOptions, choices: tuple[str, ...]) -> str | None:
    weight_type = _weight_type(options, choices)
    if weight_type not in (None, *choices):
        raise OptionError(f"--dtype {options.dtype} does not work on a TPU; use bfloat16.")
    return weight_type


def _jax(options: ServeOptions, selection: Selection, group: Group | None) -> Load:
    device = selection.device
    weight_type = _type_on(options, memory.JAX_WEIGHT_TYPES[device])
    threads = options.n_threads or host.compute_threads()
    os.environ["NPROC"] = str(threads)  # XLA would count the host's cores, whatever the quota.

    from arriero.backends.jax.devices import start_jax

    devices = start_jax(device, group)
    from arriero.backends.jax import loader

    def load(checkpoint: Checkpoint, cache: Cache, sizes: RequestedLimits) -> Loaded:
        log.info("Threads: %d", threads)
        tokenizer, template = load_tokenizer(checkpoint, lambda: _llamacpp_tokenizer(checkpoint))
        served = weight_type or memory.default_weight_type(checkpoint.facts, device, "jax")
        backend = loader.load(checkpoint, cache, device, devices, sizes, served, group=group)
        return Loaded(backend, tokenizer, template)

    return load


def _torch(options: ServeOptions, selection: Selection, group: Group | None) -> Load:
    weight_type = _type_on(options, memory.TORCH_WEIGHT_TYPES[selection.device])
    threads, ranks = options.n_threads or host.compute_threads(), options.num_shard
    device = start_torch(selection.backend, selection.device, threads)
    if device.kind == "gpu" and ranks and ranks > device.count:
        raise OptionError(f"--num-shard is {ranks}, but there are {device.count} GPUs; lower it.")
    from arriero.backends.torch import loader

    settings = loader.TorchSettings(
        weight_type or device.weight_type,
        ranks,
        threads,
        options.trust_remote_code,
        group.end if group else entry.abort,
        group,
    )

    def load(checkpoint: Checkpoint, cache: Cache, sizes: RequestedLimits) -> Loaded:
        log.info("Threads: %d", threads)
        tokenizer, template = load_tokenizer(checkpoint, lambda: _llamacpp_tokenizer(checkpoint))
        return Loaded(loader.load(checkpoint, cache, device, sizes, settings), tokenizer, template)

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
        host_cache_tokens=options.host_cache_tokens,
    )
