"""Which GGUF architectures our llama.cpp has, and which of them generate text.

Inspection loads no library, so these are tables. A test compares them with the library's.
"""

from collections.abc import Collection
from typing import Any

from arriero.planning.architectures import GGUF_ENCODERS

_TRANSFORMERS = """
    afmoe apertus arcee arctic baichuan bailingmoe bailingmoe2 beam bitnet bloom chameleon chatglm
    codeshell cohere2 cohere2moe command-r dbrx deci deepseek deepseek2 deepseek2-ocr deepseek32
    domynedge dots1 dots3note ernie4_5 ernie4_5-moe exaone exaone-moe exaone4 falcon flint gemma
    gemma2 gemma3 gemma3n gemma4 glm-dsa glm4 glm4moe gpt-oss gpt2 gptneox granite granite_swa
    granitemoe graniteswitch grok grovemoe hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 hy_v4
    internlm2 jais jais2 k2-horizon kolibri1 laguna limite llama llama4 maincoder maion-coder maple
    mellum mimo2 minicpm minicpm3 minimax-m2 minimax-m3 mistral-large4 mistral3 mistral4 mpt
    muse-glimmer muse-spark nanbeige nemotron olmo olmo2 olmoe openelm orion paddleocr
    pangu-embedded phi2 phi3 phimoe plamo plamo3 plm qwen qwen2 qwen2moe qwen2vl qwen3 qwen3moe
    qwen3vl qwen3vlmoe refact ricursive seed_oss sensenova_u1 smallthinker smollm3 spark2_5 stablelm
    starcoder starcoder2 step35 talkie xing4_0 xverse
"""
_RECURRENT = """
    arwkv7 bailingmoe3 clover_moe deepseek4 deepseek41 falcon-h1 glm5-next granitehybrid inkling2
    inkling2_loop jamba kimi-k3 kimi-k31 kimi-linear lfm2 lfm2moe lfm3 mamba mamba2 metis16
    minimax-01 nemotron_h nemotron_h_moe plamo2 qwen35 qwen35moe qwen3next qwen4exp rwkv6 rwkv6qwen2
    rwkv7 zaya1
"""
RECURRENT = frozenset(_RECURRENT.split())
"""Recurrent and hybrid models, whose state cannot be cut back."""
GENERATORS = frozenset(_TRANSFORMERS.split()) | RECURRENT

_DRAFT_HEAD = "is a draft head, which runs only beside its model; name that model's file"
_ANOTHER = "use a decoder-only language model"
_PROBLEMS = {
    "clip": "is an image or audio encoder (mmproj); name the language model's file",
    "dflash eagle3 gemma4-assistant": _DRAFT_HEAD,
    "dream llada llada-moe rnd1": f"is a diffusion model, which predicts no next token; {_ANOTHER}",
    "t5 t5encoder": f"is a T5 model, whose encoder is not supported; {_ANOTHER}",
    "kokoro moshi pockettts qwen3tts tiny-voca wavtokenizer-dec zonos3": (
        f"is part of a speech model, whose inputs or outputs are audio; {_ANOTHER}"
    ),
    "clef vllm-decision2": f"is a decision model, which only scores options; {_ANOTHER}",
    "gptj": "is a GPT-J model, which llama.cpp cannot run; use another model",
    "cogvlm": "is a CogVLM, for which llama.cpp predicts from the wrong token; use another model",
}
PROBLEMS = {name: problem for names, problem in _PROBLEMS.items() for name in names.split()}
ENCODERS = frozenset(GGUF_ENCODERS).difference(PROBLEMS)


def architecture_problem(
    metadata: dict[str, Any], tensors: Collection[str], pools: bool
) -> str | None:
    """Why the file cannot be served, and the remedy, as the rest of a sentence about it."""
    name = str(metadata.get("general.architecture"))
    if name in PROBLEMS:
        return PROBLEMS[name]
    if name not in GENERATORS | ENCODERS:
        return (
            f"has the architecture {name[:60]!r}, which this release's llama.cpp lacks; "
            "use another model, or a later release"
        )
    has_first_layer = any(tensor.startswith("blk.0.") for tensor in tensors)
    if metadata.get(f"{name}.nextn_predict_layers") and not has_first_layer:
        return _DRAFT_HEAD
    is_two_way = metadata.get(f"{name}.attention.causal") is False
    if not pools and (name in ENCODERS or (name in RECURRENT and is_two_way)):
        return f"is an encoder with no pooling type, so it neither generates nor embeds; {_ANOTHER}"
    return None
