"""Quantized safetensors: what their headers say, and their weights in one form for all formats."""
