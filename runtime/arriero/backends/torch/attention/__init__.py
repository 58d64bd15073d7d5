"""Paged attention, plugged into transformers' models."""
