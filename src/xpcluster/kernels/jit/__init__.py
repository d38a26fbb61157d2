"""Numba support shared by the `cpu` and `host` kernels."""
