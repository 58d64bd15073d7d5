"""Loads a transformers model and prepares it for serving."""
