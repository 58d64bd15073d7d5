"""From a checkpoint to a running llama.cpp backend: convert if need be, size, load, warm up."""

import contextlib
import logging
import math
from collections.abc import Callable
from dataclasses import replace

from arriero.backends import conversion, host, mapped
from arriero.backends.contract import Capacity
from arriero.backends.llamacpp import library
from arriero.backends.llamacpp.backend import LlamaCppBackend
from arriero.backends.llamacpp.model import Model, without_aborting
from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.backends.llamacpp.slots import SEPARATE_CACHES
from arriero.backends.loading import Loaded, log_capacity, warm_up
from arriero.errors import OptionError, Setting
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, load_tokenizer
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.gguf_header import WINDOW_KEY
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.sources.weight_files import unchanged
from arriero.planning.errors import PlanError
from arriero.planning.facts import ModelFacts
from arriero.planning.memory import CUDA_CONTEXT_BYTES, whole_granules
from arriero.planning.plan import Plan
from arriero.units import format_bytes

log = logging.getLogger(__name__)

_USEFUL_CONTEXT = 4096
_HOST_CACHE_SHARE_OF_SPARE = 0.25


def load(
    checkpoint: Checkpoint,
    cache: Cache,
    plan: Plan,
    settings: LlamaCppSettings,
    on_lost: Callable[[str], None] | None = None,
) -> Loaded:
    """With `on_lost`, the mapped files are watched, and it is called if one of them changes."""
    if isinstance(checkpoint, SafetensorsCheckpoint):
        gguf = conversion.converted(
            checkpoint,
            cache,
            plan.weight_type,
            settings.n_threads,
            check_fit=lambda: _check_least_fits(plan, settings),
        )
    else:
        gguf = checkpoint

    facts = gguf.facts
    plan = replace(plan, served=facts)  # The file's own size, in place of the estimate.
    settings = offloading_what_fits(plan, settings)
    if (
        settings.use_gpu
        and settings.n_gpu_layers is not None
        and settings.n_gpu_layers < facts.layers
    ):
        log.warning("Only %d of %d layers are on the GPU", settings.n_gpu_layers, facts.layers)
    capacity = capacity_for(plan, settings)  # From the header, before any long download.
    parts = gguf.fetch()
    with unchanged(parts, cache) as files:
        label = str(parts[0])
        loaded = without_aborting(
            lambda: _start(checkpoint, gguf, cache, settings, capacity), label
        )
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
    log_capacity(loaded.backend.capacity, facts.context_length)
    if window := gguf.metadata.get(WINDOW_KEY):
        log.info("On llama.cpp, the context ends at the model's sliding window of %d", window)
    return loaded


def _start(
    checkpoint: Checkpoint,
    gguf: GgufCheckpoint,
    cache: Cache,
    settings: LlamaCppSettings,
    capacity: Capacity,
) -> Loaded:
    model = Model(gguf.fetch(), settings)
    tokenizer, template = load_tokenizer(checkpoint, model.tokenizer)
    rope = gguf.rope[0] if gguf.rope_override else None
    backend = LlamaCppBackend(model, capacity, settings, gguf.facts, cache.converted, rope)
    warm_up(backend, tokenizer.bos_id or 0)
    return Loaded(backend, tokenizer, template)


def _check_least_fits(plan: Plan, settings: LlamaCppSettings) -> None:
    least = plan.with_least_weights()
    capacity_for(least, offloading_what_fits(least, settings))


def offloading_what_fits(plan: Plan, settings: LlamaCppSettings) -> LlamaCppSettings:
    """Unless `n_gpu_layers` is set, offloads as many layers as leave room for a useful context."""
    if not settings.use_gpu or settings.n_gpu_layers is not None:
        return settings
    limits, facts = plan.options.limits, plan.served
    if not (limits.context_tokens or limits.kv_cache_tokens):
        useful = max(limits.min_context_tokens, min(_USEFUL_CONTEXT, facts.context_length))
        limits = replace(limits, min_context_tokens=useful)
        plan = replace(plan, options=replace(plan.options, limits=limits))
    for layers in (None, *range(facts.layers - 1, 0, -1)):
        with contextlib.suppress(PlanError):
            fit(plan, fewer := replace(settings, n_gpu_layers=layers))
            return fewer
    return settings


def fit(plan: Plan, settings: LlamaCppSettings) -> Plan:
    # llama.cpp spreads the layers by each GPU's free memory, so the GPUs count as one device.
    # The plan counts a CUDA context, which the measured free memory already leaves out.
    available = _available_memory(plan.served, settings) + CUDA_CONTEXT_BYTES * settings.use_gpu
    return replace(plan, devices=1).fit(available)


def capacity_for(plan: Plan, settings: LlamaCppSettings) -> Capacity:
    """Sizes the plan to the free memory, and gives some of the rest to the host cache."""
    plan = fit(plan, settings)
    needs, kv_tokens = plan.fitted_needs, plan.kv_cache_tokens
    on_host = needs.overhead if settings.use_gpu else needs.total(kv_tokens)
    per_token = max(1, needs.per_token)
    spare = max(0, host.available_memory() - on_host) // per_token
    saved = settings.host_cache_tokens
    if saved and saved > spare:
        raise OptionError(
            Setting("host_cache_tokens"),
            f" is {saved}, and the memory that is left holds {spare}; lower it.",
        )
    state_tokens = math.ceil((plan.served.state_bytes or 0) / per_token)
    if saved is None:
        saved = min(kv_tokens + plan.slots * state_tokens, int(spare * _HOST_CACHE_SHARE_OF_SPARE))
    capacity = Capacity(
        plan.slots,
        plan.context_tokens,
        kv_tokens,
        plan.step_tokens,
        plan.step_outputs,
        host_tokens=saved,
        spare_slots=plan.spare_slots or 0,
        # So that a checkpoint, which is a whole shared slot, does not count as a second copy.
        shares_pages=plan.spare_slots is not None,
        lora_ranks=plan.lora_ranks,
        recurrent=bool(plan.served.state_bytes),
        host_state_tokens=state_tokens,
    )
    if plan.served.architecture in SEPARATE_CACHES:
        return _with_whole_contexts(capacity)
    if plan.window_cache_tokens or 0 < plan.served.longest_window < plan.context_tokens:
        return _with_windows(capacity, plan)
    return capacity


def _with_windows(capacity: Capacity, plan: Plan) -> Capacity:
    """llama.cpp reuses cells that have left a window even where those layers have a full cache.

    So that needs checkpoints too, and there their slots take no memory.
    """
    return replace(
        capacity,
        spare_slots=plan.slot_memory.spare(plan.slots),
        shares_pages=True,
        window_tokens=plan.served.longest_window,
        window_cache_tokens=plan.window_cache_tokens,
    )


def _with_whole_contexts(capacity: Capacity) -> Capacity:
    """Where slots share no KV space, there are only as many as have room for a whole context."""
    fitting = max(1, capacity.total_tokens // whole_granules(capacity.sequence_tokens))
    spare = min(capacity.spare_slots, fitting // 3)
    slots = min(capacity.slots, fitting - spare)
    return replace(capacity, slots=slots, spare_slots=spare, shares_pages=False)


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
