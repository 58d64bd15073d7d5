"""From a checkpoint to a running llama.cpp backend: convert if need be, size, load, warm up."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace

from arriero.backends import host, mapped
from arriero.backends.contract import Capacity
from arriero.backends.llamacpp import conversion, library
from arriero.backends.llamacpp.backend import LlamaCppBackend
from arriero.backends.llamacpp.model import Model, without_aborting
from arriero.backends.llamacpp.settings import (
    LlamaCppSettings,
    bits_per_weight,
    refuse_weight_type,
)
from arriero.backends.loading import Loaded, RequestedLimits, log_capacity, warm_up
from arriero.errors import ModelError, OptionError
from arriero.model.architectures.rope import RopeOverride
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, load_tokenizer
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.gguf_header import WINDOW_KEY
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.sources.folder import FolderFiles
from arriero.model.sources.weight_files import check_loaded, unchanged
from arriero.planning import memory
from arriero.planning.facts import ModelFacts
from arriero.units import format_bytes

log = logging.getLogger(__name__)

_USEFUL_CONTEXT = 4096
_HOST_CACHE_SHARE_OF_SPARE = 0.25


def load(
    checkpoint: Checkpoint,
    cache: Cache,
    settings: LlamaCppSettings,
    sizes: RequestedLimits,
    weight_type: str | None = None,
    on_lost: Callable[[str], None] | None = None,
) -> Loaded:
    """With `on_lost`, mapped files are watched, and it gets the cause if one changes."""
    if isinstance(checkpoint, SafetensorsCheckpoint):
        if weight_type is None:
            # A cached conversion must serve without the safetensors, so read no header on a CPU.
            on_gpu = settings.use_gpu and memory.default_weight_type(
                checkpoint.facts, "gpu", "llamacpp"
            )
            weight_type = on_gpu or memory.DEFAULT_WEIGHT_TYPE
        gguf = _converted(checkpoint, cache, settings, sizes, weight_type)
    else:
        refuse_weight_type(weight_type)
        gguf = checkpoint

    facts = gguf.facts
    settings = offloading_what_fits(facts, settings, sizes)
    if (
        settings.use_gpu
        and settings.n_gpu_layers is not None
        and settings.n_gpu_layers < facts.layers
    ):
        log.warning("Only %d of %d layers are on the GPU", settings.n_gpu_layers, facts.layers)
    capacity = _capacity(facts, settings, sizes)  # From the header, before any long download.
    parts = gguf.fetch()
    with unchanged(parts, cache) as files:
        label = str(parts[0])
        loaded = without_aborting(lambda: _start(checkpoint, gguf, settings, capacity), label)
    if settings.mmap and on_lost:
        loaded = replace(loaded, backend=mapped.guard(loaded.backend, files, on_lost))
    log.info(
        "Loaded %s: %s, %s of %s weights, vector instructions: %s",
        checkpoint.name,
        facts.architecture,
        format_bytes(facts.weight_bytes),
        facts.weight_type,
        " ".join(library.vector_instructions()) or "none, so it will be slow",
    )
    log_capacity(capacity, facts.context_length)
    if window := gguf.metadata.get(WINDOW_KEY):
        log.info("On llama.cpp, the context ends at the model's sliding window of %d", window)
    return loaded


def _start(
    checkpoint: Checkpoint, gguf: GgufCheckpoint, settings: LlamaCppSettings, capacity: Capacity
) -> Loaded:
    model = Model(gguf.fetch(), settings)
    tokenizer, template = load_tokenizer(checkpoint, model.tokenizer)
    if model.has_sliding_window and capacity.host_tokens:
        # llama.cpp saves only the last window, so a restored prefix could not be cut back.
        log.info("Evicted prefixes are not kept in host memory, as the model has a sliding window")
        capacity = replace(capacity, host_tokens=0)
    rope = gguf.rope[0] if gguf.rope_override else None
    backend = LlamaCppBackend(model, capacity, settings, gguf.facts, rope)
    warm_up(backend, tokenizer.bos_id or 0)
    return Loaded(backend, tokenizer, template)


def _converted(
    checkpoint: SafetensorsCheckpoint,
    cache: Cache,
    settings: LlamaCppSettings,
    sizes: RequestedLimits,
    weight_type: str,
) -> GgufCheckpoint:
    path = conversion.cached_path(checkpoint, weight_type, cache)
    if not path.exists():
        # If it cannot fit even at the least that this type can weigh, say so before downloading.
        facts = conversion.expected_facts(checkpoint, weight_type)
        _capacity(facts, offloading_what_fits(facts, settings, sizes), sizes)
        with unchanged(checkpoint.fetch(), cache) as files:
            conversion.convert_once(checkpoint, path, weight_type, settings.n_threads)
            try:
                check_loaded(files)
            except ModelError:
                path.unlink(missing_ok=True)  # It may be half of one model and half of another.
                raise
    return GgufCheckpoint(FolderFiles(path.parent), path.name, checkpoint.name, RopeOverride())


def offloading_what_fits(
    facts: ModelFacts, settings: LlamaCppSettings, sizes: RequestedLimits
) -> LlamaCppSettings:
    """Unless told otherwise: as many layers as leave the GPUs room for a useful context."""
    if not settings.use_gpu or settings.n_gpu_layers is not None:
        return settings
    if not (sizes.context_tokens or sizes.pool_tokens):
        useful = max(sizes.min_context_tokens, min(_USEFUL_CONTEXT, facts.context_length))
        sizes = replace(sizes, min_context_tokens=useful)
    for layers in (None, *range(facts.layers - 1, 0, -1)):
        with contextlib.suppress(OptionError):
            _capacity(facts, fewer := replace(settings, n_gpu_layers=layers), sizes)
            return fewer
    return settings


def _capacity(facts: ModelFacts, settings: LlamaCppSettings, sizes: RequestedLimits) -> Capacity:
    outputs = sizes.outputs
    needs = memory.memory_needs(
        facts,
        slots=outputs,
        step_tokens=min(sizes.step_tokens, settings.physical_batch_tokens),
        kv_bits=(bits_per_weight(settings.type_k) + bits_per_weight(settings.type_v)) / 2,
        flash_attention=settings.flash_attention,
    )
    plan = memory.plan_kv(
        needs,
        _available_memory(facts, settings),
        facts.context_length,
        sizes.context_tokens,
        sizes.pool_tokens,
        sizes.min_context_tokens,
    )
    on_host = needs.overhead if settings.use_gpu else needs.total(plan.pool_tokens)
    spare = max(0, host.available_memory() - on_host) // needs.per_token
    saved = settings.host_cache_tokens
    if saved and saved > spare:
        raise OptionError(
            f"--host-cache-tokens is {saved}, and the memory that is left holds {spare}; lower it."
        )
    if saved is None:
        saved = min(plan.pool_tokens, int(spare * _HOST_CACHE_SHARE_OF_SPARE))
    sequence, pool = plan.context_tokens, plan.pool_tokens
    return Capacity(sizes.slots, sequence, pool, sizes.step_tokens, outputs, host_tokens=saved)


def _available_memory(facts: ModelFacts, settings: LlamaCppSettings) -> int:
    """Weights and KV cache are spread as the layers are, so the tighter side decides."""
    if not settings.use_gpu:
        return host.available_memory()
    gpus = library.free_gpu_memory()
    if settings.split_mode.isdecimal():
        gpus = gpus[int(settings.split_mode) :][:1]
    layers = facts.layers if settings.n_gpu_layers is None else settings.n_gpu_layers
    share = min(1.0, layers / facts.layers)
    if not settings.offload_kqv:
        return host.available_memory() + int(share * facts.weight_bytes)
    sides = ((sum(gpus), share), (host.available_memory(), 1 - share))
    return int(min(free / part for free, part in sides if part))
