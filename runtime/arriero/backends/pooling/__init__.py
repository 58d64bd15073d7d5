"""What the backends of embedders and rerankers share."""
