"""The value range and memory layout of input arrays."""

import math

from xpcluster.arrays.context import Array, ArrayContext, DType


def compute_max_abs(context: ArrayContext, x: Array) -> float:
    """Return the maximum absolute value of `x`: 0 if it is empty, infinity if it is not finite."""
    if 0 in x.shape:
        return 0.0
    minimum, maximum = context.fetch_floats(context.xp.min(x), context.xp.max(x))
    return max(-minimum, maximum) if math.isfinite(minimum) and math.isfinite(maximum) else math.inf


def convert_to_c_order(context: ArrayContext, x: Array, dtype: DType) -> Array:
    """Return (n, d) `x` as a C-contiguous array of `dtype`."""
    return context.make_contiguous(x, dtype)
