"""Measure the magnitude of data, and choose power-of-two scales that prevent overflow."""

import math

from xpcluster.arrays.context import Array, ArrayContext, DType, get_context
from xpcluster.arrays.validation import check_finite_range
from xpcluster.kernels import select_primitives


def check_max_abs(x: Array, name: str) -> float:
    """Return the maximum absolute value of `x`, or raise if a value is not finite.

    For an integer array, return 1 without reading it. The kernels accept only integers of up to
    16 bits, which need no scaling.
    """
    context = get_context(x)
    if context.xp.isdtype(x.dtype, "integral"):
        return 1.0
    if (max_abs := select_primitives(context).compute_max_abs(context, x)) == math.inf:
        check_finite_range(x, name)
    return max_abs


def choose_safe_scale(context: ArrayContext, dtype: DType, magnitude: float) -> float:
    """Return a power of two by which to multiply values of at most `magnitude`.

    Squared differences of the scaled values, and their sums, are within the range of `dtype`.
    """
    min_exponent, max_exponent = _get_safe_exponents(context, dtype)
    exponent = math.frexp(magnitude)[1]
    if exponent > max_exponent:
        return 2.0 ** (max_exponent - exponent)
    return choose_unit_scale(context, dtype, magnitude) if exponent < min_exponent else 1.0


def choose_unit_scale(context: ArrayContext, dtype: DType, magnitude: float) -> float:
    """Return the power of two that scales `magnitude` into [0.5, 1), capped to fit `dtype`."""
    max_exponent = 126 if dtype == context.xp.float32 else 1023
    return 2.0 ** min(-math.frexp(magnitude)[1], max_exponent)


def get_clip_limit(context: ArrayContext, dtype: DType) -> float:
    """Return a bound that is far above any safely scaled value, but whose square is finite."""
    return 2.0 ** (_get_safe_exponents(context, dtype)[1] + 10)


def _get_safe_exponents(context: ArrayContext, dtype: DType) -> tuple[int, int]:
    """Return the minimum and maximum base-2 exponents of magnitudes that need no scaling."""
    return (-20, 40) if dtype == context.xp.float32 else (-300, 450)
