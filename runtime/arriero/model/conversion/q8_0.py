"""Quantizes to Q8_0, bit for bit as ggml does: 32 int8 values to one float16 scale."""

import numpy as np
from numpy.typing import NDArray

from arriero.errors import ModelError

GROUP = 32
_LAYOUT = np.dtype([("scale", "<f2"), ("values", f"V{GROUP}")])
_SIGN = np.uint32(1 << 31)
# Adding this and truncating rounds as C's roundf does. With 0.5 itself, 0.49999997 would give 1.
_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0)).view(np.uint32)


def quantize(weights: NDArray[np.float32], name: str) -> bytes:
    """`weights` are finite, and their rows are whole groups."""
    groups = weights.reshape(-1, GROUP)
    scales = _largest_magnitudes(groups) / np.float32(127)
    packed = np.empty(len(groups), _LAYOUT)
    with np.errstate(divide="ignore", over="ignore"):
        packed["scale"] = scales
        inverses = 1 / scales
    if np.isinf(packed["scale"]).any():
        raise ModelError(f"{name} has values too large for Q8_0; convert to BF16 instead.")
    inverses[np.isinf(inverses)] = 0

    scaled = groups * inverses[:, None]
    halves = scaled.view(np.uint32) & _SIGN
    halves |= _ALMOST_HALF
    scaled += halves.view(np.float32)
    packed["values"] = scaled.astype(np.int8).view(_LAYOUT["values"])[:, 0]
    return packed.tobytes()


def _largest_magnitudes(groups: NDArray[np.float32]) -> NDArray[np.float32]:
    # Magnitudes sort as their bits do. Halving a flat array beats numpy's max over short rows.
    bits = groups.reshape(-1).view(np.uint32) & ~_SIGN
    while len(bits) > len(groups):
        bits = np.maximum(bits[0::2], bits[1::2])
    return bits.view(np.float32)
