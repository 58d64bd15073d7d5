"""Our own CPU backend: the model is described in Python, and run by the C library in csrc/."""
