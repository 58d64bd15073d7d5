"""Layers that cache something other than plain keys and values, and so run our own code."""
