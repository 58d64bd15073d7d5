"""Finding and reading a model: its files, metadata, tokenizer and conversion to GGUF."""
