"""What is refused from config.json alone. The weights here are not even safetensors."""

import json

import pytest

from arriero.errors import ModelError
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.loadable import check_loadable

OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "mule.MuleForCausalLM"}}
WITH_IMAGES = {"architectures": ["MuleForConditionalGeneration"], "text_config": {"vocab_size": 9}}
SPARSE = {"text_config": {"sparse_attention_config": {"sparse_block_size": 128}}}


def check(folder, family, config, task="auto", trusts=False, tokenizer="tokenizer.json"):
    (folder / "config.json").write_text(json.dumps({"model_type": family, **config}))
    for name in ("model.safetensors", tokenizer):
        (folder / name).touch()
    check_loadable(open_checkpoint(str(folder), Cache(folder / "cache")), task, trusts)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("mule", {}, "transformers lacks it; use another model"),
        ("vit", {}, "not have it as a causal language model; use another model"),
        ("bloom", {}, "its attention cannot be replaced; use a GGUF file"),
        ("xglm", {}, "its attention cannot be replaced; use another model"),
        ("mamba2", {}, "its kind of recurrent state; use a GGUF file"),
        ("deepseek_v4", OWN_CODE, "compresses groups of tokens.*; use a GGUF file"),
        ("mule", OWN_CODE | {"kv_lora_rank": 8}, "its kind of latent"),
        ("mule", OWN_CODE | {"layer_types": ["conv"]}, "no layer for its 'conv'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("roberta", {"architectures": ["RobertaForCausalLM"]}, "not causal"),
        ("mllama", WITH_IMAGES, "layers that attend to images"),
        ("paligemma", WITH_IMAGES, "in both directions"),
        ("mule", WITH_IMAGES, "transformers lacks 'mule'; use another model"),
        ("blip", WITH_IMAGES, "cannot load its language model alone; use another model"),
        ("muse_spark", WITH_IMAGES, "cannot load its language model alone; use a GGUF file"),
        ("minimax_m3_vl", WITH_IMAGES | SPARSE, "latent or sparse attention; use a GGUF file"),
        ("hy_v4", {}, "latent or sparse attention; use a GGUF file"),
        ("qwen4_exp_text", {}, "recurrent state; use a GGUF file"),
        ("gemma2", {"rope_scaling": {"type": "Yarn "}}, "lacks the RoPE type 'Yarn '"),
        ("step3p7", {"hidden_size": 64}, "has no text_config"),
        ("gemma3", {"text_config": [1]}, "text_config in config.json is wrong"),
        ("mule", {"architectures": ["MuleModel"]}, "transformers lacks it"),
        ("clip", WITH_IMAGES | {"architectures": ["CLIPModel"]}, "'clip' is not .* an embedder"),
    ],
)
def test_refusals_that_trusting_the_code_does_not_lift(tmp_path, family, config, message):
    with pytest.raises(ModelError, match=message):
        check(tmp_path, family, config, trusts=True)


@pytest.mark.parametrize("family", ["mule", "falcon"])
def test_own_code_needs_the_flag_where_transformers_has_nothing_to_run(tmp_path, family):
    with pytest.raises(ModelError, match="--trust-remote-code"):
        check(tmp_path, family, OWN_CODE)
    check(tmp_path, family, OWN_CODE, trusts=True)
    for known in ("phi3", "kimi_k2", "nemotron_h"):
        check(tmp_path, known, OWN_CODE)


def test_a_model_that_cannot_generate_may_still_embed(tmp_path):
    check(tmp_path, "bloom", {}, task="embed")
    with pytest.raises(ModelError, match=r"'gemma3' is not supported as an embedder"):
        check(tmp_path, "gemma3", WITH_IMAGES, task="embed")


def test_a_repository_with_no_tokenizer_that_we_read_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        check(tmp_path, "llama", {}, tokenizer="tokenizer.model")
