"""From a GGUF file to a running embedder or reranker on llama.cpp."""

import logging

import numpy as np

from arriero.backends import mapped
from arriero.backends.contract import Description
from arriero.backends.llamacpp.library import llama
from arriero.backends.llamacpp.loader import fit
from arriero.backends.llamacpp.model import Model, without_aborting
from arriero.backends.llamacpp.pooling import LlamaCppPooling, Readout
from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.backends.llamacpp.token_types import PairEmbedder, check_tables, has_token_types
from arriero.backends.loading import LoadRequest
from arriero.backends.pooling.contract import PoolingBackend, PoolingCapacity
from arriero.errors import ModelError
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.pooling.config import Encoding, PoolingConfig
from arriero.model.pooling.reading import pooling_head
from arriero.model.sources.weight_files import unchanged
from arriero.planning.plan import Plan
from arriero.units import format_bytes

log = logging.getLogger(__name__)

_POOLING_TYPES: dict[tuple[str, ...], int] = {
    ("cls",): llama.LLAMA_POOLING_TYPE_CLS,
    ("mean",): llama.LLAMA_POOLING_TYPE_MEAN,
    ("lasttoken",): llama.LLAMA_POOLING_TYPE_LAST,
}


def load(
    plan: Plan, request: LoadRequest, config: PoolingConfig, settings: LlamaCppSettings
) -> PoolingBackend:
    gguf, facts = request.checkpoint, plan.served
    assert isinstance(gguf, GgufCheckpoint)
    plan = fit(plan, settings)  # From the header, before any long download.
    if has_pairs := config.task == "rerank" and has_token_types(gguf):
        check_tables(gguf)
    parts = gguf.fetch()

    def start() -> PoolingBackend:
        readout = _readout(gguf, config)
        backend = LlamaCppPooling(
            Model(parts, settings),
            PoolingCapacity(plan.context_tokens, plan.step_tokens, plan.slots),
            Description("llamacpp", plan.hardware.kind, facts.weight_type),
            settings,
            readout,
            PairEmbedder(gguf) if has_pairs else None,
            gguf.rope[0] if gguf.rope_override else None,
        )
        [result] = backend.pool([Encoding([0])])  # Touches every weight.
        if len(result) != config.dimensions or not np.isfinite(result).all():
            backend.close()
            raise ModelError(
                f"llama.cpp does not get {config.dimensions} finite values from {gguf.name}; "
                "use another GGUF file, or the safetensors checkpoint."
            )
        return backend

    with unchanged(parts, request.cache) as files:
        backend = without_aborting(start, str(parts[0]))
    if settings.mmap or has_pairs:
        backend = mapped.guard(backend, files, request.on_lost)
    log.info(
        "Loaded %s: %s, %s of %s weights",
        gguf.name,
        facts.architecture,
        format_bytes(facts.weight_bytes),
        facts.weight_type,
    )
    return backend


def _readout(gguf: GgufCheckpoint, config: PoolingConfig) -> Readout:
    """llama.cpp pools where it can, as it then skips a decoder's logits and copies less."""
    pooling_type = llama.LLAMA_POOLING_TYPE_NONE
    if config.include_prompt or config.modes == ("lasttoken",):
        pooling_type = _POOLING_TYPES.get(config.modes, pooling_type)
    # llama.cpp applies the file's Dense modules, whatever the pooling.
    has_dense = any(name.startswith(("dense_2.", "dense_3.")) for name in gguf.tensors)
    return Readout(pooling_type, config.modes, [] if has_dense else pooling_head(gguf, config.task))
