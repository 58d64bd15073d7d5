"""Reads an embedder or a reranker from a checkpoint of either format. Errors are `ModelError`."""

from collections.abc import Callable
from dataclasses import replace

from arriero.model.checkpoint import Checkpoint
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.pooling import from_safetensors, tokenizer, tokenizer_json
from arriero.model.pooling.config import PoolingConfig, PoolingTokenizer
from arriero.model.pooling.from_safetensors import SafetensorsNetwork, SafetensorsUse
from arriero.model.pooling.weights import Dense, PoolingWeights
from arriero.model.tokenizer.base import Tokenizer
from arriero.planning.facts import Task


def _use(checkpoint: Checkpoint, task: Task) -> SafetensorsUse:
    assert task != "generate"
    assert not isinstance(checkpoint, GgufCheckpoint)
    return SafetensorsUse(checkpoint, task)


def pooling_config(checkpoint: Checkpoint, task: Task) -> PoolingConfig:
    """Downloads no weights, and refuses whatever no backend could run rightly."""
    return _use(checkpoint, task).config


def pooling_head(checkpoint: Checkpoint, task: Task) -> list[Dense]:
    """The layers that follow the pooling. Raises if `needs_transformers_head`."""
    return _use(checkpoint, task).head()


def needs_transformers_head(checkpoint: Checkpoint, task: Task) -> bool:
    """Whether only transformers' ForSequenceClassification model knows how to score a pair."""
    return _use(checkpoint, task).needs_transformers_head


def has_own_code(checkpoint: Checkpoint) -> bool:
    """If so, transformers' class for its family may load it and yet give other results."""
    return not isinstance(checkpoint, GgufCheckpoint) and from_safetensors.has_own_code(checkpoint)


def pooling_weights(checkpoint: Checkpoint) -> PoolingWeights:
    """Checks the headers, and downloads nothing until a tensor is read."""
    assert not isinstance(checkpoint, GgufCheckpoint)
    return SafetensorsNetwork(checkpoint)


def pooling_tokenizer(
    checkpoint: Checkpoint, fallback: Callable[[], Tokenizer]
) -> PoolingTokenizer:
    """`fallback` is called for a GGUF tokenizer that only llama.cpp can load."""
    assert not isinstance(checkpoint, GgufCheckpoint)
    config = pooling_config(checkpoint, checkpoint.task or "embed")
    types = config.task == "rerank" and tokenizer_json.gives_token_types(checkpoint)
    types = types and checkpoint.raw_config.get("type_vocab_size", 2) not in (0, 1)
    fast = tokenizer_json.fast_tokenizer(checkpoint)
    framing = tokenizer.from_fast(fast, checkpoint.facts.vocab_size, types)
    scores_last = config.modes == ("lasttoken",) and _use(checkpoint, config.task).uses_classifier
    padding = checkpoint.raw_config.get("pad_token_id") if scores_last else None
    return replace(framing, include_prompt=config.include_prompt, padding=padding)
