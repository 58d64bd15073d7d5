"""LoRA on torch, in float32: adapters and the base in one step, against PEFT."""

import pytest

from arriero.backends.contract import Chunk
from arriero.errors import ModelError
from tests.support.adapters import PeftOracle, load_adapter, make_adapter
from tests.support.checkpoints import TOKENS, make_tiny, to_gguf
from tests.support.numerics import TOP, worst
from tests.support.paged_lora import (
    RANKS,
    MergedOracle,
    SeededAdapter,
    errors_after_caching,
    lora_errors,
    peft_adapters,
)
from tests.support.torch_backend import load_torch


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    base = make_tiny(folder / "base", attention_bias=True)
    return load_torch(base, lora_ranks=RANKS, run_ahead=True), *peft_adapters(folder, base)


def test_adapters_share_steps_and_come_and_go_while_a_step_runs_ahead(llama):
    assert llama[0].capacity.lora_ranks == RANKS
    assert max((errors := lora_errors(*llama)).values()) < 1e-3, errors


def test_a_prompt_that_another_adapter_has_cached(llama, tmp_path):
    base = make_tiny(tmp_path, attention_bias=True)
    backend = load_torch(base, lora_ranks=RANKS, run_ahead=True)
    assert max((errors := errors_after_caching(backend, base, *llama[1:])).values()) < 1e-3, errors


def test_a_prompt_that_joins_the_step_ahead_keeps_its_adapter(llama):
    backend, adapters, oracle = llama
    backend.add_adapter(1, adapters["wide"])
    decode = Chunk(0, TOKENS[:5], 0, 5, 5, TOP, True)
    prompt = Chunk(1, TOKENS[:9], 0, 8, 9, TOP, adapter=1)
    for others in ([], [], [prompt]):
        decode.history.append(backend.step([decode, *others])[0].drawn[0].token)
        decode.start, decode.end = decode.end, decode.end + 1
    assert 1 in backend._prefetched_step.first_row
    prompt.start, prompt.end, prompt.draw = 8, 9, True
    [choice] = backend.step([decode, prompt])[1].drawn
    assert choice.logprob == pytest.approx(oracle.logprobs(TOKENS[:9], "wide")[-1].max(), abs=1e-3)
    for slot in (0, 1):
        backend.release(slot)
    backend.remove_adapter(1)


def test_an_adapter_that_fails_halfway_leaves_its_ranks_free_and_no_weights(llama):
    class Truncated(SeededAdapter):
        def read(self, module):
            if ".1." in module.name:
                raise ModelError("The file has changed.")
            return super().read(module)

    shapes = {f"model.layers.{number}.self_attn.o_proj": (64, 64) for number in (0, 1)}
    with pytest.raises(ModelError, match="has changed"):
        llama[0].add_adapter(2, Truncated(RANKS, shapes))
    assert max((errors := lora_errors(*llama)).values()) < 1e-3, errors


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("phi3", {}), ("gpt2", {"n_inner": 96})],
    ids=["Phi-3's fused projections", "GPT-2's Conv1D"],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_other_architectures(family, sizes, tmp_path):
    base = make_tiny(tmp_path / "base", family, num_key_value_heads=4, **sizes)
    folder = make_adapter(tmp_path / "all", base, target_modules="all-linear")
    backend, adapter = load_torch(base, lora_ranks=4), load_adapter(folder, base, tmp_path)
    assert len(adapter.modules) == 8
    backend.add_adapter(1, adapter)
    chunks = [Chunk(n, TOKENS[:9], 0, 8, 9, TOP, scored=range(8), adapter=n) for n in (0, 1)]
    oracle = PeftOracle(base, {"all": folder})
    for result, name in zip(backend.step(chunks), (None, "all"), strict=True):
        assert worst(result.scored, oracle.logprobs(TOKENS[:9], name)) < 1e-3


def test_two_ranks_from_a_gguf_with_one_kv_head(tmp_path):
    base = make_tiny(tmp_path / "base", num_key_value_heads=1, attention_bias=True)
    backend = load_torch(to_gguf(base, tmp_path / "m.gguf"), ranks=2, lora_ranks=RANKS)
    try:
        errors = lora_errors(backend, *peft_adapters(tmp_path, base))
        assert max(errors.values()) < 1e-3, errors
    finally:
        backend.close()


def test_what_cannot_be_served_is_refused_by_name_and_harms_nothing(tmp_path):
    base = make_tiny(tmp_path, "mixtral", num_local_experts=4)
    backend = load_torch(base, lora_ranks=RANKS)
    for name, shape in {
        "model.layers.0.mlp.gate": (4, 64),
        "model.layers.0.block_sparse_moe.experts.0.w1": (96, 64),
        "model.layers.0.self_attn.k_proj": (64, 64),
        "lm_head": (400, 64),
    }.items():
        with pytest.raises(ModelError, match=f"changes {name},"):
            backend.add_adapter(1, SeededAdapter(RANKS, {name: shape}))
    oracle = MergedOracle(base)
    assert max((errors := lora_errors(backend, oracle.adapters, oracle)).values()) < 1e-3, errors
