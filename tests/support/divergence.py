"""How far native and llama.cpp are from transformers in float32, on a GGUF's own weights."""

import sys
from unittest import mock

import numpy as np
import torch

from arriero.backends.contract import Chunk, ChunkResult, Sampling
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.weights import weights_of
from tests.support.checkpoints import running
from tests.support.native_backend import load_native

# The conversion that stores most matrices in each tensor type.
CONVERSIONS = {
    name: name for name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
}
CONVERSIONS |= {"Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "Q6_K": "Q6_K"}


def is_close_enough(ours, llamacpp):
    return ours <= 1.1 * llamacpp or ours < 1e-4


def divergences(oracle, gguf, tokens, instruction_sets):
    """The mean KL divergence of llama.cpp and of each of our kernels. It changes the oracle."""
    weights = weights_of(open_checkpoint(str(gguf), Cache()))
    for name, weight in oracle.model.named_parameters():
        stored = np.concatenate(list(weights.blocks(name)))
        weight.data = torch.from_numpy(stored).reshape(weight.shape)
    expected = oracle.logprobs(tokens)[:-1]

    def divergence(backend):
        actual = torch.from_numpy(_logits(backend, tokens)).double().log_softmax(-1)
        reference = torch.from_numpy(expected).double().log_softmax(-1)
        return float((reference.exp() * (reference - actual)).sum(-1).mean())

    with running(gguf, Cache(), kv_cache_tokens=1024) as loaded:
        theirs = divergence(loaded.backend)
    return theirs, {name: divergence(load_native(gguf, kernels=name)) for name in instruction_sets}


def _logits(backend, tokens):
    """Logits do not cross the contract, so they are taken on their way to the sampler."""
    rows, stride = [], backend.capacity.step_outputs

    def keep(chunk, logits_at):
        rows.extend(logits_at(position).copy() for position in chunk.scored)
        return ChunkResult()

    with mock.patch.object(sys.modules[type(backend).__module__], "finish_chunk", keep):
        for start in range(0, len(tokens) - 1, stride):
            span = range(start, min(start + stride, len(tokens) - 1))
            backend.step([Chunk(0, tokens, start, span.stop, len(tokens), Sampling(), scored=span)])
    return np.array(rows)
