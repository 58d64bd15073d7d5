"""RoPE scaling in every spelling, against transformers."""

import json

import gguf
import pytest

from arriero.errors import ModelError, OptionError
from arriero.model.architectures.rope import Rope, RopeOverride
from arriero.model.checkpoint import open_checkpoint
from arriero.model.facts import read_facts
from arriero.model.weights import weights_of
from tests.support.checkpoints import (
    TOKENS,
    copy_with,
    distance,
    rewrite_gguf,
    to_gguf,
    token_logprobs,
)
from tests.support.oracle import Oracle
from tests.support.process import arriero, refusal

SAME, DIFFERENT = 0.03, 0.5  # The largest logprob difference. llama.cpp's KV cache is F16.
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FROM_64 = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, **FROM_64}


def with_rope(source, folder, **config):
    return copy_with(source, folder, drop=["rope_parameters", "rope_theta"], **config)


def test_a_llama31_shaped_model_matches_past_its_original_context(smollm, tmp_path, models):
    scaling = {"rope_type": "llama3", **LLAMA3, "original_max_position_embeddings": 256}
    scaled = copy_with(smollm, tmp_path / "scaled", rope_scaling=scaling)
    oracle = Oracle(scaled)
    # Predicting the last repetition needs attention over a distance that the scaling changes.
    verse = " ".join(f"Mule {n * 37 % 101} carries {n * 53 % 97} sacks." for n in range(14))
    tokens = oracle.tokenizer.encode(f"{verse}\n" * 6)[:600]
    assert len(tokens) == 600
    expected = oracle.token_logprobs(tokens)

    ours = token_logprobs(scaled, models, "F16", tokens)
    dropped = token_logprobs(smollm, models, "F16", tokens)
    print(f"scaled: {distance(ours, expected):.4f}, dropped: {distance(dropped, expected):.4f}")
    assert distance(ours, expected) < 0.05
    assert distance(dropped[256:], expected[256:]) > 1


@pytest.mark.parametrize(
    "config",
    [
        {"rope_theta": 500.0, "rope_scaling": {"type": "llama3", **LLAMA3, **FROM_64}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3, **FROM_64}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3, **FROM_64}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {"rope_theta": 500.0, "rope_scaling": None},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"type": "linear", **YARN}},
        {"rope_scaling": YARN},
        {"rope_scaling": {**YARN, "attention_factor": 1.5}},
    ],
    ids=[
        "llama3 by type",
        "llama3 by rope_type",
        "llama3 in rope_parameters",
        "theta in rope_parameters",
        "theta at the top",
        "linear",
        "rope_type wins over type",
        "yarn",
        "yarn with attention_factor",
    ],
)
def test_each_spelling_matches_transformers(config, tiny, tmp_path, models):
    folder = with_rope(tiny, tmp_path / "model", **config)
    expected = Oracle(folder).token_logprobs(TOKENS)
    assert distance(token_logprobs(folder, models, "F32"), expected) < SAME
    assert distance(token_logprobs(tiny, models, "F32"), expected) > DIFFERENT


@pytest.mark.parametrize(
    ("head_dim", "factor", "unchanged", "blended"),
    [
        (128, 8, 29, [1.2075, 1.5534, 2.0263, 2.6945, 3.6843, 5.2573]),
        (128, 32, 29, [1.2349, 1.6513, 2.2767, 3.2923, 5.1716, 9.6667]),
        (64, 32, 15, [1.6513, 3.2923, 9.6667]),
    ],
)
def test_the_divisors_of_the_published_llamas(head_dim, factor, unchanged, blended):
    slowed = head_dim // 2 - unchanged - len(blended)
    divisors = Rope(500000, "llama3", factor, 8192).llama3_divisors(head_dim)
    assert divisors == pytest.approx([1] * unchanged + blended + [factor] * slowed, abs=1e-4)


def test_a_gguf_carries_llama3_scaling_as_a_tensor_alone(tiny, tmp_path, models):
    folder = with_rope(tiny, tmp_path / "m", rope_scaling={"type": "llama3", **LLAMA3, **FROM_64})
    path = to_gguf(folder, tmp_path / "m.gguf")
    reader = gguf.GGUFReader(path)
    assert "rope_freqs.weight" in [tensor.name for tensor in reader.tensors]
    assert not [key for key in reader.fields if "rope.scaling" in key]
    assert distance(token_logprobs(path, models), Oracle(folder).token_logprobs(TOKENS)) < SAME
    with pytest.raises(OptionError, match="serve the safetensors checkpoint"):
        token_logprobs(path, models, rope=RopeOverride(factor=2))


