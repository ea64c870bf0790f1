"""Runs the kernels on the device at hand, for their values."""
