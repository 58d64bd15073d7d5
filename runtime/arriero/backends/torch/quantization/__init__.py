"""Quantized safetensors: converted at load, or kept quantized on a GPU."""
