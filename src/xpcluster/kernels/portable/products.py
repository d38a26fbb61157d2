"""Support for computing squared distances as ``|x|² - 2 x·y + |y|²``, with a matrix product.

The expansion suffers from cancellation, so it is only a filter: callers recompute from differences
any result that its rounding error could affect.
"""

import math

from xpcluster.arrays.context import Array, ArrayContext, DType

#: Up to this many features, differences find the nearest center faster than a matrix product.
MAX_DIRECT_NEAREST_FEATURES = 8
#: Up to this many features, differences give a distance matrix faster than a matrix product.
MAX_DIRECT_PAIRWISE_FEATURES = 16
#: BLAS and the fused kernels accumulate long sums in blocks of about this many terms.
SUMMATION_BLOCK_SIZE = 384
_ORIGIN_SAMPLE_SIZE = 15


def choose_origin(context: ArrayContext, rows: Array) -> Array:
    """Return a (d,) point to subtract from (n, d) `rows`: the per-feature median of a sample.

    The median is robust to outliers, and subtracting it from integer rows gives integers.
    """
    sorted_sample = context.xp.sort(rows[:: -(-rows.shape[0] // _ORIGIN_SAMPLE_SIZE), :], axis=0)
    return sorted_sample[sorted_sample.shape[0] // 2, :]


def compute_rounding_bound(context: ArrayContext, dtype: DType, n_features: int) -> float:
    """Return a bound on the rounding error of the expansion, relative to ``|x|² + |y|²``.

    The error usually grows with the square root of `n_features`. Within a summation block of equal
    terms it grows linearly, because all rounding errors have the same sign.
    """
    n_epsilons = 8 + math.sqrt(n_features) + min(n_features, SUMMATION_BLOCK_SIZE) / 6
    return n_epsilons * float(context.xp.finfo(dtype).eps)


def compute_recheck_threshold(context: ArrayContext, dtype: DType, n_features: int) -> float:
    """Return the fraction of ``|x|² + |y|²`` below which the expansion is too inaccurate."""
    max_relative_error = 1e-4 if dtype == context.xp.float32 else 1e-10
    return compute_rounding_bound(context, dtype, n_features) / max_relative_error


def replace_masked(context: ArrayContext, values: Array, mask: Array, replacements: Array) -> Array:
    """Return a copy of (n,) `values` with ``values[mask] = replacements``.

    The array API has no scatter, so this gathers instead.
    """
    xp = context.xp
    indices = xp.where(mask, xp.cumulative_sum(xp.astype(mask, context.index_dtype)) - 1, 0)
    return xp.where(mask, xp.take(replacements, indices), values)
