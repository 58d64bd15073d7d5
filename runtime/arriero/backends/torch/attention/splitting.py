"""Keeps a tensor-parallel rank to its own heads, where the model passes it those of all ranks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from arriero.backends.torch.attention.interface import Layer

# Every rank gets all heads, as for a norm across them, and `o_proj` then reads only its own.
_GATHERING = {"minimax_m2", "step3p5"}


def own_layers(model: Any, layers: list[Layer]) -> list[Layer]:
    """The layers as this rank is to run them, so that it caches no other rank's heads."""
    ranks = getattr(model, "tp_size", None) or 1
    if ranks == 1 or model.config.model_type not in _GATHERING:
        return layers
    part = torch.distributed.get_rank(), ranks
    return [
        replace(
            layer, heads=layer.heads // ranks, kv_heads=max(1, layer.kv_heads // ranks), part=part
        )
        for layer in layers
    ]


def own_heads(heads: Tensor, part: tuple[int, int]) -> Tensor:
    """A rank's share of [tokens, heads, size]. With too few heads, neighbours take the same."""
    (rank, ranks), count = part, heads.shape[1]
    return heads.narrow(1, rank * count // ranks, max(1, count // ranks))


def among_all_heads(output: Tensor, part: tuple[int, int]) -> Tensor:
    """Puts zeros in the place of the other ranks' heads."""
    (rank, ranks), count = part, output.shape[1]
    return pad(output, (0, 0, rank * count, (ranks - 1 - rank) * count))
