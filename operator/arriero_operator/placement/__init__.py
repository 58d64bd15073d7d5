"""Decides where a model runs. Everything here is pure."""
