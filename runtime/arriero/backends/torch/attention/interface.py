"""Our entry in transformers' `AttentionInterface`, and attention in plain torch.

A step is one flat sequence to the model. Only attention knows each token's real sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PAGED = "arriero"

_MOST_SCORES = 1 << 24  # Held at once, in float32, where torch has no fused kernel.


@dataclass(frozen=True)
class Layer:
    """The parameters of one layer's attention, on this rank."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    """The most keys that a token attends to, including its own."""
    softcap: float | None = None
    chunked: bool = False
    """Whether the window starts at a multiple of its size, and does not slide."""
    value_dim: int | None = None
    """None if values are as large as keys."""
    has_sinks: bool = False
    reads: int | None = None
    """The number of an earlier layer whose cache it reads. It then has none of its own."""
    temperature: tuple[float, float] | None = None
    """See temperature.py."""
    part: tuple[int, int] | None = None
    """The rank and the number of ranks, if the model passes every rank's heads."""

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_dim


Step = dict[str, Any]
"""The parts of `step_packing`, as tensors or as numpy's arrays."""


class Attend(Protocol):
    def __call__(
        self,
        layer: Layer,
        cache: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Stores the new keys and values, unless the cache is another layer's, and attends.

        Those, the queries and the output are [tokens, heads, size]. The cache is [pages, page
        tokens, KV heads, key size + value size]. `sinks` is [heads]: each head's score for one
        more key, whose value is zero.
        """


def own_sinks(sinks: Any, heads: int) -> Tensor:
    """The sinks of this rank's heads, whether or not transformers has split them."""
    own: Tensor = sinks.to_local() if hasattr(sinks, "to_local") else sinks
    own = own.flatten()
    return own if len(own) == heads else own.split(heads)[torch.distributed.get_rank()]


def _paged(
    _module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    *,
    next_layer: Callable[..., Tensor],
    s_aux: Tensor | None = None,
    **_probed: object,
) -> tuple[Tensor, None]:
    heads = (part[0].transpose(0, 1) for part in (query, key, value))
    sinks = None if s_aux is None else own_sinks(s_aux, query.shape[1])
    return next_layer(*heads, sinks=sinks)[None], None


AttentionInterface.register(PAGED, _paged)


def window_start(layer: Layer, positions: Any) -> Any:
    """The first key that each of an array's positions sees, in a layer with a window."""
    assert layer.window
    if layer.chunked:
        return positions - positions % layer.window
    return (positions - layer.window + 1).clip(min=0)


def visible(layer: Layer, queries: Tensor, keys: Tensor) -> Tensor:
    """Whether a query sees a key, from their positions, which broadcast."""
    seen = keys <= queries
    return seen & (keys >= window_start(layer, queries)) if layer.window else seen


def dense(
    layer: Layer,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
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
    if layer.softcap or layer.value_dim or sinks is not None:
        if sinks is not None:
            sinks = sinks.float().view(-1, group).repeat(1, count)[None, :, :, None]
        output = _unfused(layer, grouped, keys, values, mask, sinks)
    else:
        output = scaled_dot_product_attention(grouped, keys, values, mask, scale=layer.scale)
    if count > 1:
        output = output.unflatten(2, (count, group)).transpose(1, 2)
    return output.reshape(rows, count, heads, -1)


def _unfused(
    layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None
) -> Tensor:
    """All are [rows, KV heads, queries or keys, columns], or broadcast to that."""
    mask = mask.expand(-1, -1, queries.shape[2], -1)
    at_once, outputs = max(1, _MOST_SCORES // keys.shape[:3].numel()), []
    for first in range(0, queries.shape[2], at_once):
        own = slice(first, first + at_once)
        scores = (queries[:, :, own] @ keys.mT).float() * layer.scale
        if layer.softcap:
            scores = (scores / layer.softcap).tanh() * layer.softcap
        scores = torch.where(mask[:, :, own], scores, -1e30)
        weights = scores.softmax(-1)
        if sinks is not None:  # The share that the sink leaves to the keys.
            weights *= (scores.logsumexp(-1, keepdim=True) - sinks[:, :, own]).sigmoid()
        outputs.append(weights.to(values.dtype) @ values)
    return torch.cat(outputs, dim=2)
