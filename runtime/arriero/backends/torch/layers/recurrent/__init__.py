"""Layers of linear attention and Mamba."""

from arriero.backends.torch.layers.base import CachedLayer
from arriero.backends.torch.layers.recurrent.delta_net import (
    DeltaNet,
    OlmoDeltaNet,
    Qwen3NextDeltaNet,
)
from arriero.backends.torch.layers.recurrent.mamba2 import FalconMamba2, Mamba2
from arriero.backends.torch.layers.recurrent.short_conv import ShortConv

LAYERS: dict[str, type[CachedLayer]] = {
    "Qwen3_5GatedDeltaNet": DeltaNet,
    "Qwen3_5MoeGatedDeltaNet": DeltaNet,
    "Qwen3NextGatedDeltaNet": Qwen3NextDeltaNet,
    "OlmoHybridGatedDeltaNet": OlmoDeltaNet,
    "NemotronHMamba2Mixer": Mamba2,
    "GraniteMoeHybridMambaLayer": Mamba2,
    "BambaMixer": Mamba2,
    "FalconH1Mixer": FalconMamba2,
    "Lfm2ShortConv": ShortConv,
    "Lfm2MoeShortConv": ShortConv,
}
"""By the class name of the transformers module that each takes over."""
