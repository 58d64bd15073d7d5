"""Coordinates the hosts that serve one model. Only tensors go through the framework instead."""
