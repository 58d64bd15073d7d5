"""Loading on torch: safetensors and GGUF, unusual files, and the models that are refused."""

import codecs
import json

import numpy as np
import pytest

from arriero.backends.contract import Chunk, Sampling
from arriero.errors import ModelError, OptionError
from arriero.model.architectures.rope import RopeOverride
from arriero.planning.options import RequestedLimits
from tests.support.checkpoints import (
    TOKENS,
    copy_with,
    edit_json,
    edit_tensors,
    make_tiny,
    to_gguf,
)
from tests.support.numerics import LLAMA3, errors, scores, worst
from tests.support.oracle import Oracle
from tests.support.torch_backend import load_torch

REMOTE_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class MuleConfig(LlamaConfig):
    model_type = "mule"

class MuleForCausalLM(LlamaForCausalLM):
    config_class = MuleConfig

    def forward(self, input_ids, position_ids=None, **more):
        return super().forward(input_ids, position_ids={positions}, **more)
"""


def assert_is(folder, backend, tokens=TOKENS):
    assert worst(*scores(backend, tokens), Oracle(folder).logprobs(tokens)) < 1e-3


@pytest.mark.parametrize(
    "config",
    [
        {"rope_scaling": LLAMA3},
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"family": "qwen2"},
        {"family": "qwen3", "head_dim": 32},
    ],
    ids=["llama 3.1", "biases", "qwen2", "qwen3"],
)
def test_an_unquantized_gguf_is_the_same_model(config, tmp_path):
    folder = make_tiny(tmp_path / "model", **config)
    assert_is(folder, load_torch(to_gguf(folder, tmp_path / "model.gguf")))


def test_600_tokens_past_the_original_context_need_the_scaling(tmp_path):
    scaling = LLAMA3 | {"original_max_position_embeddings": 256}
    folder = make_tiny(tmp_path, rope_scaling=scaling, max_position_embeddings=2048)
    expected, sizes = Oracle(folder).logprobs(TOKENS * 3), RequestedLimits(640, 0, 640, 4, 64)
    assert worst(*scores(load_torch(folder, sizes=sizes), TOKENS * 3), expected) < 1e-3
    sizes, rope = RequestedLimits(256, 0, 256, 4, 64), RopeOverride("none")
    assert worst(*scores(load_torch(folder, sizes=sizes, rope=rope), TOKENS), expected[:200]) > 0.1


@pytest.mark.parametrize("weight_type", ["BF16", "F16"])
def test_narrow_weights_stay_close(weight_type, tmp_path):
    [choices] = scores(load_torch(folder := make_tiny(tmp_path), weight_type), TOKENS)
    off = np.abs([choice.logprob for choice in choices] - Oracle(folder).token_logprobs(TOKENS))
    assert 1e-5 < off.mean() < 0.05


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "olmo2", "cohere2", "qwen3_moe"])
def test_architectures_that_no_code_here_names(family, tmp_path):
    more = {"sliding_window": 19} if family == "cohere2" else {}
    more |= {"num_experts": 8, "moe_intermediate_size": 16} if "moe" in family else {}
    folder = make_tiny(tmp_path, family, num_key_value_heads=4, **more)
    assert max((by_case := errors(load_torch(folder), Oracle(folder), TOKENS)).values()) < 1e-3, (
        by_case
    )


def test_split_weights_and_files_from_a_windows_editor(tmp_path):
    folder = make_tiny(tmp_path / "plain", "phi3", shard_size="100KB")
    saved = copy_with(folder, tmp_path / "saved")
    for name in ("config.json", "model.safetensors.index.json"):
        text = json.dumps(json.loads((saved / name).read_text()), indent=1).replace("\n", "\r\n")
        (saved / name).write_bytes(codecs.BOM_UTF8 + text.encode())
    assert_is(folder, load_torch(saved))


@pytest.mark.parametrize("spelling", ["longrope", "yarn"])
def test_longrope_is_served_up_to_where_its_frequencies_would_change(spelling, tmp_path):
    scaling = {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8}
    folder = make_tiny(tmp_path, "phi3", rope_scaling=scaling, original_max_position_embeddings=64)
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= {"type": spelling, "rope_type": spelling}
    (folder / "config.json").write_text(json.dumps(config))
    backend = load_torch(
        folder, sizes=RequestedLimits(slots=2, kv_cache_tokens=256, step_tokens=64)
    )
    assert backend.capacity.sequence_tokens == 64
    assert_is(folder, backend, TOKENS[:64])
    with pytest.raises(OptionError, match="do not work on the architecture 'phi3'"):
        load_torch(folder, rope=RopeOverride("linear", 2))


@pytest.mark.parametrize(
    ("family", "config", "why"),
    [
        ("falcon", {}, "its attention cannot be replaced"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "its attention is not causal"),
    ],
)
def test_attention_that_we_would_get_wrong_is_refused_by_name(family, config, why, tmp_path):
    with pytest.raises(ModelError, match=f"'{family}' is not supported in safetensors, as {why}"):
        load_torch(make_tiny(tmp_path, family, **config))


def test_a_missing_tensor_is_not_made_up(tmp_path):
    folder = make_tiny(tmp_path, "phi3")
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.1.mlp.down_proj.weight"))
    with pytest.raises(ModelError, match=r"lacks the tensor model\.layers\.1\.mlp\.down_proj"):
        load_torch(folder)


@pytest.mark.parametrize(
    "wrong", [{"hidden_act": "nope"}, {"pad_token_id": 99999}, {"num_experts_per_tok": 9}]
)
def test_a_config_that_transformers_trips_over_is_one_sentence(wrong, tmp_path):
    folder = make_tiny(tmp_path, "mixtral", num_local_experts=2)
    edit_json(folder / "config.json", **wrong)
    with pytest.raises(ModelError, match="cannot set up the architecture 'mixtral'"):
        load_torch(folder)


def test_a_config_cannot_choose_how_the_model_is_run(tmp_path, monkeypatch):
    from transformers.integrations import hub_kernels

    monkeypatch.setattr(hub_kernels, "get_kernel", lambda *a, **_: pytest.fail(f"fetched {a}"))
    folder = make_tiny(tmp_path / "plain", "mixtral", num_local_experts=2)
    kernel = "kernels-community/flash-attn2@main"
    keys = {"attn_implementation": kernel, "_attn_implementation": kernel, "return_dict": False}
    keys |= {"experts_implementation": "sonicmoe", "output_attentions": True}
    assert_is(folder, load_torch(copy_with(folder, tmp_path / "told", **keys)))


def test_a_fault_that_shows_only_past_a_window_fails_the_longer_check(tmp_path, monkeypatch):
    folder = make_tiny(tmp_path, "mistral", sliding_window=100)
    load_torch(folder, checked_tokens=600)
    monkeypatch.setattr("arriero.backends.torch.attention.cpu.visible", lambda _, q, k: k <= q)
    with pytest.raises(ModelError, match="cannot be served correctly"):
        load_torch(folder, checked_tokens=600)


def with_own_code(folder, positions):
    make_tiny(folder / "llama")
    classes = {"AutoConfig": "mule.MuleConfig", "AutoModelForCausalLM": "mule.MuleForCausalLM"}
    model = copy_with(folder / "llama", folder / "mule")
    edit_json(model / "config.json", model_type="mule", auto_map=classes)
    code = REMOTE_CODE.format(mark=str(folder / "ran"), positions=positions)
    (model / "mule.py").write_text(code)
    return model


def test_a_models_own_code_runs_only_on_the_flag(tmp_path):
    model = with_own_code(tmp_path, "position_ids")
    with pytest.raises(ModelError, match=r"lacks the architecture 'mule'.*--trust-remote-code"):
        load_torch(model)
    assert not (tmp_path / "ran").exists()
    assert_is(tmp_path / "llama", load_torch(model, settings={"trust_remote_code": True}))
    assert (tmp_path / "ran").exists()


def test_a_model_that_ignores_positions_fails_the_check_at_start(tmp_path):
    with pytest.raises(ModelError, match="'mule' cannot be served correctly"):
        load_torch(with_own_code(tmp_path, "None"), settings={"trust_remote_code": True})


def test_what_one_sequence_left_in_the_cache_never_reaches_another(tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][399] = float("nan")

    edit_tensors(folder := make_tiny(tmp_path), poison)
    backend = load_torch(folder)
    assert backend.step([Chunk(0, [399] * 64, 0, 64, 64, Sampling(), draw=True)])[0].error
    backend.release(0)
    short, long = scores(backend, TOKENS[:4], TOKENS[:12], stride=1)
    assert [c.logprob for c in short] == pytest.approx([c.logprob for c in long[:3]], abs=1e-4)
