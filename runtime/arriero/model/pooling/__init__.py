"""Pooling models, which give one vector for a text: embedders and rerankers."""
