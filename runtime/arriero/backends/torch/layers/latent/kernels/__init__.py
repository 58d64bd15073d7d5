"""The Triton kernels of latent attention, and their block sizes."""
