"""Turns a checkpoint's stored tensors into those of the float model that it stands for."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from arriero.errors import ModelError
from arriero.model.formats.safetensors_header import StoredTensor
from arriero.model.quantization import layouts
from arriero.model.quantization.joined_heads import take_joined_heads
from arriero.model.quantization.scheme import REMEDY, Scheme, declared_scheme, scheme_beside
from arriero.model.quantization.tensor import LogicalTensor, QuantizedTensor
from arriero.model.sources.base import ModelFiles

_Layout = Callable[[layouts.Parts, Scheme], QuantizedTensor]

_FP8: dict[tuple[str, str, int], _Layout] = {
    ("weight", "F8_E4M3", 2): layouts.fp8,
    ("", "F8_E4M3", 3): layouts.fp8,
}
# For each method, by the ending of the codes' name, their type and their number of dimensions.
_LAYOUTS: dict[str, dict[tuple[str, str, int], _Layout]] = {
    "fp8": _FP8 | {("weight", "I8", 2): layouts.fp4},  # The second is DeepSeek V4's experts.
    "fbgemm_fp8": _FP8,
    "modelopt": _FP8 | {("weight", "U8", 2): layouts.fp4},
    "compressed-tensors": _FP8
    | {
        ("weight", "I8", 2): layouts.int8,
        ("weight_packed", "I32", 2): layouts.packed_integers,
        ("weight_packed", "U8", 2): layouts.fp4,
    },
    "awq": {("qweight", "I32", 2): layouts.awq_or_gptq},
    "gptq": {("qweight", "I32", 2): layouts.awq_or_gptq},
    "mxfp4": {("blocks", "U8", 4): layouts.mxfp4_experts},
}

_CODES = re.compile(r"(?<=\.)(weight|weight_packed|qweight)$|(?<=_proj_)blocks$|(?<=_proj)$")
# Activations and the KV cache stay in 16 bits, so what would quantize them is dropped.
_FOR_ACTIVATIONS = re.compile(
    r"[._]((input|output)_(scale|scale_ub|global_scale|zero_point)|activation_scale|qscale_act)$"
    r"|(attn|attention|mixer|_proj)\.(q|k|v|kv|prob)_(scale|global_scale|zero_point)$"
    r"|_proj\.[kv]_bias$"
)
# Left over, one of these would change the result. The last two divide a layer's inputs, in AWQ.
_FOR_WEIGHTS = re.compile(
    r"(weight_scale|_scale_inv|\.weight_zero_point|\.qzeros|\.pre_quant_scale|\.scales)$"
)


def logical_tensors(
    files: ModelFiles, config: dict[str, Any], stored: dict[str, StoredTensor]
) -> dict[str, LogicalTensor]:
    """Each quantized tensor's parts become one, under its name in a float checkpoint.

    `config` is the whole config.json. The tensors of a float checkpoint are returned as they are.
    """
    coded = [name for name, tensor in stored.items() if _holds_codes(name, tensor)]
    scheme = declared_scheme(config) or (scheme_beside(files) if coded else None)
    if scheme is None:
        if coded:
            raise ModelError(
                f"{coded[0]} is {stored[coded[0]].dtype}, but config.json has no "
                "quantization_config; use the config.json that belongs with these weights."
            )
        return dict(stored)

    left = {name: tensor for name, tensor in stored.items() if not _FOR_ACTIVATIONS.search(name)}
    found: dict[str, LogicalTensor] = {}
    if config.get("model_type") == "mimo_v2_flash" and scheme.method == "fp8":
        found |= take_joined_heads(left, config, scheme)
    for name in [name for name in coded if name not in found]:
        tensor, match = stored[name], _CODES.search(name)
        layout = match and _LAYOUTS[scheme.method].get((match[0], tensor.dtype, len(tensor.shape)))
        if match and layout and all(tensor.shape):
            stem = name[: match.start()] if match[0] else f"{name}_"
            logical = f"{stem}weight" if stem.endswith(".") else stem[:-1]
            read = layout(layouts.Parts(left, name, stem), scheme)
            if config.get("model_type") == "gpt2" and match[0] == "qweight" and "c_" in stem:
                # Its Conv1D layers hold [inputs, outputs], and are packed as if they were Linear.
                read = replace(read, shape=read.shape[::-1], transposed=True)
            found[logical] = read
    unread = [name for name in coded if name in left]
    unread += [name for name in left if name in found or _FOR_WEIGHTS.search(name)]
    if unread:
        tensor = left[unread[0]]
        raise ModelError(
            f"{unread[0]} ({tensor.dtype}, of shape {tensor.shape}) is no part of the "
            f"{scheme.method} layouts that we read; {REMEDY}."
        )
    return left | found


def _holds_codes(name: str, tensor: StoredTensor) -> bool:
    """Other integer tensors are masks, positions and tables, which float checkpoints have too."""
    if tensor.dtype.startswith(("F8", "F6", "F4")):
        return True
    return tensor.dtype.startswith(("I", "U")) and bool(_CODES.search(name))
