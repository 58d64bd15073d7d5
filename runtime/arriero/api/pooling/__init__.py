"""The APIs of embedders and rerankers: OpenAI's, Cohere's and Text Embeddings Inference's."""
