"""Every supported family, layout and number format, against transformers."""

import gguf
import numpy as np
import pytest
import torch

from arriero.errors import ModelError, OptionError
from arriero.model.architectures.rope import RopeOverride
from arriero.model.checkpoint import open_checkpoint
from arriero.model.conversion import tensors
from arriero.planning.weight_types import GGUF_TYPES
from tests.support.checkpoints import (
    TOKENS,
    copy_with,
    distance,
    edit_tensors,
    make_tiny,
    running,
    to_gguf,
    token_logprobs,
)
from tests.support.oracle import Oracle

SAME = 0.03  # The largest logprob difference allowed. llama.cpp's KV cache is F16.
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

VARIANTS = {
    "untied": {},
    "tied": {"tie_word_embeddings": True},
    "head size 128": {"head_dim": 128},
    "a KV head for each query": {"num_key_value_heads": 4},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "a large norm epsilon": {"rms_norm_eps": 0.01},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "mistral": {"family": "mistral", "sliding_window": None, "head_dim": 32},
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"family": "qwen3", "head_dim": 32},
    "qwen3 with yarn": {
        "family": "qwen3",
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_match_transformers(variant, tmp_path, models, monkeypatch):
    monkeypatch.setattr(tensors, "_BLOCK_WEIGHTS", 1500)  # Several blocks per tensor, as in an 8B.
    folder = make_tiny(tmp_path / "model", **VARIANTS[variant])
    expected = Oracle(folder).token_logprobs(TOKENS)
    assert expected.std() > 1  # Nearly flat logits would match whatever we did.
    assert distance(token_logprobs(folder, models, "F32"), expected) < SAME


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored.update({HEAD: stored[EMBEDDING].clone()}),
        lambda stored: stored.update({HEAD: stored.pop(EMBEDDING)}),
        lambda stored: stored.update(
            {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
        ),
    ],
    ids=["a duplicate head", "only the head", "stored frequencies"],
)
def test_a_tied_model_is_the_same_however_it_was_saved(change, tmp_path, models):
    folder = make_tiny(tmp_path / "model", tie_word_embeddings=True)
    expected = Oracle(folder).token_logprobs(TOKENS)
    edit_tensors(folder, change)
    path = to_gguf(folder, tmp_path / "model.gguf")
    assert "output.weight" not in [tensor.name for tensor in gguf.GGUFReader(path).tensors]
    assert distance(token_logprobs(path, models), expected) < SAME


def test_a_head_that_differs_is_used_though_the_config_says_tied(tiny, tmp_path, models):
    folder = copy_with(tiny, tmp_path / "model", tie_word_embeddings=True)
    expected = Oracle(folder).token_logprobs(TOKENS)
    assert distance(token_logprobs(folder, models, "F32"), expected) < SAME


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(HEAD), f"lacks the tensor {HEAD}"),
        (lambda t: t.update({HEAD: t[HEAD][:300]}), rf"{HEAD} has shape \(300, 64\)"),
        (lambda t: t.update({HEAD: t[HEAD].to(torch.int8)}), f"{HEAD} is I8"),
        (lambda t: t.update({"score.weight": torch.ones(2)}), "unexpected tensor score.weight"),
        (lambda t: t[HEAD][7].fill_(torch.nan), f"{HEAD} holds values that are not finite"),
        (lambda t: t[HEAD][7].fill_(1e6), f"{HEAD} has values too large for F16"),
    ],
)
def test_a_wrong_tensor_is_named(change, message, tiny, tmp_path, models):
    folder = copy_with(tiny, tmp_path / "model")
    edit_tensors(folder, change)
    with pytest.raises(ModelError, match=message):
        token_logprobs(folder, models, "F16")
    assert not list(models.converted.rglob("*.gguf"))


@pytest.mark.parametrize(
    "config",
    [
        {"family": "mistral"},
        {"family": "qwen2", "use_sliding_window": True, "max_window_layers": 0},
    ],
    ids=["mistral", "qwen2"],
)
def test_the_context_ends_at_a_sliding_window(config, tmp_path, models):
    folder = make_tiny(tmp_path / "model", sliding_window=100, **config)
    expected = Oracle(folder).token_logprobs(TOKENS[:100])
    assert distance(token_logprobs(folder, models, "F32", TOKENS[:100]), expected) < SAME
    for model in (folder, to_gguf(folder, tmp_path / "model.gguf")):
        for rope in (None, RopeOverride("yarn", 4)):
            with running(model, models, rope=rope) as loaded:
                assert loaded.backend.capacity.sequence_tokens == 100
        with pytest.raises(OptionError, match="the model's is 100"):
            token_logprobs(model, models, context_tokens=101)


@pytest.mark.parametrize(
    ("weight_type", "width", "stored_as"),
    [*((name, 256, name[:4]) for name in GGUF_TYPES), ("Q4_K_M", 64, "Q5_0")],
)
def test_every_weight_type_converts_and_runs(weight_type, width, stored_as, tmp_path, models):
    """The K types need rows of 256 weights, and shorter rows fall back to a finer type."""
    folder = make_tiny(
        tmp_path / "m", "qwen2", "bfloat16", hidden_size=width, intermediate_size=256
    )
    path = to_gguf(folder, tmp_path / "m.gguf", weight_type)
    assert open_checkpoint(str(path), models).facts.weight_type == weight_type
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert stored["blk.0.attn_q.weight"].tensor_type.name == stored_as

    # The reference gets the rounded weights, which leaves only the rounding of activations.
    oracle, gguf_name = Oracle(folder), tensors.gguf_namer("qwen2", layers=2)
    for name, weight in oracle.model.state_dict().items():
        tensor = stored[gguf_name(name)]
        rounded = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        assert torch.cosine_similarity(rounded.flatten(), weight.flatten(), dim=0) > 0.9, name
        weight.copy_(rounded)
    assert np.corrcoef(token_logprobs(path, models), oracle.token_logprobs(TOKENS))[0, 1] > 0.995


def test_bfloat16_is_rounded_as_torch_rounds_it():
    values = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    values[:2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # Ties.
    expected = values.bfloat16().view(torch.int16).numpy().tobytes()
    assert tensors.encode(values.numpy(), "BF16", "values") == expected
