"""Random weights of mean zero, written directly as ggml's quantized blocks."""

import math

import gguf
import numpy as np
from numpy.typing import NDArray

Type = gguf.GGMLQuantizationType


def random_matrix(
    rng: np.random.Generator, kind: Type, columns: int, spreads: NDArray[np.float64]
) -> NDArray[np.uint8]:
    """The bytes of each row. `spreads` has each row's standard deviation."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    shape = len(spreads), columns // weights, size
    words = rng.bit_generator.random_raw(math.ceil(math.prod(shape) / 8))
    blocks = words.view(np.uint8)[: math.prod(shape)].reshape(shape)
    halves, spread = blocks.view(np.float16), spreads[:, None]
    # The divisors are the root mean squares of the random integers that a scale multiplies.
    if kind == Type.Q8_0:  # d, then 32 int8.
        values = blocks.view(np.int8)
        np.maximum(values, -127, out=values)  # Kernels may rely on there being no -128.
        halves[..., 0] = spread / 73.9
    elif kind == Type.Q6_K:  # 256 values of 6 bits, 16 int8 scales, then d.
        halves[..., -1] = spread / (18.5 * 73.9)
    elif kind == Type.Q4_K:  # d, dmin, 8 scales and 8 minimums of 6 bits, then 256 nibbles.
        halves[..., 0] = spread / (4.61 * 36.5)
        # A weight is d * scale * nibble - dmin * minimum, which these centre on zero.
        halves[..., 1] = 7.5 * halves[..., 0]
        blocks[..., 8:12] = blocks[..., 4:8]
        blocks[..., 12:16] = (blocks[..., 12:16] & 0x0F) * 0x11
    else:
        raise ValueError(f"No random blocks of {kind.name}.")
    return blocks.reshape(len(spreads), -1)
