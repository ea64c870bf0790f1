"""The host's side of a plan: its buffers, and the constants that its kernels are compiled for."""
