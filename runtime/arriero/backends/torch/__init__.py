"""transformers' own model classes on a paged KV cache: on a CPU, on CUDA and on torch_xla."""
