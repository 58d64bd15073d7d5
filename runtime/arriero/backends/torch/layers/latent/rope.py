"""RoPE on the part of a query or key that takes it."""

from typing import Any

import torch
from torch import Tensor


def rotate(x: Tensor, embeddings: Any, interleaved: bool) -> Tensor:
    """`x` is [tokens, heads, size], and `embeddings` are the model's, for one flat step.

    A pair is two neighbours if `interleaved`, and else one value of each half. Either way the
    result has halves: a score is the same in any order that queries and keys share.
    """
    if isinstance(embeddings, Tensor):  # DeepSeek V2 has complex numbers.
        embeddings = embeddings.real, embeddings.imag
    cos, sin = (each[0, :, None, : x.shape[2] // 2] for each in embeddings)
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).to(x.dtype)
