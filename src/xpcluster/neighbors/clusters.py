"""Neighbor searches and active clusters for agglomerative clustering: see `kernels.merging`."""

import numpy as np

from xpcluster.arrays.context import HOST, Array, ArrayContext
from xpcluster.arrays.memory import check_memory
from xpcluster.arrays.validation import check_finite_range
from xpcluster.formulas import metrics
from xpcluster.formulas.linkage import WARD, LinkageMethod, cost_divisor, merged_center
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import DistanceProblem, Operand
from xpcluster.kernels.merging import (
    ActiveClusters,
    MergeLoop,
    NeighborSearch,
    compute_merged_sizes,
)
from xpcluster.kernels.portable.merging import fetch_minima, find_row_minima
from xpcluster.pairwise.base import Distances
from xpcluster.pairwise.computed import MetricDistances
from xpcluster.pairwise.precomputed import PrecomputedDistances
from xpcluster.preprocessing.magnitude import choose_safe_scale

#: `ActiveClusters.max_sequential_clusters` where the merge loop is a compiled CPU kernel.
_MAX_SEQUENTIAL_CLUSTERS_ON_HOST = 400
_OUT_OF_MEMORY_HINT = (
    "use method='ward' or 'single', which need no matrix for feature rows, "
    "or cluster weighted k-means centers instead"
)


def create_search(distances: Distances) -> tuple[NeighborSearch, DistanceProblem | None]:
    """Return the fastest neighbor search over the (n, n) `distances`.

    If the search returns unfinalized values, such as squared distances, the second result is the
    problem whose `metric.finalize` converts those values to distances. Otherwise it is None.
    """
    primitives, search, problem = distances.primitives, None, None
    if isinstance(distances, MetricDistances):
        problem = distances.problem
        is_l1_or_max_norm = problem.metric in (metrics.MANHATTAN, metrics.CHEBYSHEV)
        if (is_l1_or_max_norm and problem.weights is None) or distances.is_euclidean_based:
            search = primitives.create_point_search(problem.x.data, problem.metric)
    elif isinstance(distances, PrecomputedDistances) and distances.is_full_matrix:
        search = primitives.create_matrix_search(distances.values, distances.shape[0])
    return (search, problem) if search else (TileSearch(distances), None)


class TileSearch:
    """A brute-force `NeighborSearch` for any metric and backend."""

    order = None  # This search does not reorder the points.

    def __init__(self, distances: Distances) -> None:
        self._distances = distances

    def find_nearest(
        self, rows: Array, component_ids: Array, cost_divisors: Array, upper_bounds: Array
    ) -> tuple[Array, Array]:
        context, xp, n = self._distances.context, self._distances.context.xp, len(component_ids)
        # A distance is divided by the sum of two divisors, which is 1 if both are 0.5.
        needs_division = not (cost_divisors == 0.5).all()
        rows, component_ids = (
            context.transfer(rows, context.index_dtype),
            context.transfer(component_ids),
        )
        cost_divisors = context.transfer(cost_divisors, context.widest_float)
        submatrix = self._distances.take_submatrix(rows, None)

        def search_band(band: slice) -> tuple[Array, Array]:
            tile = submatrix.compute_tile(band, slice(0, n))
            if needs_division:
                tile /= xp.take(cost_divisors, rows[band])[:, None] + cost_divisors
            return find_row_minima(
                context, tile, xp.take(component_ids, rows[band])[:, None] == component_ids
            )

        band_minima = submatrix.map_slices(search_band, submatrix.split_bands(rows.shape[0], n))
        neighbors, costs = fetch_minima(context, band_minima)
        if not (costs < xp.finfo(context.widest_float).max).all():
            raise ValueError("some distances are infinite, so the rows cannot all be merged")
        return neighbors, costs


def create_clusters(
    distances: Distances, sizes: Array, method: LinkageMethod
) -> tuple[ActiveClusters, float]:
    """Return the initial clusters, one per row of the (n, n) `distances`, with the (n,) `sizes`.

    The clusters' costs come from distances that are scaled to prevent overflow. The second result
    is the reciprocal of that scale.
    """
    context, xp, n = distances.context, distances.context.xp, len(sizes)
    if method.is_geometric and isinstance(distances, MetricDistances):
        centers = _shift_toward_origin(context, distances.problem.x.data)
        return CenterClusters(context, centers, sizes, method), distances.problem.inverse_scale
    n_copies = 1 if distances.primitives.merges_on_host else 2
    dtype = context.widest_float
    check_memory(
        context, (n, n), dtype, "a distance matrix", _OUT_OF_MEMORY_HINT, n_copies=n_copies
    )
    is_symmetric = isinstance(distances, MetricDistances)
    matrix = distances.compute_matrix() if is_symmetric else distances.compute_symmetric()
    scale = 1.0
    if not isinstance(distances, MetricDistances) or distances.problem.inverse_scale > 1:
        max_distance = check_finite_range(matrix, "the distance matrix")[1]
        if method.is_geometric:
            scale = choose_safe_scale(context, dtype, max_distance)
        elif max_distance > xp.finfo(dtype).max / 2:
            # Keep costs below the maximum float, which is the sentinel for an excluded cluster.
            matrix, scale = matrix / 2, 0.5
    if method.is_geometric:
        divisors = context.transfer(cost_divisor(np)(sizes, method is WARD), dtype)
        for chunk in context.split_rows(n, n):
            costs = xp.square(matrix[chunk, :] * scale) / (divisors[chunk][:, None] + divisors)
            matrix = context.set_item(matrix, (chunk, ...), costs)
    return distances.primitives.create_matrix_clusters(context, matrix, sizes, method), 1 / scale


