"""Reads an embedder or a reranker from a checkpoint of either format. Errors are `ModelError`."""

import logging
from collections.abc import Callable
from dataclasses import replace

from arriero.model.checkpoint import Checkpoint
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.pooling import from_safetensors
from arriero.model.pooling.config import PoolingConfig, PoolingTokenizer
from arriero.model.pooling.from_gguf import GgufDecoder, GgufEncoder, GgufUse
from arriero.model.pooling.from_safetensors import SafetensorsNetwork, SafetensorsUse
from arriero.model.pooling.gguf_tokenizer import from_gguf
from arriero.model.pooling.tokenizer import from_fast
from arriero.model.pooling.tokenizer_json import fast_tokenizer, gives_token_types
from arriero.model.pooling.weights import Dense, PoolingWeights
from arriero.model.tokenizer.base import Tokenizer
from arriero.planning.facts import Task

log = logging.getLogger(__name__)


def _use(checkpoint: Checkpoint, task: Task) -> SafetensorsUse | GgufUse:
    assert task != "generate"
    if isinstance(checkpoint, GgufCheckpoint):
        return GgufUse(checkpoint, task)
    return SafetensorsUse(checkpoint, task)


def pooling_config(checkpoint: Checkpoint, task: Task) -> PoolingConfig:
    """Downloads no weights, and refuses whatever no backend could run rightly."""
    return _use(checkpoint, task).config


def pooling_head(checkpoint: Checkpoint, task: Task) -> list[Dense]:
    """Every layer that follows the pooling. Raises if `needs_transformers_head`."""
    return _use(checkpoint, task).head()


def needs_transformers_head(checkpoint: Checkpoint, task: Task) -> bool:
    """Whether only transformers' ForSequenceClassification model knows how to score a pair."""
    return _use(checkpoint, task).needs_transformers_head


def uses_classifier(checkpoint: Checkpoint, task: Task) -> bool:
    """Whether ForSequenceClassification gives the score. Some rerankers have Dense modules."""
    use = _use(checkpoint, task)
    return isinstance(use, SafetensorsUse) and use.uses_classifier


def has_own_code(checkpoint: Checkpoint) -> bool:
    """If so, transformers' class for its family may load it and yet give other results."""
    return not isinstance(checkpoint, GgufCheckpoint) and from_safetensors.has_own_code(checkpoint)


def pooling_weights(checkpoint: Checkpoint) -> PoolingWeights:
    """Checks the headers, and downloads nothing until a tensor is read."""
    if not isinstance(checkpoint, GgufCheckpoint):
        return SafetensorsNetwork(checkpoint)
    return GgufEncoder(checkpoint) if checkpoint.architecture == "bert" else GgufDecoder(checkpoint)


def pooling_tokenizer(
    checkpoint: Checkpoint, fallback: Callable[[], Tokenizer]
) -> PoolingTokenizer:
    """`fallback` is called for a GGUF tokenizer that only llama.cpp can load."""
    config = pooling_config(checkpoint, checkpoint.task or "embed")
    if isinstance(checkpoint, GgufCheckpoint):
        tokenizer = from_gguf(checkpoint.metadata, fallback)
        return replace(tokenizer, include_prompt=config.include_prompt)
    if checkpoint.task == "embed" and not checkpoint.modules.listed:
        # A copy that transformers downloaded lacks the file, even if the model has one.
        log.warning(
            "%s has no modules.json, so its embeddings are the mean of its tokens, not normalized",
            checkpoint.files.label,
        )
    fast, size = fast_tokenizer(checkpoint), checkpoint.facts.vocab_size
    tokenizer = from_fast(fast, size, gives_token_types(checkpoint))
    scores_last = config.modes == ("lasttoken",) and uses_classifier(checkpoint, config.task)
    padding = checkpoint.raw_config.get("pad_token_id") if scores_last else None
    return replace(tokenizer, include_prompt=config.include_prompt, padding=padding)
