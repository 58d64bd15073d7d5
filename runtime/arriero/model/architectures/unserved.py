"""Why the torch backend cannot generate with an architecture. A test tries transformers' own."""

from typing import Any

from arriero.model.architectures import transformers_table
from arriero.model.architectures.gguf_support import GENERATORS
from arriero.model.architectures.latent_cache import LATENT_FAMILIES
from arriero.model.architectures.recurrent_state import RECURRENT_FAMILIES

NOT_ALONE = "the torch backend cannot load its language model alone"
_RECURRENT = "the torch backend has no layer for its kind of recurrent state"
_LATENT = "the torch backend has no layer for its kind of latent or sparse attention"
_BY_REASON = {
    _RECURRENT: """
        bailing_hybrid falcon_mamba inkling2_loop_text inkling2_text inkling_text jamba kimi_linear
        lara_mini lfm3 mamba mamba2 minimax qwen4_exp_text qwen4_moe_text qwen4_text
        recurrent_gemma rwkv xlstm zamba zamba2 zaya
    """,
    _LATENT: "axk2 dots3_note_text hy_v4 kolibri1_1",
    "its attention compresses groups of tokens into one cache entry, which the torch backend has "
    "no layer for": "deepseek_v4",
    "it changes the mask of its attention": "doge",
    "it only drafts tokens for another model": "gemma4_assistant gemma4_unified_assistant",
    NOT_ALONE: "dots3_note emu3 moss_transcribe_diarize",
}
UNSERVED = {family: why for why, families in _BY_REASON.items() for family in families.split()}
# Whatever code a model brings, these keys show layers that cannot use the paged cache.
_BY_KEY = {
    "linear_attn_config": _RECURRENT,
    "kv_lora_rank": _LATENT,
    "sparse_attention_config": _LATENT,
    "block_configs": "its layers differ in shape, and some may have no attention",
}
_ENCODERS = (  # Unless `is_decoder` is set.
    *("bert", "bert-generation", "camembert", "data2vec-text", "electra", "ernie", "roberta"),
    *("roberta-prelayernorm", "roc_bert", "xlm-roberta", "xlm-roberta-xl", "xmod"),
)
_PAGED_TYPES = ("attention", "chunked_attention", "full_attention", "mlp", "sliding_attention")


# llama.cpp's names, where they differ by more than hyphens, underscores and "_text".
_IN_GGUF = {
    "deepseek_v4": "deepseek4",
    "falcon_mamba": "mamba",
    "minimax": "minimax-01",
    "minimax_m3_vl": "minimax-m3",
    "nemotron-nas": "deci",
    "zaya": "zaya1",
}


def remedy_for(family: str) -> str:
    """For safetensors that cannot generate. It names GGUF only if our llama.cpp could."""
    family = family.removesuffix("_text")
    if _letters(_IN_GGUF.get(family, family)) in map(_letters, GENERATORS):
        return "use a GGUF file of it"
    return "use another model"


def _letters(name: str) -> str:
    return name.replace("_", "").replace("-", "")


def layer_problem(config: dict[str, Any]) -> str | None:
    """What no code of the model's own could change."""
    family = str(config.get("model_type"))
    if family in UNSERVED:
        return UNSERVED[family]
    if family in LATENT_FAMILIES or family in RECURRENT_FAMILIES:
        return None
    if why := next((why for key, why in _BY_KEY.items() if config.get(key)), None):
        return why
    is_encoder = family in _ENCODERS and not config.get("is_decoder")
    if is_encoder or config.get("use_bidirectional_attention") in (True, "all"):
        return "its attention is not causal"
    kinds = config.get("layer_types")
    for kind in kinds if isinstance(kinds, list) else ():
        if kind not in _PAGED_TYPES:
            return f"the torch backend has no layer for its {kind!r:.40}"
    return None


def transformers_problem(family: str) -> str | None:
    """Why transformers' code for the family does not do, where the model's own might."""
    if not transformers_table.is_known(family):
        return "transformers lacks it"
    if not transformers_table.is_causal(family):
        return "transformers does not have it as a causal language model"
    if transformers_table.has_fixed_attention(family) and family not in RECURRENT_FAMILIES:
        return "its attention cannot be replaced"
    return None