def _shift_toward_origin(context: ArrayContext, points: Array) -> Array:
    """Shift columns toward 0, where means lose less precision.

    A column is shifted only if its values have one sign and ``max(abs) <= 2 * min(abs)``, which
    makes the subtraction exact (Sterbenz's lemma).
    """
    xp = context.xp
    minima, maxima = xp.min(points, axis=0), xp.max(points, axis=0)
    shifts = xp.where(maxima <= 2 * minima, minima, xp.where(minima >= 2 * maxima, maxima, 0.0))
    return points - shifts


class CenterClusters:
    """`ActiveClusters` of a geometric method, stored as (n, d) centers instead of a matrix."""

    def __init__(
        self, context: ArrayContext, centers: Array, sizes: Array, method: LinkageMethod
    ) -> None:
        self._context, self._centers, self._sizes, self._method = context, centers, sizes, method
        self._primitives = select_primitives(context)
        self.max_sequential_clusters = (
            _MAX_SEQUENTIAL_CLUSTERS_ON_HOST if self._primitives.merges_on_host else 1
        )
        #: Each cluster's cached nearest neighbor (-1 if unknown), and the cost of merging with it.
        self._nearest_neighbors, self._neighbor_costs = (
            np.full(len(sizes), -1),
            np.zeros(len(sizes)),
        )

    def find_nearest(self) -> tuple[Array, Array]:
        context, n = self._context, len(self._sizes)
        operand = Operand(self._centers, context.xp.zeros_like(self._centers[:, 0]))
        problem = DistanceProblem(
            x=operand,
            y=operand,
            metric=metrics.SQEUCLIDEAN,
            weights=None,
            p=2.0,
            inverse_scale=1.0,
            dtype=context.widest_float,
            context=context,
            supports_kdtree=True,
        )
        search, _ = create_search(MetricDistances(HOST, problem))
        order = np.arange(n) if search.order is None else search.order
        query_indices = np.flatnonzero(self._nearest_neighbors[order] < 0)
        cost_divisors = cost_divisor(np)(self._sizes[order], self._method is WARD)
        component_ids = np.arange(n, dtype=np.int32)  # Each cluster is a separate component.
        neighbors, costs = search.find_nearest(
            query_indices, component_ids, cost_divisors, np.full(n, np.inf)
        )
        self._nearest_neighbors[order[query_indices]] = order[neighbors]
        self._neighbor_costs[order[query_indices]] = costs
        return self._nearest_neighbors, self._neighbor_costs

    def merge_pairs(self, unmerged: Array, a: Array, b: Array, costs: Array) -> None:
        context, xp, sizes = self._context, self._context.xp, self._sizes
        unmerged_centers, *pair_centers = (
            xp.take(self._centers, context.transfer(indices, context.index_dtype), axis=0)
            for indices in (unmerged, a, b)
        )
        pair_sizes = (
            context.transfer(sizes[indices, None], context.widest_float) for indices in (a, b)
        )
        self._centers = xp.concat([unmerged_centers, merged_center(xp)(*pair_centers, *pair_sizes)])
        self._sizes = compute_merged_sizes(sizes, unmerged, a, b, self._method)
        # The linkage is reducible: cost(c, a + b) >= min(cost(c, a), cost(c, b)). A nearest
        # neighbor that did not merge therefore stays the nearest.
        new_indices = np.full(len(sizes), -1)
        new_indices[unmerged] = np.arange(len(unmerged))
        self._nearest_neighbors = np.concatenate(
            [new_indices[self._nearest_neighbors[unmerged]], np.full(len(a), -1)]
        )
        self._neighbor_costs = np.concatenate([self._neighbor_costs[unmerged], costs])

    def create_merge_loop(self) -> MergeLoop:
        return self._primitives.create_center_merge_loop(
            self._context, self._centers, self._sizes, self._method
        )
