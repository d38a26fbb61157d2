"""Column means and variances that stay accurate under any offset or scale of the data."""

from collections.abc import Callable

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext, to_numpy
from xpcluster.kernels import select_primitives
from xpcluster.preprocessing.chunking import split_row_chunks

#: A chunk needs this many rows for its matrix product to be efficient.
_MIN_ROWS_PER_CHUNK = 512


def compute_mean_and_std(
    context: ArrayContext, x: Array, weights: Array = None
) -> tuple[Array, Array]:
    """Return the (d,) column means and standard deviations of `x` (n, d), on the host.

    `weights` (n,) are row weights. The standard deviation of a constant column is exactly 0.
    """
    xp = context.xp
    weights = None if weights is None else context.transfer(weights, context.widest_float)
    origin = context.transfer(
        x[0 if weights is None else int(xp.argmax(weights)), :], context.widest_float
    )
    means, column_scales, variances = compute_moments(
        context, x, origin, weights, lambda offsets: xp.sum(offsets * offsets, axis=1)
    )
    return means, np.sqrt(variances) * column_scales


def compute_cluster_means(rows: Array, labels: Array, k: int = 0) -> Array:
    """Return the means of host `rows` (n, d) by `labels` (n,), for at least `k` clusters.

    An empty cluster's mean is NaN. Rows with a negative label are ignored.
    """
    k = max(k, labels.max() + 1)
    bins = np.where(labels < 0, k, labels)
    sums = np.stack([np.bincount(bins, column, k)[:k] for column in rows.T], axis=1)
    counts = np.bincount(bins, None, k)[:k, None]
    return sums / np.where(counts, counts, np.nan)


def compute_moments(
    context: ArrayContext,
    x: Array,
    origin: Array,
    weights: Array,
    sum_products: Callable[[Array], Array],
) -> list[Array]:
    """Return the mean (d,), column scales (d,) and second central moments of `x` (n, d).

    The results are on the host, and the moments are those of the columns divided by their scales.
    `origin` is a row of `x`, subtracted to avoid cancellation. `sum_products` maps a chunk of
    (d, n_rows) centered values to their sum of squares (d,) or sum of outer products (d, d).
    """
    xp, map_slices = context.xp, select_primitives(context).map_slices
    chunks = split_row_chunks(context, x.shape, min_rows=_MIN_ROWS_PER_CHUNK)
    total_weight = x.shape[0] if weights is None else float(xp.sum(weights))

    def compute_sqrt_weights(chunk: slice) -> Array:
        return total_weight**-0.5 if weights is None else xp.sqrt(weights[chunk] / total_weight)

    def compute_weighted_offsets(chunk: slice) -> Array:
        # Transposed to (d, n_rows), because sums along a long last axis are faster.
        return (
            context.make_contiguous(x[chunk, :].T, context.widest_float) - origin[:, None]
        ) * compute_sqrt_weights(chunk)

    def compute_sum_and_max(chunk: slice) -> Array:
        offsets = compute_weighted_offsets(chunk)
        return xp.stack(
            [xp.sum(offsets * compute_sqrt_weights(chunk), axis=1), xp.max(xp.abs(offsets), axis=1)]
        )

    def compute_second_moments(chunk: slice) -> Array:
        return sum_products(compute_weighted_offsets(chunk) / column_scales[:, None])

    sums_and_maxima = xp.stack(map_slices(compute_sum_and_max, chunks))
    # From here on `origin` is the mean, so the second pass is centered.
    origin = origin + xp.sum(sums_and_maxima[:, 0, :], axis=0)
    column_scales = xp.max(sums_and_maxima[:, 1, :], axis=0)
    column_scales = xp.where(column_scales > 0, column_scales, 1.0)
    second_moments = 0.0
    with context.use_exact_matmul():
        for start in range(0, len(chunks), 16):  # Bounds the number of (d, d) arrays in memory.
            second_moments += sum(map_slices(compute_second_moments, chunks[start : start + 16]))
    return [to_numpy(array).astype(np.float64) for array in (origin, column_scales, second_moments)]
