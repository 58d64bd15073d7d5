"""Layers of latent attention."""

from arriero.backends.torch.layers.base import CachedLayer
from arriero.backends.torch.layers.latent import dense, sparse

LAYERS: dict[str, type[CachedLayer]] = {
    "AXK1Attention": dense.LatentAttention,
    "DeepseekV2Attention": dense.InterleavedAttention,
    "DeepseekV3Attention": dense.LatentAttention,
    "DeepseekV32Attention": sparse.SparseAttention,
    "Glm4MoeLiteAttention": dense.LatentAttention,
    "GlmMoeDsaAttention": sparse.GlmSparseAttention,
    "LongcatFlashMLA": dense.LongcatAttention,
    "MiniCPM3Attention": dense.MiniCpmAttention,
    "Mistral4Attention": dense.MistralAttention,
    "YoutuAttention": dense.LatentAttention,
}
"""By the class name of the transformers module that each takes over."""
