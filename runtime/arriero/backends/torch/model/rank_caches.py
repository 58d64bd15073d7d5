"""All that one rank keeps between steps for its layers: keys and values, and recurrent states."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from arriero.backends.paged.layout import Shapes
from arriero.backends.torch.attention.interface import Layer
from arriero.backends.torch.devices.base import Device
from arriero.backends.torch.layers.base import CachedLayer


class CacheBytes(NamedTuple):
    """As allocated on one device, with the scratch page and the scratch row."""

    kv: int
    state: int


class LayerCache(NamedTuple):
    layer: Layer
    tensor: Tensor
    windowed: bool
    """Whether its pages are those of the windows' smaller pool."""


def bytes_per_token(
    device: Device, layers: Sequence[Layer], cached: Sequence[CachedLayer], dtype: torch.dtype
) -> int:
    """In all layers, with a window or not."""
    plain = sum(math.prod(device.cache_shape(layer)) for layer in layers if layer.reads is None)
    return (plain + sum(layer.values_per_token for layer in cached)) * dtype.itemsize


class RankCaches:
    def __init__(
        self,
        layers: Sequence[Layer],
        cached: Sequence[CachedLayer],
        shapes: Shapes,
        device: Device,
        dtype: torch.dtype,
    ) -> None:
        self.plain: list[LayerCache] = []
        for layer in layers:
            if layer.reads is not None:
                self.plain.append(self.plain[layer.reads]._replace(layer=layer))
                continue
            windowed = 0 < (layer.window or 0) <= shapes.capacity.window_tokens
            pool = shapes.window_pages if windowed else shapes.pages, shapes.page_tokens
            zeros = torch.zeros(pool + device.cache_shape(layer), dtype=dtype, device=device.target)
            self.plain.append(LayerCache(layer, zeros, windowed))
        self.own = [(layer, layer.new_cache(shapes, device, dtype)) for layer in cached]

    @property
    def nbytes(self) -> CacheBytes:
        kv = [each.tensor for each in self.plain if each.layer.reads is None]
        states: list[Tensor] = []
        for layer, tensors in self.own:
            (states if layer.state_bytes else kv).extend(tensors)
        return CacheBytes(*(sum(tensor.nbytes for tensor in each) for each in (kv, states)))
