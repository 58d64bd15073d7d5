"""The multimodal architectures, and the language model in each. A test compares transformers'."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_BY_TEXT_MODEL = {
    "cohere2": "aya_vision",
    "deepseek_v3": "kimi_k25",
    "exaone4": "exaone4_5",
    "gemma3_text": "gemma3",
    "gemma3n_text": "gemma3n",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4_unified",
    "glm4v_moe_text": "glm4v_moe",
    "glm4v_text": "glm46v glm4v",
    "lfm2": "lfm2_vl",
    "llama": """
        deepseek_vl deepseek_vl_hybrid idefics3 janus llava llava_next llava_next_video
        smolvlm video_llava vipllava
    """,
    "llama4_text": "llama4",
    "mistral": "idefics2 mistral3",
    "qwen2": "got_ocr2 internvl llava_onevision ovis2 video_llama_3",
    "qwen2_5_vl_text": "qwen2_5_vl",
    "qwen2_vl_text": "qwen2_vl",
    "qwen3": "lighton_ocr",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "minicpmv4_6 qwen3_5",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
    "qwen3_vl_text": "qwen3_vl",
    "step3p5": "step3p7",
}
MULTIMODAL = {name: text for text, names in _BY_TEXT_MODEL.items() for name in names.split()}
"""Those whose language model runs alone, with its `model_type` if text_config names none."""

FLAT = ("glm4v", "glm4v_moe", "qwen2_5_vl", "qwen2_vl")
"""Those that may have the text model's keys at the top of config.json."""

_CROSS_ATTENTION = "its language model has layers that attend to images"
NOT_SEPARABLE = {
    "idefics": _CROSS_ATTENTION,
    "mllama": _CROSS_ATTENTION,
    "paligemma": "it reads its prompt in both directions",
}


@dataclass(frozen=True)
class SameModel:
    family: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Where the original's differ from those of `family`."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """What the original's code does, whatever its config says."""


_QWEN2_VL = SameModel("qwen2", {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80})
_QWEN3_VL = {"rope_theta": 5e5, "max_position_embeddings": 128000}
RUNS_AS = {
    "kimi_k2": SameModel("deepseek_v3"),
    "mimo": SameModel("qwen2"),  # Its code subclasses Qwen2's, and adds only an MTP layer.
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen2_vl_text": _QWEN2_VL,
    "qwen3_vl_moe_text": SameModel(
        "qwen3_moe", _QWEN3_VL, {"norm_topk_prob": True, "use_sliding_window": False}
    ),
    "qwen3_vl_text": SameModel("qwen3", _QWEN3_VL, {"use_sliding_window": False}),
}
"""Text models that compute the same as a family that more backends, or more tools, know."""
