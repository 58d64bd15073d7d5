"""Which model architectures our own code implements, and which ones transformers can split."""

from arriero.planning.facts import ModelFacts

NATIVE_FAMILIES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
"""The `model_type`s that our GGUF converter and our JAX model implement, and their GGUF names."""

ENCODER_FAMILIES = ("bert", "camembert", "roberta", "xlm-roberta")
"""The `model_type`s of the encoders that our kernels implement. In GGUF each is bert."""
GGUF_ENCODERS = (
    *("bert", "eurobert", "gemma-embedding", "gemma-embedding2", "jina-bert-v2", "jina-bert-v3"),
    *("llama-embed", "modern-bert", "neo-bert", "nomic-bert", "nomic-bert-moe", "t5encoder"),
)
"""The architectures that llama.cpp runs with no KV cache."""

# transformers' causal models that have no `base_model_tp_plan`. A test compares the two.
_WITHOUT_TP_PLAN = """
    bart bert bert-generation big_bird bigbird_pegasus biogpt bitnet blenderbot blenderbot-small
    bloom blt camembert cpmant ctrl data2vec-text dbrx dots3_note electra emu3 ergo ernie falcon
    falcon_mamba fuyu gemma3 gemma3n gemma4 gemma4_assistant gemma4_unified
    gemma4_unified_assistant git got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox_japanese
    jetmoe mamba mamba2 marian mbart megatron-bert mllama modernbert-decoder moshi
    moss_transcribe_diarize mpt musicgen musicgen_melody mvp openai-gpt opt pegasus persimmon
    plbart prophetnet qwen3_5 qwen3_5_moe qwen4 qwen4_exp qwen4_moe recurrent_gemma reformer
    rembert roberta roberta-prelayernorm roc_bert roformer rwkv stablelm trocr whisper xglm xlm
    xlm-roberta xlm-roberta-xl xlnet xlstm xmod zamba zamba2 zaya
"""
WITHOUT_TP_PLAN = frozenset(_WITHOUT_TP_PLAN.split())


def is_native(facts: ModelFacts) -> bool:
    """Whether our own code can read the model as the tensors of a Llama-like network."""
    if facts.format == "gguf":
        return facts.architecture in NATIVE_FAMILIES.values() and not facts.llamacpp_only
    return facts.architecture in NATIVE_FAMILIES


def tensor_parallel_problem(facts: ModelFacts, ranks: int) -> str | None:
    """Why transformers cannot split the model over so many ranks. It copies too few KV heads."""
    if ranks == 1:
        return None
    if facts.architecture in WITHOUT_TP_PLAN:
        return f"transformers cannot split the architecture {facts.architecture!r}"
    for kv_heads in (group.kv_heads for group in facts.kv_layout):
        if facts.heads % ranks or (kv_heads % ranks and ranks % kv_heads):
            heads = f"{facts.heads} query and {kv_heads} KV heads"
            return f"the model's {heads} cannot be split {ranks} ways"
    if facts.experts and facts.experts % ranks:
        return f"the model's {facts.experts} experts cannot be split {ranks} ways"
    return None
