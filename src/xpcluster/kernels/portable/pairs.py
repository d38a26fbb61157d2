"""Tiles (rectangular parts) of a distance matrix. `formulas.metrics` defines the terms."""

from xpcluster.arrays.context import Array
from xpcluster.formulas.metrics import JACCARD, make_accumulator, squared_difference
from xpcluster.kernels.contracts import DistanceProblem
from xpcluster.kernels.portable.products import (
    MAX_DIRECT_PAIRWISE_FEATURES,
    compute_recheck_threshold,
    replace_masked,
)

_MAX_SUBTILE_COLUMNS = 2**12
#: A GEMM subtile has this many times more rows than a chunk, because small products are slow.
_GEMM_ROW_FACTOR = 8
#: A band has the most rows for which a (n_rows, _MIN_COLUMNS_PER_CHUNK, d) array fits in a chunk.
_MIN_COLUMNS_PER_CHUNK = 64


class Tiler:
    """A `TileFunction` that assembles each tile from subtiles of bounded size."""

    def __init__(self, problem: DistanceProblem) -> None:
        self._problem = problem

    def __call__(self, row_slice: slice, column_slice: slice) -> Array:
        problem, context = self._problem, self._problem.context
        height, width = row_slice.stop - row_slice.start, column_slice.stop - column_slice.start
        tile = context.xp.empty((height, width), dtype=problem.dtype, device=context.device)
        for column_start in range(0, width, _MAX_SUBTILE_COLUMNS):
            column_chunk = slice(column_start, min(column_start + _MAX_SUBTILE_COLUMNS, width))
            row_factor = _GEMM_ROW_FACTOR if problem.uses_gemm else 1
            elements_per_row = -(-(column_chunk.stop - column_start) // row_factor)
            for row_chunk in context.split_rows(height, elements_per_row):
                subtile = self._compute_subtile(
                    _shift_slice(row_chunk, row_slice.start),
                    _shift_slice(column_chunk, column_slice.start),
                )
                tile = context.set_item(
                    tile, (row_chunk, column_chunk), context.transfer(subtile, problem.dtype)
                )
        return tile

    def _compute_subtile(self, row_slice: slice, column_slice: slice) -> Array:
        problem = self._problem
        reduce_terms = _reduce_terms_by_gemm if problem.uses_gemm else _reduce_terms_directly
        reduced_terms = reduce_terms(problem, row_slice, column_slice)
        set_size_sums = 0
        if problem.metric is JACCARD:
            set_size_sums = (
                problem.x.set_sizes[row_slice][:, None] + problem.y.set_sizes[column_slice]
            )
        finalize = problem.metric.finalize(problem.context.xp)
        return finalize(reduced_terms, set_size_sums, problem.p, problem.inverse_scale)


def _shift_slice(index_slice: slice, offset: int) -> slice:
    return slice(index_slice.start + offset, index_slice.stop + offset)


def _reduce_terms_directly(
    problem: DistanceProblem, row_slice: slice, column_slice: slice
) -> Array:
    """Return a tile of the metric's reduced terms, computed from differences."""
    context, metric, weights = problem.context, problem.metric, problem.weights
    xp, term = context.xp, metric.term(context.xp)
    accumulate = make_accumulator(metric.uses_max, metric.uses_power, weights is not None)(xp)
    x, y = problem.x.data[row_slice, :], problem.y.data[column_slice, :]
    if x.shape[1] <= MAX_DIRECT_PAIRWISE_FEATURES:
        total = 0.0
        for feature in range(x.shape[1]):
            weight = None if weights is None else weights[feature]
            total = accumulate(
                total, term(x[:, feature : feature + 1], y[:, feature]), weight, problem.p
            )
        return total
    reduce = xp.max if metric.uses_max else xp.sum

    def reduce_band(band_rows: Array) -> Array:
        chunks = context.split_rows(y.shape[0], band_rows.shape[0] * band_rows.shape[1])
        term_chunks = (term(band_rows[:, None, :], y[None, chunk, :]) for chunk in chunks)
        tiles = [
            reduce(accumulate(0.0, terms, weights, problem.p), axis=2) for terms in term_chunks
        ]
        return xp.concat(tiles, axis=1)

    bands = context.split_rows(x.shape[0], _MIN_COLUMNS_PER_CHUNK * x.shape[1])
    return xp.concat([reduce_band(x[band, :]) for band in bands])


def _reduce_terms_by_gemm(problem: DistanceProblem, row_slice: slice, column_slice: slice) -> Array:
    """Return a tile of squared distances. Entries that cancellation affects are recomputed."""
    context, xp, x, y = problem.context, problem.context.xp, problem.x, problem.y
    n_features = x.data.shape[1]
    squared_norm_sums = x.squared_norms[row_slice][:, None] + y.squared_norms[column_slice]
    with context.use_exact_matmul():
        tile = squared_norm_sums - 2 * (x.centered[row_slice, :] @ y.centered[column_slice, :].T)
    relative_threshold = compute_recheck_threshold(context, problem.dtype, n_features)
    is_inexact = xp.reshape(tile <= relative_threshold * squared_norm_sums, (-1,))
    (flat_indices,) = xp.nonzero(is_inexact)
    if not flat_indices.shape[0]:
        return tile
    term, exact_values, width = squared_difference(xp), [], tile.shape[1]
    for chunk in context.split_rows(flat_indices.shape[0], n_features):
        x_rows = xp.take(x.data, flat_indices[chunk] // width + row_slice.start, axis=0)
        y_rows = xp.take(y.data, flat_indices[chunk] % width + column_slice.start, axis=0)
        exact_values.append(xp.astype(xp.sum(term(x_rows, y_rows), axis=1), problem.dtype))
    flat_tile = replace_masked(
        context, xp.reshape(tile, (-1,)), is_inexact, xp.concat(exact_values)
    )
    return xp.reshape(flat_tile, tile.shape)
