"""The number formats of weights and of the KV cache, and how large a model is in each."""

import math
from dataclasses import replace

from arriero.errors import OptionError, Setting
from arriero.planning.facts import QUANTIZED_TYPES, ModelFacts

# Bits per weight, as (least, most). The K types store some tensors in a wider type.
_BITS = {
    "F32": (32, 32),
    "F16": (16, 16),
    "BF16": (16, 16),
    "Q8_0": (8.5, 8.5),
    "Q6_K": (6.5625, 6.57),
    "Q5_K_M": (5.5, 5.75),
    "Q5_K_S": (5.5, 5.55),
    "Q5_1": (6, 6),
    "Q5_0": (5.5, 5.5),
    "Q4_K_M": (4.5, 4.9),
    "Q4_K_S": (4.5, 4.6),
    "Q4_1": (5, 5),
    "Q4_0": (4.5, 4.5),
    "Q3_K_L": (3.4375, 4.3),
    "Q3_K_M": (3.4375, 4),
    "Q3_K_S": (3.4375, 3.5),
    "Q2_K": (2.625, 3.1),
}
_K_BLOCK = 256  # Rows that are no multiple of this fall back to a type of up to 8.5 bits.

GGUF_TYPES = tuple(_BITS)
"""The types that safetensors can be converted to."""
NATIVE_TENSOR_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"),
)
"""The types of GGUF tensors that the native backend has kernels for."""
NATIVE_TYPES = tuple(name for name in GGUF_TYPES if name.startswith(NATIVE_TENSOR_TYPES))
"""The conversions that have only such tensors."""
STORED_FORMATS = {name: (name,) for name in QUANTIZED_TYPES} | {
    "AWQ_MARLIN": ("AWQ",),
    "GPTQ_MARLIN": ("GPTQ",),
    "MARLIN": ("GPTQ",),
    "FBGEMM_FP8": ("FP8",),
    "MODELOPT": ("FP8", "NVFP4"),
    "COMPRESSED_TENSORS": QUANTIZED_TYPES,
}
"""TGI's and vLLM's names for how a checkpoint is already quantized, with the types they cover."""
DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
KV_CACHE_BITS = {
    name: _BITS[name][0] for name in ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
} | {"IQ4_NL": 4.5}
"""llama.cpp's KV cache types, with their bits per value."""


def canonical(name: str) -> str:
    """Any letter case will do, and so will TGI's spelling with hyphens."""
    return name.strip().upper().replace("-", "_")


def parse_type(setting: str, value: str, choices: tuple[str, ...]) -> str:
    if (name := canonical(value)) not in choices:
        raise OptionError(
            Setting(setting, value), f" is not supported; use one of {', '.join(choices)}."
        )
    return name


def float_bytes(weight_type: str) -> int:
    return int(_BITS[weight_type][0]) // 8


def least_weight_bytes(facts: ModelFacts, weight_type: str) -> int:
    """A lower bound on the weights' size after conversion to a GGUF type."""
    return int(facts.parameters * _BITS[weight_type][0] / 8)


def stored_as(facts: ModelFacts, weight_type: str) -> ModelFacts:
    """The model's facts in another weight type. `weight_bytes` is an upper bound."""
    if (facts.format == "gguf" or facts.is_quantized) and weight_type == facts.weight_type:
        return facts
    if weight_type == "INT8":  # The embedding and the head stay in 16 bits.
        layers = facts.layers * facts.layer_parameters
        size = layers + 2 * (facts.parameters - layers)
        return replace(facts, weight_type=weight_type, weight_bytes=size)
    bits = _BITS[weight_type][1]
    odd_rows = facts.hidden_size % _K_BLOCK or facts.intermediate_size % _K_BLOCK
    if "_K" in weight_type and odd_rows:
        bits = _BITS["Q8_0"][1]
    head = facts.vocab_size * facts.hidden_size  # llama.cpp keeps the head more precise.
    head_bits = max(bits, _BITS["Q8_0" if odd_rows else "Q6_K"][1])
    vectors = 4 * (4 * facts.layers + 1) * facts.hidden_size  # Norms and biases, in float32.
    size = math.ceil(((facts.parameters - head) * bits + head * head_bits) / 8) + vectors
    return replace(facts, weight_type=weight_type, weight_bytes=size)
