"""Converts safetensors to unquantized GGUF, without torch."""
