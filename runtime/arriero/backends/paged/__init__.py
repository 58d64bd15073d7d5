"""Code shared by the backends with a paged KV cache (JAX and torch). It imports no framework."""
