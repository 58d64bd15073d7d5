"""How each format lays out one quantized tensor. Every shape and type is checked, from headers."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from arriero.errors import ModelError
from arriero.model.formats.safetensors_header import FLOAT_BYTES, StoredTensor
from arriero.model.quantization.scheme import REMEDY, Group, Scheme, unsupported
from arriero.model.quantization.tensor import Element, Packing, QuantizedTensor

_EXPONENTS = ("U8", "F8_E8M0")  # Scales that are powers of two.
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")


class Parts:
    """The stored tensors that belong with one tensor of codes. Taking one removes it."""

    def __init__(self, left: dict[str, StoredTensor], name: str, stem: str) -> None:
        """`name` is that of the codes, and `stem` is what all the parts' names start with."""
        self._left, self.name, self.stem = left, name, stem
        self.codes = left.pop(name)

    def optional(self, suffix: str, dtypes: Collection[str]) -> StoredTensor | None:
        part = self._left.pop(self.stem + suffix, None)
        if part and part.dtype not in dtypes:
            raise ModelError(
                f"{self.stem}{suffix} has the unsupported type {part.dtype}; {REMEDY}."
            )
        return part

    def take(self, suffixes: Iterable[str], dtypes: Collection[str]) -> StoredTensor:
        """The first of these that is stored."""
        for suffix in suffixes:
            if part := self.optional(suffix, dtypes):
                return part
        raise ModelError(
            f"{self.name} is {self.codes.dtype}, and its scales or zero points are missing; "
            "use the weights that belong with this config.json."
        )

    def expect(self, part: StoredTensor | None, *shapes: tuple[int, ...]) -> None:
        if part and part.shape not in shapes:
            raise self.mismatch(part)

    def mismatch(self, part: StoredTensor) -> ModelError:
        return ModelError(
            f"{self.name} has shape {self.codes.shape} and a part of shape {part.shape}, which is "
            f"no layout that we know for the quantization in config.json; {REMEDY}."
        )


def _grid(rows: int, columns: int, block: tuple[int, int]) -> tuple[int, int]:
    return -(-rows // block[0]), -(-columns // block[1])


def _sized(group: Group, rows: int, columns: int) -> tuple[int, int]:
    return min(group.block[0] or rows, rows), min(group.block[1] or columns, columns)


def _fits(scales: StoredTensor, shape: tuple[int, ...], block: tuple[int, int]) -> bool:
    stack, (down, across) = shape[:-2], _grid(shape[-2], shape[-1], block)
    if math.prod(scales.shape) == 1:
        return down == across == 1
    allowed = [(*stack, down, across), (*stack, down, 1, across, 1)]  # The second is ModelOpt's.
    if across == 1 and (down == 1 or not stack):
        allowed += [stack, (*stack, down)]
    return scales.shape in allowed


def _block_of(
    parts: Parts, scales: StoredTensor, shape: tuple[int, ...], groups: Iterable[Group]
) -> tuple[int, int]:
    """One scale for a matrix, a row or a column shows in its shape. Other blocks are declared."""
    rows, columns = shape[-2:]
    declared = [_sized(group, rows, columns) for group in groups]
    for block in (*declared, (rows, columns), (1, columns), (rows, 1)):
        if _fits(scales, shape, block):
            return block
    raise parts.mismatch(scales)


def _groups_for(parts: Parts, scheme: Scheme, is_integer: bool) -> list[Group]:
    """The likeliest first: a module's own name outranks a pattern, and that outranks a class."""
    module = parts.stem[:-1]
    # A multimodal checkpoint's targets have one of the longer names.
    names = module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)

    def rank(target: str) -> int:
        if not target.startswith("re:"):
            return 0 if target in names else 3 if "." in target else 2
        try:
            return 1 if any(re.match(target[3:], name) for name in names) else 3
        except re.error as error:
            raise ModelError(
                f"A quantization target in config.json is no valid pattern ({error}); fix the file."
            ) from error

    groups = [group for group in scheme.groups if group.is_integer == is_integer]
    if len(groups) > 1:
        groups.sort(key=lambda group: min(map(rank, group.targets), default=2))
    return groups


