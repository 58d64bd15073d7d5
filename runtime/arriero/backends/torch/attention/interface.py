"""Our entry in transformers' `AttentionInterface`, and attention in plain torch.

A step is one flat sequence to the model. Only attention knows each token's real sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PAGED = "arriero"


@dataclass(frozen=True)
class Layer:
    """The parameters of one layer's attention, on this rank."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    """The sliding window: how many keys a token attends to, including its own."""
    softcap: float | None = None


Step = dict[str, Any]
"""The parts of `step_packing`, as tensors or as numpy's arrays."""
Attend = Callable[[Layer, Tensor, Tensor, Tensor, Tensor], Tensor]
"""(layer, its cache, queries, keys, values) -> output. Those four are [tokens, heads, size].

A cache is [pages, page tokens, KV heads, 2, size], and the new keys and values are stored first.
"""


def _paged(
    _module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    *,
    next_layer: Callable[[Tensor, Tensor, Tensor], Tensor],
    **_probed: object,
) -> tuple[Tensor, None]:
    return next_layer(*(part[0].transpose(0, 1) for part in (query, key, value)))[None], None


AttentionInterface.register(PAGED, _paged)


def visible(layer: Layer, queries: Tensor, keys: Tensor) -> Tensor:
    """Whether a query sees a key, from their positions, which broadcast."""
    seen = keys <= queries
    return seen & (keys > queries - layer.window) if layer.window else seen


def dense(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Masked attention. `mask` is [rows, queries, keys], the rest [rows, tokens, heads, size]."""
    rows, count, heads, size = queries.shape
    group = heads // keys.shape[2]
    # The heads of a group count as more queries of their KV head, so no key is copied.
    if count == 1:  # The same in fewer operations, whose overhead dominates decoding on a CPU.
        grouped, mask = queries.reshape(rows, -1, group, size), mask.unsqueeze(1)
    else:
        grouped = queries.reshape(rows, count, -1, group, size).transpose(1, 2).flatten(2, 3)
        mask = mask[:, None, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    if layer.softcap:
        scores = (grouped @ keys.mT).float() * layer.scale
        scores = (scores / layer.softcap).tanh() * layer.softcap
        output = torch.where(mask, scores, -1e30).softmax(-1).to(values.dtype) @ values
    else:
        output = scaled_dot_product_attention(grouped, keys, values, mask, scale=layer.scale)
    if count > 1:
        output = output.unflatten(2, (count, group)).transpose(1, 2)
    return output.reshape(queries.shape)
