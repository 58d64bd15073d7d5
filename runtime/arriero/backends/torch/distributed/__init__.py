"""Tensor parallelism, with one process for each rank."""
