"""Inherently sequential Numba kernels, which run on the host for every backend."""
