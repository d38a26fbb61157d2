"""Distance matrices and nearest-neighbor search."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from xpcluster.arrays.context import HOST, Array, ArrayContext, get_context, to_numpy
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.lazy import is_lazy, needs_blockwise
from xpcluster.arrays.memory import check_memory
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.arrays.validation import as_matrix
from xpcluster.exceptions import ParameterTypeError, ParameterValueError
from xpcluster.formulas.condensed import get_condensed_index
from xpcluster.pairwise.base import Distances
from xpcluster.pairwise.factory import prepare_distances
from xpcluster.preprocessing.metrics import get_pairwise_spec

#: A metric name, or a function from (a, d) and (b, d) blocks of rows to their (a, b) distances.
MetricLike: TypeAlias = str | Callable[..., Any]

_OUT_OF_MEMORY_HINT = (
    "pass fewer rows at a time, or use nearest or silhouette, which do not store the matrix"
)


@release_memory_on_error
def pairwise_distances(
    X: Any, Y: Any = None, *, metric: MetricLike = "euclidean", **params: Any
) -> Array:
    """Compute the distance from each row of `X` to each row of `Y`.

    Parameters
    ----------
    X : array_like of shape (n, d)
        For ``"jaccard"``, a list of sets is also accepted.
    Y : array_like of shape (m, d), optional
        Defaults to `X`; the result is then exactly symmetric, with a zero diagonal.
    metric : str or callable
        ``"euclidean"``, ``"sqeuclidean"``, ``"manhattan"`` (or ``"cityblock"``),
        ``"chebyshev"``, ``"minkowski"``, ``"cosine"``, ``"correlation"``, ``"mahalanobis"``,
        ``"hamming"`` or ``"jaccard"``, as in SciPy; ``"sbd"``, for time series;
        ``"precomputed"``; or a function from an (a, d) and a (b, d) block of rows
        to their (a, b) distances.
    **params
        ``w``, a weight for each feature; ``p``, for Minkowski; ``VI``, for Mahalanobis;
        or keyword arguments for a callable `metric`.

    Returns
    -------
    array of shape (n, m)

    Examples
    --------
    >>> xc.pairwise_distances([[0, 0], [3, 4]], [[0, 0]], metric="manhattan").tolist()
    [[0.0], [7.0]]
    """
    with use_compute_context(X):
        distances = prepare_distances(X, Y, metric, params)
        return compute_distance_matrix(distances, is_symmetric=Y is None)


def compute_distance_matrix(distances: Distances, *, is_symmetric: bool = False) -> Array:
    """Return all (n, m) distances in the input's array type. `is_symmetric` means that Y is X."""
    context, shape = distances.context, distances.shape
    check_memory(context, shape, distances.dtype, "a distance matrix", _OUT_OF_MEMORY_HINT)
    if 0 in shape:
        matrix = context.xp.empty(shape, dtype=distances.dtype, device=context.device)
    elif is_symmetric and not distances.is_recomputing_faster_than_mirroring:
        matrix = distances.compute_symmetric()
    else:
        matrix = distances.compute_matrix()
    return distances.input_context.transfer(matrix)


@release_memory_on_error
def pdist(X: Any, *, metric: MetricLike = "euclidean", **params: Any) -> Array:
    """Compute the distance between each pair of rows, in SciPy's condensed order.

    See `pairwise_distances` for the parameters.

    Returns
    -------
    array of shape (n * (n - 1) // 2,)

    Examples
    --------
    >>> xc.pdist([{"tea", "rice"}, {"rice"}, {"soup"}], metric="jaccard").tolist()
    [0.5, 1.0, 1.0]
    """
    with use_compute_context(X):
        distances = prepare_distances(X, None, metric, params)
        context, n_rows = distances.context, distances.shape[0]
        n_pairs = n_rows * (n_rows - 1) // 2
        check_memory(
            context, (n_pairs,), distances.dtype, "a condensed distance matrix", _OUT_OF_MEMORY_HINT
        )
        condensed = context.xp.empty(n_pairs, dtype=distances.dtype, device=context.device)

        def write_band(band: slice) -> None:
            """Write the distances from the rows in the slice `band` to all later rows."""
            nonlocal condensed
            start = get_condensed_index(band.start, band.start + 1, n_rows)
            for values in _extract_upper_triangle(context, distances.compute_upper_band(band)):
                condensed = context.set_item(
                    condensed, slice(start, start + values.shape[0]), values
                )
                start += values.shape[0]

        distances.map_slices(write_band, distances.split_bands(n_rows, n_rows))
        return distances.input_context.transfer(condensed)


@release_memory_on_error
def nearest(
    X: Any, Y: Any, *, metric: MetricLike = "euclidean", **params: Any
) -> tuple[Array, Array]:
    """Find the nearest row of `Y` for each row of `X`, without storing the (n, m) distances.

    See `pairwise_distances` for the parameters. Among equidistant rows of `Y`, the lowest index is
    returned. If `X` is a Dask array, the results are lazy.

    Returns
    -------
    indices : array of shape (n,)
    distances : array of shape (n,)

    Examples
    --------
    >>> indices, distances = xc.nearest([[1], [8]], [[0], [10]])
    >>> indices.tolist(), distances.tolist()
    ([0, 1], [1.0, 2.0])
    """
    spec = get_pairwise_spec(metric)
    if spec.is_precomputed:
        raise ParameterValueError(
            "metric", f"cannot be {metric!r} in nearest: use argmin on the distance matrix"
        )
    if Y is None:
        raise ParameterTypeError("Y", "must be the array of rows to search, got None")
    if needs_blockwise(X) and (is_lazy(X) or not spec.whitens_rows):
        if spec.whitens_rows and params.get("VI") is None:
            raise ParameterValueError(
                "VI", f"is required for metric={metric!r} if X is a Dask array"
            )
        return _find_nearest_blockwise(X, Y, metric, params)
    with use_compute_context(X):
        distances = prepare_distances(X, Y, metric, params)
        input_context, context = distances.input_context, distances.context
        n_queries, n_candidates = distances.shape
        if not n_candidates:
            raise ParameterValueError("Y", "has no rows to choose from")
        indices, min_distances = distances.find_nearest() if n_queries else ([], [])
        return (
            input_context.transfer(indices, input_context.index_dtype),
            input_context.transfer(context.transfer(min_distances, distances.dtype)),
        )


def _find_nearest_blockwise(
    X: Any, Y: Any, metric: Any, params: dict[str, Any]
) -> tuple[Array, Array]:
    from xpcluster.blockwise import queries

    def search_block(x_block: Array, y_block: Array) -> tuple[Array, Array]:
        return nearest(x_block, get_context(x_block).transfer(y_block), metric=metric, **params)

    if is_lazy(Y):
        return queries.find_nearest_blockwise(search_block, X, Y)
    indices, min_distances = queries.map_row_blocks(
        partial(search_block, y_block=to_numpy(as_matrix(Y, "Y"))), X, "X"
    )
    return indices, min_distances


def _extract_upper_triangle(context: ArrayContext, tile: Array) -> list[Array]:
    """Return the values above the diagonal in row-major order, as one or more 1-D arrays."""
    # On the host, one copy per row is faster than a mask. On a GPU, each copy launches a kernel.
    if context is HOST:
        return [row[row_index + 1 :] for row_index, row in enumerate(tile)]
    row_indices, column_indices = (
        context.xp.arange(size, device=context.device) for size in tile.shape
    )
    return [tile[row_indices[:, None] < column_indices]]
