"""DBSCAN: density-based clustering with noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xpcluster.algorithms.distances import MetricLike
from xpcluster.arrays.context import HOST, Array, ArrayContext, get_context, to_numpy
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.options import check_count, check_non_negative
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.arrays.validation import (
    as_matrix,
    as_numeric_array,
    as_weights,
    check_finite_range,
    get_result_dtype,
)
from xpcluster.exceptions import ParameterValueError
from xpcluster.kernels.host.union_find import label_sets
from xpcluster.neighbors.radius import argsort_by_coordinates, create_neighborhoods
from xpcluster.pairwise.factory import prepare_distances
from xpcluster.picklable import Picklable
from xpcluster.preprocessing.metrics import get_pairwise_spec
from xpcluster.progress import Progress, ProgressCallback, track_progress

#: Relative tolerance on `min_samples`, so that ten weights of 0.1 reach 1 in any summation order.
_WEIGHT_RTOL = 2**-40
#: The passes over the data: find the core rows, connect them, and assign the non-core rows.
_N_PASSES = 3


@dataclass(frozen=True, eq=False, repr=False)
class DBSCANFit(Picklable):
    """The result of `dbscan`.

    Attributes
    ----------
    labels : array of shape (n,)
        Clusters are numbered in the order of their first core rows. Noise is -1.
    core : boolean array of shape (n,)
        Whether each row is a core row.
    k : int
        The number of clusters.
    """

    __module__ = "xpcluster"

    labels: Array
    core: Array
    k: int
    _n_noise: int

    def __repr__(self) -> str:
        return f"DBSCANFit(k={self.k}, rows={self.labels.shape[0]}, noise={self._n_noise})"


@release_memory_on_error
def dbscan(
    X: Any,
    eps: float,
    *,
    min_samples: int = 5,
    weights: Any = None,
    metric: MetricLike = "euclidean",
    metric_params: dict[str, Any] | None = None,
    progress: bool | ProgressCallback = False,
) -> DBSCANFit:
    """Cluster the rows in dense regions with DBSCAN, and label all other rows as noise.

    Core rows within `eps` of each other are in the same cluster. A non-core row joins the cluster
    of its nearest core row within `eps`. Among equidistant core rows, the lexicographically
    smallest is chosen. Memory use is linear in the number of rows.

    Parameters
    ----------
    X : array_like of shape (n, d)
        With ``metric="precomputed"``, a square or condensed distance matrix.
    eps : float
        The maximum distance between two neighbors, inclusive.
    min_samples : int
        The minimum number of neighbors of a core row, including itself.
    weights : array_like of shape (n,), optional
        Weight 3 counts as three copies of a row. A row of weight 0 is never a core row.
    metric, metric_params
        A metric of `pairwise_distances`, and its parameters.
    progress : bool or callable

    Returns
    -------
    DBSCANFit

    Examples
    --------
    >>> xc.dbscan([[0], [1], [2], [10], [20], [21]], 1.5, min_samples=2).labels.tolist()
    [0, 0, 0, -1, 1, 1]
    """
    eps, min_samples = check_non_negative("eps", eps), check_count("min_samples", min_samples)
    with use_compute_context(X) as context, track_progress(progress) as report_progress:
        weight_threshold = min_samples * (1 - _WEIGHT_RTOL)
        n_passes_done, lexsort_order = 0, None
        if weights is not None:
            weights = to_numpy(as_numeric_array(weights, "weights"))
            # float32 weights have a larger rounding error than `_WEIGHT_RTOL` allows for.
            is_float32 = weights.dtype == np.float32
            weight_threshold -= min_samples * float(np.finfo(np.float32).eps) * is_float32
        if get_pairwise_spec(metric).whitens_rows:
            # Sorting makes the rounding of the covariance independent of the row order.
            X, weights, lexsort_order = _sort_rows(X, weights, context)
        distances = prepare_distances(
            X, None, metric, metric_params, weights, use_widest_float=True
        )
        input_context, n_rows = distances.input_context, distances.shape[0]
        if not n_rows:
            raise ParameterValueError("X", "has no rows")
        weights = np.ones(n_rows) if weights is None else as_weights(weights, n_rows, HOST)[0]

        def report_pass_fraction(fraction: float) -> None:
            nonlocal n_passes_done
            percent = int(100 * (n_passes_done + fraction) / _N_PASSES)
            report_progress(Progress("DBSCAN", max(percent, 1), 100))
            n_passes_done += fraction == 1

        neighborhoods = create_neighborhoods(distances, eps, report_pass_fraction)
        search_order = neighborhoods.order  # The per-row arrays below are in this order.
        weights = weights[search_order]
        is_core = neighborhoods.find_core_rows(weights, weight_threshold) & (weights > 0)
        parents = neighborhoods.connect_core_rows(is_core)  # A union-find forest.
        nearest_core_indices = neighborhoods.find_nearest_core(is_core)
        if lexsort_order is not None:
            search_order = lexsort_order[search_order]
        # `inverse_order[i]` is the index, in search order, of the caller's row i.
        inverse_order, root_labels, labels = np.empty((3, n_rows), np.int64)
        inverse_order[search_order] = np.arange(n_rows)
        label_sets(parents, nearest_core_indices, inverse_order, root_labels, labels)
        return DBSCANFit(
            input_context.transfer(labels.copy(), input_context.index_dtype),
            input_context.transfer(is_core[inverse_order]),
            int(labels.max()) + 1,
            int(np.count_nonzero(labels < 0)),
        )


def _sort_rows(
    X: Any, weights: Array | None, context: ArrayContext
) -> tuple[Array, Array | None, Array]:
    """Return `X` and `weights` in lexicographic row order, and the permutation."""
    X = as_matrix(X, "X")
    input_context, data = get_context(X), context.transfer(X, get_result_dtype(X, context))
    check_finite_range(data, "X")
    order = argsort_by_coordinates(context, data)
    if weights is not None:
        weights = as_weights(weights, len(order), HOST)[0][order]
    indices = input_context.transfer(order, input_context.index_dtype)
    return input_context.xp.take(X, indices, axis=0), weights, order
