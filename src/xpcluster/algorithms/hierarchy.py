"""Agglomerative hierarchical clustering."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpcluster.algorithms.distances import MetricLike
from xpcluster.algorithms.merges import (
    Merges,
    find_greedy_merges,
    find_reducible_merges,
    find_spanning_tree,
)
from xpcluster.algorithms.seeding import check_k_against_rows
from xpcluster.arrays.context import Array, ArrayContext, get_context, to_numpy
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.options import check_choice, check_non_negative
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.arrays.validation import as_weights
from xpcluster.exceptions import ParameterValueError
from xpcluster.formulas.linkage import LINKAGE_METHODS, WARD, LinkageMethod
from xpcluster.kernels.host import trees
from xpcluster.neighbors.clusters import create_clusters, create_search
from xpcluster.pairwise.base import Distances
from xpcluster.pairwise.factory import prepare_distances
from xpcluster.pairwise.precomputed import ROUNDING_TOLERANCE
from xpcluster.pairwise.sets import contains_sets
from xpcluster.picklable import Picklable
from xpcluster.preprocessing.metrics import get_pairwise_spec
from xpcluster.progress import ProgressCallback, track_progress

#: Single linkage is a minimum spanning tree, so it has no Lance-Williams update rule.
_METHODS: dict[str, LinkageMethod | None] = {"single": None, **LINKAGE_METHODS}


@dataclass(frozen=True, eq=False, repr=False)
class Tree(Picklable):
    """The result of `linkage`.

    Attributes
    ----------
    matrix : numpy.ndarray of shape (n - 1, 4)
        SciPy's linkage matrix. Row i merges the clusters in columns 0 and 1 into cluster n + i.
        Column 2 is the height of the merge, and column 3 the number of rows in the new cluster.
    leaf_order : array of shape (n,)
        The row indices in the order of the dendrogram's leaves.
    method : str
    """

    __module__ = "xpcluster"

    matrix: Array
    method: str
    #: An empty array with the input's array type and device.
    _array_template: Array

    @property
    def leaf_order(self) -> Array:
        n_rows = len(self.matrix) + 1
        order = np.empty(n_rows, np.int64)
        order[trees.compute_leaf_offsets(self.matrix)[:n_rows]] = np.arange(n_rows)
        return self._export_indices(order)

    def cut(self, k: int | None = None, *, height: float | None = None) -> Array:
        """Return flat cluster labels, numbered from 0 in order of first appearance.

        Pass `k` for exactly that many clusters, or `height` to undo every merge above it.
        """
        n_rows = len(self.matrix) + 1
        if (k is None) == (height is None):
            raise TypeError(f"cut takes either k or height, got k={k!r} and height={height!r}")
        if k is None:
            labels = trees.cut_tree(self.matrix, n_rows - 1, check_non_negative("height", height))
        else:
            labels = trees.cut_tree(self.matrix, n_rows - check_k_against_rows(n_rows, k), math.inf)
        return self._export_indices(labels)

    def __repr__(self) -> str:
        return f"Tree(rows={len(self.matrix) + 1}, method={self.method!r})"

    @release_memory_on_error
    def _export_indices(self, indices: Array) -> Array:
        input_context = get_context(self._array_template)
        with use_compute_context(self._array_template):
            return input_context.transfer(indices, input_context.index_dtype)


@release_memory_on_error
def linkage(
    X: Any,
    method: str = "ward",
    *,
    metric: MetricLike = "euclidean",
    metric_params: dict[str, Any] | None = None,
    weights: Any = None,
    progress: bool | ProgressCallback = False,
) -> Tree:
    """Build a cluster hierarchy by repeatedly merging the two closest clusters.

    Parameters
    ----------
    X : array_like of shape (n, d)
        With ``metric="precomputed"``, a square or condensed distance matrix.
    method : {"ward", "single", "complete", "average", "weighted", "centroid", "median"}
    metric, metric_params
        A metric of `pairwise_distances`, and its parameters. Ward, centroid and median linkage
        require Euclidean distances.
    weights : array_like of shape (n,), optional
        Weight 3 counts as three copies of a row. A row of weight 0 is merged with its nearest
        row of positive weight, at height 0.
    progress : bool or callable

    Returns
    -------
    Tree

    Examples
    --------
    >>> tree = xc.linkage([[0], [1], [10], [12]], "single")
    >>> tree.matrix[:, 2].tolist(), tree.cut(2).tolist()
    ([1.0, 2.0, 9.0], [0, 0, 1, 1])
    """
    linkage_method = _METHODS[check_choice("method", method, _METHODS)]
    if linkage_method is not None and linkage_method.is_geometric:
        _check_geometric_metric(method, metric, metric_params)
    is_1d = getattr(X, "ndim", 2) == 1
    if is_1d and not get_pairwise_spec(metric).is_precomputed and not contains_sets(X):
        raise ParameterValueError(
            "X",
            "is 1-D: pass metric='precomputed' for distances, or reshape one feature to (-1, 1)",
        )
    with use_compute_context(X), track_progress(progress) as report_progress:
        distances = prepare_distances(
            X, None, metric, metric_params, weights, use_widest_float=True
        )
        input_context, n_rows = distances.input_context, distances.shape[0]
        if not n_rows:
            raise ParameterValueError("X", "has no rows")
        sizes = np.ones(n_rows)
        if weights is not None:
            sizes = to_numpy(as_weights(weights, n_rows, distances.context)[0]).astype(np.float64)
        find_merges = _find_merges if sizes.all() else _find_merges_with_zero_weights
        merges = find_merges(distances, linkage_method, sizes, report_progress)
        heights = merges.costs
        if n_rows > 1 and heights.min() < -ROUNDING_TOLERANCE * heights.max():
            raise ParameterValueError("metric", f"returned a negative distance, {heights.min():g}")
        heights[heights < 0] = 0
        return Tree(
            trees.build_linkage_matrix(merges.pairs, heights),
            method,
            input_context.transfer(np.empty(0, np.int32)),
        )


def _check_geometric_metric(method: str, metric: Any, metric_params: Any) -> None:
    if not get_pairwise_spec(metric).supports_geometric_linkage:
        raise ValueError(
            f"method={method!r} merges clusters by their means, so it needs metric='euclidean', "
            f"got {metric!r}: use method='average', 'complete', 'weighted' or 'single'"
        )
    if metric_params:
        raise ParameterValueError(
            "metric_params", f"is not supported with method={method!r}: scale the columns instead"
        )


def _find_merges(
    distances: Distances,
    method: LinkageMethod | None,
    sizes: Array,
    report_progress: ProgressCallback,
) -> Merges:
    """Return the merges, whose `costs` are the dendrogram heights.

    A `method` of None selects single linkage. `sizes`, (n,), are the initial cluster sizes: the
    positive row weights.
    """
    n_rows = len(sizes)
    if n_rows == 1:
        return Merges(np.empty((0, 2), np.int64), np.empty(0))
    if method is None:
        search, problem = create_search(distances)
        pairs, costs = find_spanning_tree(search, n_rows, report_progress)
        if problem:  # Convert the search's raw costs, such as squared distances, to distances.
            costs = problem.metric.finalize(np)(costs, 0, problem.p, problem.inverse_scale)
        return Merges(pairs, costs)
    if method.size_factor == 1:
        sizes, size_divisor = _normalize_sizes(sizes, distances.context)
    else:  # Weighted and median linkage ignore the cluster sizes.
        sizes, size_divisor = np.ones(n_rows), 1.0
    clusters, inverse_scale = create_clusters(distances, sizes, method)
    find_merges = find_reducible_merges if method.is_reducible else find_greedy_merges
    pairs, costs = find_merges(clusters, n_rows, report_progress)
    if method.is_geometric:
        costs = np.sqrt(np.maximum(costs, 0)) * (math.sqrt(size_divisor) if method is WARD else 1)
    return Merges(pairs, costs * inverse_scale)


def _normalize_sizes(sizes: Array, context: ArrayContext) -> tuple[Array, float]:
    """Return ``sizes / divisor`` and `divisor`, a power of 4 near ``sqrt(min * max)`` of `sizes`.

    The merge order depends only on size ratios, and size * squared distance must not overflow.
    """
    min_log2_size, max_log2_size = (math.frexp(size)[1] for size in (sizes.min(), sizes.max()))
    max_log10_ratio = 10 if context.widest_float == context.xp.float32 else 30
    if max_log2_size - min_log2_size > max_log10_ratio * math.log2(10):
        raise ParameterValueError(
            "weights",
            f"span more than a factor of 1e{max_log10_ratio}: set the negligible ones to 0",
        )
    size_divisor = 4.0 ** ((min_log2_size + max_log2_size - 2) // 4)
    return sizes / size_divisor, size_divisor


def _find_merges_with_zero_weights(
    distances: Distances,
    method: LinkageMethod | None,
    sizes: Array,
    report_progress: ProgressCallback,
) -> Merges:
    """Return the merges, starting with each zero-weight row and its nearest positive-weight row."""
    context = distances.context
    positive_weight_indices, zero_weight_indices = np.flatnonzero(sizes), np.flatnonzero(sizes == 0)
    device_positive_indices = context.transfer(positive_weight_indices, context.index_dtype)
    device_zero_indices = context.transfer(zero_weight_indices, context.index_dtype)
    nearest_columns, _ = distances.take_submatrix(
        device_zero_indices, device_positive_indices
    ).find_nearest()
    zero_weight_pairs = np.stack(
        [zero_weight_indices, positive_weight_indices[to_numpy(nearest_columns)]], axis=1
    )
    submatrix = distances.take_submatrix(device_positive_indices, device_positive_indices)
    pairs, heights = _find_merges(
        submatrix, method, sizes[positive_weight_indices], report_progress
    )
    return Merges(
        np.concatenate([zero_weight_pairs, positive_weight_indices[pairs]]),
        np.concatenate([np.zeros(len(zero_weight_pairs)), heights]),
    )
