"""The engine of an embedder or a reranker: each input runs once, whole."""
