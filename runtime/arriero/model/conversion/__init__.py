"""Converts safetensors to GGUF, in a float type or Q8_0, without torch or llama.cpp."""
