"""Finds the modules of a model that our own layers take over."""

from typing import Any

from arriero.backends.torch.layers import latent, recurrent
from arriero.backends.torch.layers.base import CachedLayer


def cached_layers(model: Any) -> list[CachedLayer]:
    known = recurrent.LAYERS | latent.LAYERS
    found = ((known.get(type(module).__name__), module) for module in model.modules())
    return [layer(module) for layer, module in found if layer]
