"""Embedders and rerankers on transformers' own models, with none of our kernels."""
