"""Parsers of config.json: a model's dimensions, tensor shapes and RoPE settings."""