def test_scaling_that_is_declared_beside_that_tensor_keeps_its_type(tiny, tmp_path, models):
    folder = with_rope(tiny, tmp_path / "m", rope_scaling={"type": "llama3", **LLAMA3, **FROM_64})
    path = to_gguf(folder, tmp_path / "m.gguf")

    def declaring(kind):
        keys = {"llama.rope.scaling.type": kind, "llama.rope.scaling.factor": 4.0}
        return open_checkpoint(str(rewrite_gguf(path, tmp_path / f"{kind}.gguf", keys)), models)

    plain = weights_of(open_checkpoint(str(path), models)).rope_frequencies()
    assert weights_of(declaring("none")).rope_frequencies() == plain
    slowed = [frequency / 4 for frequency in plain]
    assert weights_of(declaring("linear")).rope_frequencies() == pytest.approx(slowed)
    assert read_facts(declaring("yarn")).llamacpp_only == "yarn on top of llama3 scaling"


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize(
    ("own", "override", "equivalent", "context"),
    [
        (None, RopeOverride("linear", 4), {"rope_type": "linear", "factor": 4.0}, 1024),
        (None, RopeOverride(factor=2), {"rope_type": "linear", "factor": 2.0}, 512),
        (None, RopeOverride("yarn", 4), YARN | {"original_max_position_embeddings": 256}, 1024),
        (YARN, RopeOverride(factor=16), YARN | {"factor": 16.0}, 1024),
        (YARN, RopeOverride("linear", 4), {"rope_type": "linear", "factor": 4.0}, 256),
        (YARN | {"original_max_position_embeddings": 200}, RopeOverride("none"), None, 200),
    ],
)
def test_an_override_acts_as_that_config_would(
    form, own, override, equivalent, context, tiny, tmp_path, models
):
    model, weight_type = with_rope(tiny, tmp_path / "own", rope_scaling=own), "F32"
    if form == "gguf":
        model, weight_type = to_gguf(model, tmp_path / "own.gguf"), None
    reference = with_rope(tiny, tmp_path / "reference", rope_scaling=equivalent)
    expected = Oracle(reference).token_logprobs(TOKENS)
    assert distance(token_logprobs(model, models, weight_type), expected) > DIFFERENT
    assert distance(token_logprobs(model, models, weight_type, rope=override), expected) < SAME
    assert open_checkpoint(str(model), models, rope=override).facts.context_length == context


def test_an_override_can_add_llama3_scaling_to_safetensors_only(tiny, tiny_gguf, tmp_path, models):
    scaling = {"rope_type": "llama3", **LLAMA3, "original_max_position_embeddings": 256}
    expected = Oracle(with_rope(tiny, tmp_path / "m", rope_scaling=scaling)).token_logprobs(TOKENS)
    override = RopeOverride("llama3", 8)
    assert distance(token_logprobs(tiny, models, "F32", rope=override), expected) < SAME
    with pytest.raises(OptionError, match="cannot add or change"):
        token_logprobs(tiny_gguf, models, rope=override)


def test_a_gguf_with_its_own_attention_factor_takes_no_override(tiny, tmp_path, models):
    folder = with_rope(tiny, tmp_path / "m", rope_scaling=YARN | {"attention_factor": 1.5})
    with pytest.raises(OptionError, match="attention factor"):
        token_logprobs(to_gguf(folder, tmp_path / "m.gguf"), models, rope=RopeOverride("none"))


def test_the_launchers_variables_apply_and_flags_win(tiny):
    def inspected(*flags):
        env = {"ROPE_SCALING": "YaRN", "ROPE_FACTOR": "4.0"}
        report = json.loads(arriero("inspect", tiny, "--json", *flags, env=env).stdout)
        return report["rope_scaling"], report["context_length"]

    assert inspected() == ("yarn", 1024)
    assert inspected("--rope-scaling=linear", "--rope-factor=2") == ("linear", 512)
    assert "'dynamic' is not supported" in refusal(
        "serve", tiny, "--port=0", "--grpc-port=0", env={"ROPE_SCALING": "dynamic"}
    )


@pytest.mark.parametrize(
    ("scaling", "named"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, "'dynamic'"),
        ({"type": "longrope"}, "'longrope'"),
        (YARN | {"beta_fast": 16}, "beta_fast=16"),
        ({"rope_type": "linear"}, "no factor"),
        ({"rope_type": "linear", "factor": 1e60}, "factor in config.json"),
        ({"full_attention": YARN}, "differ by layer"),
    ],
)
def test_scaling_that_cannot_be_computed_is_refused_by_name(scaling, named, tiny, tmp_path, models):
    with pytest.raises(ModelError, match=named):
        token_logprobs(with_rope(tiny, tmp_path / "m", rope_scaling=scaling), models)


def test_an_unknown_type_in_a_gguf_is_refused_by_name(tiny_gguf, tmp_path, models):
    path = rewrite_gguf(tiny_gguf, tmp_path / "m.gguf", {"llama.rope.scaling.type": "dynamic"})
    with pytest.raises(ModelError, match="'dynamic'"):
        token_logprobs(path, models)


@pytest.mark.parametrize(
    ("scaling", "factor", "remedy"),
    [("yarn", None, "add --rope-factor"), ("none", 2, "drop one"), (None, 0.5, "from 1 to 1024")],
)
def test_half_an_override_is_refused(scaling, factor, remedy, tiny, models):
    with pytest.raises(OptionError, match=remedy):
        token_logprobs(tiny, models, rope=RopeOverride.of(scaling, factor))


@pytest.mark.parametrize(("kind", "context"), [("yarn", 128), ("linear", 128), ("llama3", 256)])
def test_a_lower_factor_shortens_the_context_except_for_llama3(kind, context):
    assert RopeOverride(factor=2).apply(Rope(10000, kind, 4, 64), 256)[1] == context
