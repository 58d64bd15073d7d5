"""Tokenizers and chat templates, from tokenizer.json or from GGUF metadata."""
