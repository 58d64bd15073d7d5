"""LoRA on JAX: adapters and the base in one step, against PEFT in float32."""

import numpy as np
import pytest

from arriero.backends.contract import Chunk
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import TOKENS, make_tiny, to_gguf
from tests.support.jax_backend import load_jax
from tests.support.numerics import TOP
from tests.support.paged_lora import RANKS, errors_after_caching, lora_errors, peft_adapters

SIZES = RequestedLimits(context_tokens=256, kv_cache_tokens=512, slots=4, step_tokens=64)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """On four devices its KV heads are copied, and its query heads and its MLP are padded."""
    folder = tmp_path_factory.mktemp("lora")
    sizes = {"num_attention_heads": 6, "head_dim": 16, "hidden_size": 48, "intermediate_size": 90}
    base = make_tiny(folder / "base", attention_bias=True, **sizes)
    return base, *peft_adapters(folder, base)


def load(path, **options):
    return load_jax(path, sizes=SIZES, lora_ranks=RANKS, least_bucket=64, **options)


def test_from_a_gguf_with_unrolled_layers(model, tmp_path):
    base, *adapters = model
    backend = load(to_gguf(base, tmp_path / "m.gguf"), stacked=False)
    assert backend.capacity.lora_ranks == RANKS
    assert max((errors := lora_errors(backend, *adapters)).values()) < 1e-3, errors
    assert max((errors := errors_after_caching(backend, base, *adapters)).values()) < 1e-3, errors


def test_int8_weights_take_an_adapter_that_is_not_quantized(model):
    base, adapters, oracle = model
    backend, tokens = load(base, weight_type="INT8"), TOKENS[:60]
    backend.add_adapter(1, adapters["wide"])
    [result] = backend.step([Chunk(0, tokens, 0, 59, 60, TOP, scored=range(59), adapter=1)])
    logprobs = np.array([choice.logprob for choice in result.scored])
    off, plain = (np.abs(logprobs - oracle.token_logprobs(tokens, n)) for n in ("wide", None))
    assert 1e-4 < off.mean() < 0.05 < plain.mean() / 5


def test_on_four_devices_a_step_ahead_and_with_nothing_compiled_after_the_start(model, caplog):
    base, *adapters = model
    backend = load(base, count=4, run_ahead=True)
    import jax

    caplog.clear()
    with jax.log_compiles():
        errors = lora_errors(backend, *adapters)
    assert max(errors.values()) < 1e-3, errors
    assert "Compiling" not in caplog.text
