"""What backends with a paged KV cache and fixed shapes share. It imports no framework."""
