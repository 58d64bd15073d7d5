"""The recurrent operations in Triton.

Counts are read on the device and grids depend on the bucket alone, so a CUDA graph can capture it.
"""
