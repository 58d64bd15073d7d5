"""FP8 keys and values that were quantized as one matrix for each head, and are stored apart.

MiMo-V2-Flash's layers of full attention are. A head has 192 rows of keys and then 128 of values, in
blocks of 128 rows. So the keys' second scale is also that of the values' first 64 rows.
"""

import math
from typing import Any

from arriero.model.architectures.transformers_table import with_defaults
from arriero.model.formats.safetensors_header import FLOAT_BYTES, StoredTensor
from arriero.model.quantization.scheme import Scheme
from arriero.model.quantization.tensor import QuantizedTensor

_PARTS = ("k_proj.weight", "k_proj.weight_scale_inv", "v_proj.weight", "v_proj.weight_scale_inv")


def take_joined_heads(
    left: dict[str, StoredTensor], config: dict[str, Any], scheme: Scheme
) -> dict[str, QuantizedTensor]:
    """Removes from `left` the layers whose keys have more scales than plain blocks would."""
    found: dict[str, QuantizedTensor] = {}
    key_size = with_defaults(config)["head_dim"]
    block = scheme.groups[0].block if scheme.groups else (0, 0)
    if not (isinstance(key_size, int) and key_size > 0 and block[0] and block[1]):
        return found
    for stem in [name.removesuffix(_PARTS[0]) for name in left if name.endswith(_PARTS[0])]:
        parts = [left[name] for part in _PARTS if (name := stem + part) in left]
        if len(parts) == len(_PARTS) and (pair := _joined(parts, key_size, block[0], block[1])):
            found[stem + _PARTS[0]], found[stem + _PARTS[2]] = pair
            for part in _PARTS:
                del left[stem + part]
    return found


def _joined(
    parts: list[StoredTensor], key_size: int, height: int, width: int
) -> tuple[QuantizedTensor, QuantizedTensor] | None:
    keys, key_scales, values, value_scales = parts
    if any(len(part.shape) != 2 or not all(part.shape) for part in parts):
        return None
    heads = max(1, keys.shape[0] // key_size)
    value_size, columns = values.shape[0] // heads, keys.shape[1]
    key_blocks, across = -(-key_size // height), -(-columns // width)  # The first is a head's.
    value_blocks = -(-(key_size + value_size) // height) - key_blocks
    shapes = [
        (key_size, columns),
        (key_blocks, across),
        (value_size, columns),
        (value_blocks, across),
    ]
    if (
        [part.shape for part in parts] != [(heads * rows, each) for rows, each in shapes]
        or not keys.dtype == values.dtype == "F8_E4M3"
        or not key_scales.dtype == value_scales.dtype in FLOAT_BYTES
        or heads * key_blocks == -(-heads * key_size // height)
    ):
        return None
    step = math.gcd(height, key_size, value_size)

    def scale_row(head: int, row: int) -> int:
        """In the values' scales followed by the keys'. `row` counts from the head's first key."""
        if (block := row // height) < key_blocks:
            return heads * value_blocks + head * key_blocks + block
        return head * value_blocks + block - key_blocks

    key_rows = range(0, key_size, step)
    value_rows = range(key_size, key_size + value_size, step)
    of_keys = tuple(head * key_blocks + row // height for head in range(heads) for row in key_rows)
    of_values = tuple(scale_row(head, row) for head in range(heads) for row in value_rows)
    block = step, min(width, columns)
    return (
        QuantizedTensor("FP8", keys.shape, "e4m3", block, keys, key_scales, scale_rows=of_keys),
        QuantizedTensor(
            *("FP8", values.shape, "e4m3", block, values, value_scales),
            other_scales=key_scales,
            scale_rows=of_values,
        ),
    )
