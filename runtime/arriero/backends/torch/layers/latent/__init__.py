"""Layers of latent attention."""

from arriero.backends.torch.layers.base import CachedLayer

LAYERS: dict[str, type[CachedLayer]] = {}
"""By the class name of the transformers module that each takes over."""
