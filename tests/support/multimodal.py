"""Tiny multimodal checkpoints, written by transformers' whole models."""

from tests.support.tiny_checkpoints import build

_SIZES = {
    "vocab_size": 416,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "image_size": 8}
_CLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": []}
_MROPE = {"mrope_section": [2, 1, 1]}
_QWEN3 = {"head_dim": 8, "rope_scaling": _MROPE | {"rope_type": "default"}}

CONFIGS = {
    "llava": {"text_config": _SIZES, "vision_config": _CLIP},
    # Its text model's keys are at the top, and it leaves theta and epsilon to its own defaults.
    "qwen2_5_vl": _SIZES
    | {"hidden_size": 32, "rope_scaling": _MROPE | {"type": "mrope"}, "vision_config": _QWEN},
    "qwen3_vl_moe": {
        # The gate and up matrices are square, so their shape does not show which side is which.
        "text_config": _SIZES
        | _QWEN3
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        "vision_config": _QWEN,
    },
    "step3p7": {
        "text_config": _SIZES
        | {"head_dim": 16, "sliding_window": 24, "moe_layers_enum": "1", "moe_num_experts": 4}
        | {"moe_top_k": 2, "moe_intermediate_size": 32, "share_expert_dim": 32}
        | {"layer_types": ["full_attention", "sliding_attention"]}
        | {"attention_other_setting": {"num_attention_heads": 8}},
        "vision_config": _CLIP,
    },
}


def make_multimodal(folder, family="llava", **changes):
    import transformers

    classes = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    config = {"model_type": family, "architectures": [classes[family]]}
    return build(config | CONFIGS[family] | changes, folder)
