"""Starts the llama.cpp backend."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.backends.loading import Entrypoint, Loaded, LoadRequest
from arriero.backends.pooling.contract import PoolingBackend
from arriero.errors import OptionError
from arriero.extras import how_to_install
from arriero.model.checkpoint import Checkpoint
from arriero.model.pooling.config import PoolingConfig
from arriero.model.tokenizer.base import Tokenizer
from arriero.planning.hardware import DeviceKind
from arriero.planning.plan import Plan
from arriero.planning.weight_types import KV_CACHE_BITS, parse_type

log = logging.getLogger(__name__)


class LlamaCpp(Entrypoint):
    def unavailable_reason(self, kind: DeviceKind) -> str | None:
        if kind == "cpu":
            return None
        from arriero.backends.llamacpp import library

        if library.has_gpu():
            return None
        return "llama-cpp-python was built without CUDA (CMAKE_ARGS=-DGGML_CUDA=ON)"

    def check_options(self, plan: Plan, options: Mapping[str, Any]) -> None:
        settings_of(plan, options, threads=1)

    def check_memory(self, plan: Plan, memory_bytes: int) -> None:
        if plan.hardware.kind == "cpu":  # On a GPU, the layers that do not fit stay on the host.
            plan.with_least_weights().fit(memory_bytes)

    def load(self, plan: Plan, request: LoadRequest) -> Loaded:
        settings = settings_of(plan, request.options, request.threads)
        from arriero.backends.llamacpp import loader

        threads = settings.n_threads, settings.n_threads_batch
        log.info("Threads: %d for decoding, %d for batches", *threads)
        return loader.load(request.checkpoint, request.cache, plan, settings, request.on_lost)

    def load_pooling(
        self, plan: Plan, request: LoadRequest, config: PoolingConfig
    ) -> PoolingBackend:
        settings = settings_of(plan, request.options, request.threads)
        from arriero.backends.llamacpp import pooling_loader

        log.info("Threads: %d", request.threads)
        return pooling_loader.load(plan, request, config, settings)


def gguf_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """llama.cpp's tokenizer without the weights, for GGUF vocabularies that we cannot rebuild."""
    try:
        from arriero.backends.llamacpp.model import Model, without_aborting
    except OptionError as error:
        raise OptionError(
            f"The tokenizer of {checkpoint.name} needs llama.cpp, which cannot be loaded "
            f"({error.__cause__}); {how_to_install('llamacpp')}."
        ) from error

    parts, settings = checkpoint.fetch(), LlamaCppSettings(1, 1)
    return without_aborting(
        lambda: Model(parts, settings, vocab_only=True).tokenizer(), str(parts[0])
    )


def settings_of(plan: Plan, options: Mapping[str, Any], threads: int) -> LlamaCppSettings:
    use_gpu = plan.hardware.kind == "gpu"
    common = LlamaCppSettings(
        n_threads=threads,
        n_threads_batch=threads,
        use_gpu=use_gpu,
        n_gpu_layers=options["n_gpu_layers"],
        numa=options["numa"],
        mmap=not options["disable_mmap"],
        mlock=options["use_mlock"],
    )
    if plan.pools:
        return replace(common, split_mode="0") if use_gpu else common  # On one GPU.
    return replace(
        common,
        n_threads_batch=options["n_threads_batch"] or threads,
        physical_batch_tokens=options["max_physical_batch_total_tokens"],
        split_mode=options["split_mode"].lower(),
        offload_kqv=not options["disable_offload_kqv"],
        flash_attention=not options["disable_flash_attention"],
        type_k=parse_type("type_k", options["type_k"], tuple(KV_CACHE_BITS)),
        type_v=parse_type("type_v", options["type_v"], tuple(KV_CACHE_BITS)),
        host_cache_tokens=options["host_cache_tokens"],
    )
