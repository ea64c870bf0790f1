"""The operations that users call. Each checks its arguments and launches its kernels."""
