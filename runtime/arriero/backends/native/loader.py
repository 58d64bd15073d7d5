"""From a checkpoint to a running native backend: convert if need be, size, load, warm up."""

import logging
from dataclasses import replace

from arriero.backends import conversion, host
from arriero.backends.contract import Capacity
from arriero.backends.loading import log_capacity, warm_up
from arriero.backends.native import library, llama
from arriero.backends.native.adapters import PackedAdapters
from arriero.backends.native.backend import NativeBackend
from arriero.backends.native.program import KvCache, Program
from arriero.backends.native.runner import Runner
from arriero.backends.native.weights import PackedGguf
from arriero.backends.paged.sizing import paged_capacity
from arriero.model.architectures.llama_config import ModelConfig
from arriero.model.architectures.rope import MAX_POSITIONS
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
from arriero.model.sources.weight_files import unchanged
from arriero.model.weights import GgufWeights
from arriero.planning.plan import Plan
from arriero.units import format_bytes

log = logging.getLogger(__name__)


def load(
    checkpoint: Checkpoint,
    cache: Cache,
    plan: Plan,
    threads: int,
    instruction_set: str | None = None,
) -> NativeBackend:
    """By default, it uses the best instruction set that this processor has."""
    gguf = _as_gguf(checkpoint, cache, plan, threads)
    source = GgufWeights(gguf)  # Checks every tensor's shape against the model's dimensions.
    config = _with_windows(source.config, checkpoint)
    # The file's own size replaces the estimate. A conversion's context ends at a sliding window.
    facts = replace(gguf.facts, context_length=plan.served.context_length)
    plan = replace(plan, served=facts).fit(host.available_memory())
    capacity = paged_capacity(plan, library.PAGE_TOKENS, max_pages_per_sequence=MAX_POSITIONS)

    usable = library.usable_kernels()
    instruction_set = instruction_set or next(iter(usable))
    with unchanged(gguf.fetch(), cache):
        runner, adapters = _start(source, config, capacity, usable[instruction_set], threads)
    backend = NativeBackend(runner, capacity, facts.weight_type, adapters)
    warm_up(backend)
    log.info("Threads: %d", threads)
    log.info(
        "Loaded %s: %s, %s of %s weights, kernels: %s",
        checkpoint.name,
        facts.architecture,
        format_bytes(facts.weight_bytes),
        facts.weight_type,
        instruction_set,
    )
    log_capacity(capacity, facts.context_length)
    return backend


def _as_gguf(checkpoint: Checkpoint, cache: Cache, plan: Plan, threads: int) -> GgufCheckpoint:
    if isinstance(checkpoint, GgufCheckpoint):
        return checkpoint

    def check_fit() -> None:
        plan.with_least_weights().fit(host.available_memory())

    return conversion.converted(checkpoint, cache, plan.weight_type, threads, check_fit)


def _with_windows(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """A GGUF of these families does not say which layers have a sliding window."""
    if not isinstance(checkpoint, SafetensorsCheckpoint):
        return config
    own = checkpoint.config
    return replace(
        config, sliding_window=own.sliding_window, full_attention_layers=own.full_attention_layers
    )


def _start(
    source: GgufWeights, config: ModelConfig, capacity: Capacity, kernels: int, threads: int
) -> tuple[Runner, PackedAdapters]:
    pages = capacity.total_tokens // capacity.page_tokens + 1  # `Pages` counts from 1.
    cache = KvCache(pages, config.layers, config.kv_heads, config.head_dim)
    weights = PackedGguf(source, kernels)
    program = Program(capacity.step_tokens, capacity.step_outputs)
    llama.build(program, config, weights, source.rope_frequencies(), cache)
    weights.read(threads)
    targets = llama.lora_targets(program, config, weights)
    adapters = PackedAdapters(targets, len(program.parts), weights.panel_rows)
    return Runner(program, kernels, threads, weights, cache), adapters
