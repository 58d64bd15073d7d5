"""On real llama.cpp, a prefix restored from host memory gives the same logprobs as recomputing."""

import gguf
import numpy as np
import pytest

from arriero.backends.contract import Chunk, Sampling
from arriero.backends.llamacpp.settings import LlamaCppSettings
from arriero.engine.kv_cache_manager import KVCacheManager
from arriero.engine.prefix_index import PrefixKey
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import TOKENS, make_tiny, to_gguf
from tests.support.plans import load_llamacpp


def as_gemma3(qwen3, path):
    """Rewrites a Qwen3 GGUF as Gemma 3: two more norms in each layer, and a sliding window."""
    reader, writer = gguf.GGUFReader(qwen3), gguf.GGUFWriter(path, "gemma3")
    for key, field in reader.fields.items():
        if key.startswith(("qwen3.", "tokenizer.")):
            writer.add_key_value(key.replace("qwen3.", "gemma3."), field.contents(), *field.types)
    writer.add_sliding_window(16)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
        for name in ("post_attention_norm", "post_ffw_norm") if "ffn_norm" in tensor.name else ():
            writer.add_tensor(tensor.name.replace("ffn_norm", name), np.ones_like(tensor.data))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("settings", "window"),
    [
        ({}, False),
        ({"flash_attention": False}, False),
        ({"type_k": "Q8_0", "type_v": "Q8_0"}, False),
        ({}, True),
    ],
)
def test_half_of_an_evicted_prefix_is_reused(settings, window, tmp_path):
    path = to_gguf(make_tiny(tmp_path / "model", "qwen3", head_dim=32), tmp_path / "q.gguf")
    path = as_gemma3(path, tmp_path / "g.gguf") if window else path
    cache, settings = Cache(tmp_path / "cache"), LlamaCppSettings(1, 1, **settings)
    checkpoint = open_checkpoint(str(path), cache)
    backend = load_llamacpp(checkpoint, cache, settings, RequestedLimits(256, slots=1)).backend
    kv_cache = KVCacheManager(backend)

    def answer(tokens):
        key = PrefixKey("").plus(tokens)
        kv_cache.swap_in(key, len(tokens) - 1, 0, 256)
        slot = kv_cache.acquire(key, *kv_cache.best_prefix(key, len(tokens) - 1))
        start, end = kv_cache.lengths[slot], len(tokens)
        sampling = Sampling(logprobs="raw", top_logprobs=3)
        [result] = backend.step([Chunk(slot, tokens, start, end, end, sampling, draw=True)])
        kv_cache.lengths[slot] = end
        kv_cache.mark_cached(slot, key)
        return start, [logprob for _, logprob in result.drawn[0].top]

    half = [*TOKENS[:70], 7, 8]
    _, fresh = answer(half)
    for other in (TOKENS[:140], TOKENS[::-1]):
        answer(other)
    num_cached_tokens, found = answer(half)
    backend.close()
    assert found == pytest.approx(fresh, abs=0.1)
    assert num_cached_tokens >= 70 or window
