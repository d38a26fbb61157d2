"""Elementwise math that the portable, Numba and CUDA kernels share.

A formula is a factory: it takes a namespace `xp` (an array library, the SIMD module or CUDA device
functions) and returns the function to call. Its `__name__` is part of a Numba cache key, and must
be unique within this package.
"""
