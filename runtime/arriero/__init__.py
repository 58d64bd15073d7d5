"""Arriero's model-serving runtime."""

__version__ = "0.2.0"
