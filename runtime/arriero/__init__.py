"""Arriero's model-serving runtime."""

__version__ = "0.1.0"
