"""From a checkpoint to a running embedder or reranker: size, load, warm up. It writes no file."""

import logging

import numpy as np

from arriero.backends import host
from arriero.backends.native import bert, library, llama
from arriero.backends.native.pooling_backend import NativePoolingBackend, Network, needs_one_row
from arriero.backends.native.pooling_weights import PackedPoolingWeights
from arriero.backends.native.program import KvCache, Program
from arriero.backends.native.runner import Runner
from arriero.backends.pooling.contract import PoolingCapacity
from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint
from arriero.model.pooling.config import Encoding, PoolingConfig
from arriero.model.pooling.reading import pooling_head, pooling_weights
from arriero.model.pooling.weights import EncoderConfig, PoolingWeights
from arriero.model.sources.weight_files import unchanged
from arriero.planning.plan import Plan
from arriero.units import format_bytes

log = logging.getLogger(__name__)

# Pages have room for this many times a step's tokens, as each input's last page is partly empty.
_PAGE_ROOM = 4


def load(
    checkpoint: Checkpoint,
    cache: Cache,
    plan: Plan,
    config: PoolingConfig,
    threads: int,
    instruction_set: str | None = None,
) -> NativePoolingBackend:
    """By default, it uses the best instruction set that this processor has."""
    source = pooling_weights(checkpoint)
    plan = plan.fit(host.available_memory())
    usable = library.usable_kernels()
    instruction_set = instruction_set or next(iter(usable))
    with unchanged(checkpoint.fetch(), cache):
        head = pooling_head(checkpoint, config.task)
        network = _start(source, plan, config, usable[instruction_set], threads)
    capacity = PoolingCapacity(plan.context_tokens, plan.step_tokens, plan.slots)
    backend = NativePoolingBackend(network, config.modes, head, capacity, plan.weight_type)
    if not np.isfinite(backend.pool([Encoding([0])])).all():
        raise ModelError(
            f"{checkpoint.name} gives values that are not finite; download or convert it again."
        )
    log.info("Threads: %d", threads)
    log.info(
        "Loaded %s: %s, %s of %s weights, kernels: %s",
        checkpoint.name,
        plan.served.architecture,
        format_bytes(plan.served.weight_bytes),
        plan.weight_type,
        instruction_set,
    )
    return backend


def _start(
    source: PoolingWeights, plan: Plan, pooling: PoolingConfig, kernels: int, threads: int
) -> Network:
    config, selects = source.config, needs_one_row(pooling.modes)
    weights = PackedPoolingWeights(source, kernels, plan.weight_type)
    program = Program(plan.step_tokens, plan.slots, wide_inputs=True)
    pages = -(-_PAGE_ROOM * plan.step_tokens // library.PAGE_TOKENS)
    if isinstance(config, EncoderConfig):
        cache = KvCache(pages, None, config.heads, config.hidden_size // config.heads)
        hidden, inputs = bert.build(program, config, weights, cache, selects)
    else:
        cache, inputs = KvCache(pages, None, config.kv_heads, config.head_dim), None
        frequencies = source.rope_frequencies()
        hidden = llama.build_embedder(program, config, weights, frequencies, cache, selects)
    weights.read(threads)
    runner = Runner(program, kernels, threads, weights, cache)
    return Network(runner, program.array(hidden), inputs, config.vocab_size, pages)
