"""What differs between a CPU, a CUDA GPU and an XLA device."""