def fp8(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    shape = parts.codes.shape
    if len(shape) == 3 and scheme.method == "fbgemm_fp8":  # Their scales' shapes mislead.
        raise unsupported("fbgemm_fp8 in fused experts")
    scales = parts.take((*_SCALE_NAMES, "scale_inv"), (*FLOAT_BYTES, *_EXPONENTS))
    block = _block_of(parts, scales, shape, _groups_for(parts, scheme, is_integer=False))
    return QuantizedTensor("FP8", shape, "e4m3", block, parts.codes, scales)


def fp4(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    """NVFP4 has an FP8 scale for 16 weights and one for all. MXFP4 has a power of two for 32."""
    scales = parts.take(_SCALE_NAMES, ("F8_E4M3", *_EXPONENTS))
    shape = parts.codes.shape[0], 2 * parts.codes.shape[1]
    is_mx = scales.dtype in _EXPONENTS
    block = 1, 32 if is_mx else 16
    parts.expect(scales, _grid(*shape, block))
    tensor = QuantizedTensor("MXFP4", shape, "e2m1", block, parts.codes, scales)
    if is_mx:
        return tensor
    divides = scheme.method == "compressed-tensors"
    overall = parts.take(["weight_global_scale" if divides else "weight_scale_2"], FLOAT_BYTES)
    parts.expect(overall, (), (1,))
    return replace(tensor, dtype="NVFP4", global_scale=overall, global_divides=divides)


def mxfp4_experts(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    """gpt-oss's [experts, outputs, inputs / 32, 16 bytes]."""
    experts, rows, blocks, _ = parts.codes.shape
    scales = parts.take(["scales"], _EXPONENTS)
    parts.expect(parts.codes, (experts, rows, blocks, 16))
    parts.expect(scales, (experts, rows, blocks))
    shape = experts, 32 * blocks, rows
    return QuantizedTensor("MXFP4", shape, "e2m1", (1, 32), parts.codes, scales, transposed=True)


def int8(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    """compressed-tensors' int-quantized."""
    shape, scales = parts.codes.shape, parts.take(["weight_scale"], FLOAT_BYTES)
    block = _block_of(parts, scales, shape, _groups_for(parts, scheme, is_integer=True))
    zeros = parts.optional("weight_zero_point", ["I8"])
    parts.expect(zeros, scales.shape)
    tensor = QuantizedTensor("W8A16", shape, "uint8", block, parts.codes, scales, Packing.SIGNED)
    return _with_groups(parts, replace(tensor, zeros=zeros), "weight_g_idx")


def packed_integers(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    """compressed-tensors' pack-quantized. Its weight_shape is data, so the bits give the shape."""
    (rows, words), scales = parts.codes.shape, parts.take(["weight_scale"], FLOAT_BYTES)
    parts.optional("weight_shape", ("I32", "I64"))
    for group in _groups_for(parts, scheme, is_integer=True):
        shape = rows, words * 32 // group.bits
        if _fits(scales, shape, block := _sized(group, *shape)):
            break
    else:
        raise parts.mismatch(scales)
    if zeros := parts.optional("weight_zero_point", ("I32", "I8")):  # Early versions did not pack.
        down, across = _grid(*shape, block)
        packed = -(-down * group.bits // 32), across
        parts.expect(zeros, scales.shape if zeros.dtype == "I8" else packed)
    dtype, element = f"W{group.bits}A16", _integer(group.bits)
    tensor = QuantizedTensor(dtype, shape, element, block, parts.codes, scales, zeros=zeros)
    return _with_groups(parts, tensor, "weight_g_idx")


def awq_or_gptq(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    scales, zeros = parts.take(["scales"], FLOAT_BYTES), parts.take(["qzeros"], ["I32"])
    packing, (first, second) = Packing[scheme.method.upper()], parts.codes.shape
    for group in scheme.groups:
        per_word = 32 // group.bits
        shape = (second * per_word, first) if packing is Packing.AWQ else (second, first * per_word)
        rows, across = _grid(*shape, block := _sized(group, *shape))
        if (scales.shape, zeros.shape) == ((across, rows), (across, -(-rows // per_word))):
            break
    else:
        raise parts.mismatch(scales)
    element = _integer(group.bits)
    tensor = QuantizedTensor(
        packing.name, shape, element, block, parts.codes, scales, packing, zeros
    )
    return _with_groups(parts, replace(tensor, zeros_less_one=scheme.zeros_less_one), "g_idx")


def _integer(bits: int) -> Element:
    return "uint4" if bits == 4 else "uint8"


def _with_groups(parts: Parts, tensor: QuantizedTensor, suffix: str) -> QuantizedTensor:
    groups = parts.optional(suffix, ["I32"])
    parts.expect(groups, tensor.shape[1:])
    return replace(tensor, column_groups=groups)
