"""JAX, for TPUs. It also runs on a GPU or a CPU."""
