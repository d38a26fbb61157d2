"""Radius neighborhoods for DBSCAN, from a spatial index if there is one, or else from tiles.

A tile is a rectangular part of the distance matrix, and a band is a slice of its rows. A core row
is one whose neighbors within the radius, itself included, have a total weight of at least
`weight_threshold`.
"""

from collections.abc import Callable, Iterator
from threading import Lock

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext, to_numpy
from xpcluster.formulas import metrics
from xpcluster.kernels.contracts import TILE_ALIGNMENT, Neighborhoods
from xpcluster.kernels.host.union_find import find_roots, union_pairs
from xpcluster.pairwise.base import Distances
from xpcluster.pairwise.computed import MetricDistances

#: Neighbor weights are summed in rounds, each over a subset of the distance matrix's columns. Later
#: rounds skip the rows whose sum has reached `weight_threshold`.
_MAX_ROUNDS, _MIN_COLUMNS_PER_ROUND = 8, 1024
_COLUMNS_PER_TILE = 16 * TILE_ALIGNMENT


def create_neighborhoods(
    distances: Distances, radius: float, report_fraction: Callable[[float], object]
) -> Neighborhoods:
    """Return the neighborhoods of `radius` under the (n, n) `distances`.

    Each `Neighborhoods` method calls `report_fraction` with its progress, from 0 to 1.
    """
    if isinstance(distances, MetricDistances):
        problem, coordinates = distances.problem, distances.coordinates
        if problem.metric is metrics.EUCLIDEAN:  # Compare squared distances, as scikit-learn does.
            radius = (radius / problem.inverse_scale) * (radius / problem.inverse_scale)
            problem = problem._replace(metric=metrics.SQEUCLIDEAN, inverse_scale=1.0)
            distances = MetricDistances(distances.input_context, problem, coordinates)
        if neighborhoods := distances.primitives.create_neighborhoods(
            problem, coordinates, radius, report_fraction
        ):
            return neighborhoods
    return TileNeighborhoods(distances, radius, report_fraction)


class TileNeighborhoods:
    """Brute-force `Neighborhoods` for any metric and backend.

    The rows are sorted by their coordinates, so the result does not depend on the input order.
    """

    def __init__(
        self, distances: Distances, radius: float, report_fraction: Callable[[float], object]
    ) -> None:
        self._distances, self._context = distances, distances.context
        self._report_fraction = report_fraction
        self._radius = min(radius, float(distances.context.xp.finfo(distances.dtype).max))
        self.order = np.arange(distances.shape[0])
        if distances.coordinates is not None:
            self.order = argsort_by_coordinates(self._context, distances.coordinates)

    def find_core_rows(self, weights: Array, weight_threshold: float) -> Array:
        weight_sums = np.zeros(len(weights))
        n_rounds = min(-(-len(weights) // _MIN_COLUMNS_PER_ROUND), _MAX_ROUNDS)
        for round_index in range(n_rounds):
            if len(pending_indices := np.flatnonzero(weight_sums < weight_threshold)):
                column_indices = np.arange(round_index, len(weights), n_rounds)
                weight_sums[pending_indices] += self._sum_neighbor_weights(
                    self._take_submatrix(pending_indices, column_indices), weights[column_indices]
                )
            self._report_fraction((round_index + 1) / n_rounds)
        # An isolated row has no neighbor but itself. If the weights are unequal, no row is marked
        # as isolated, because a neighbor's small weight can be lost to rounding in `weight_sums`.
        self._is_isolated = (weight_sums == weights) & (weights.min() == weights.max())
        return weight_sums >= weight_threshold

    def connect_core_rows(self, is_core: Array) -> Array:
        context, xp, core_indices = self._context, self._context.xp, np.flatnonzero(is_core)
        # Union-find forests: `core_parents` is over the core rows, and `parents` over all rows.
        core_parents = np.full(len(core_indices), -1)
        parents = np.full(len(is_core), -1)
        lock = Lock()
        if not len(core_indices):
            return parents
        distances = self._take_submatrix(core_indices, core_indices)

        def find_chunk_roots(chunk: slice) -> Array:
            roots = np.empty(chunk.stop - chunk.start, np.int32)
            with lock:
                find_roots(core_parents, roots, chunk.start)
            return roots

        def connect_band(band: slice) -> None:
            for column_slice in self._split_columns(band, band.start, len(core_indices)):
                row_roots, column_roots = find_chunk_roots(band), find_chunk_roots(column_slice)
                if (row_roots == row_roots[0]).all() and (column_roots == row_roots[0]).all():
                    continue
                roots_differ = context.transfer(row_roots)[:, None] != context.transfer(
                    column_roots
                )
                is_neighbor = distances.compute_tile(band, column_slice) <= self._radius
                (flat_indices,) = xp.nonzero(xp.reshape(is_neighbor & roots_differ, (-1,)))
                tile_row_indices, tile_column_indices = np.divmod(
                    to_numpy(flat_indices).astype(np.int64), len(column_roots)
                )
                with lock:
                    union_pairs(
                        core_parents,
                        tile_row_indices + band.start,
                        tile_column_indices + column_slice.start,
                    )

        distances.map_slices(
            connect_band, distances.split_bands(len(core_indices), _COLUMNS_PER_TILE)
        )
        self._report_fraction(1.0)
        union_pairs(
            parents, core_indices, core_indices[find_chunk_roots(slice(0, len(core_indices)))]
        )
        return parents

    def find_nearest_core(self, is_core: Array) -> Array:
        nearest_core_indices = np.where(is_core, np.arange(len(is_core)), -1)
        core_indices = np.flatnonzero(is_core)
        query_indices = np.flatnonzero(~is_core & ~self._is_isolated)
        if len(core_indices) and len(query_indices):
            argmin_indices, min_distances = map(
                to_numpy, self._take_submatrix(query_indices, core_indices).find_nearest()
            )
            nearest_core_indices[query_indices] = np.where(
                min_distances <= self._radius, core_indices[argmin_indices], -1
            )
        self._report_fraction(1.0)
        return nearest_core_indices

    def _take_submatrix(self, row_indices: Array, column_indices: Array) -> Distances:
        """Return the submatrix at `row_indices` and `column_indices`, which index `order`."""
        original_row_indices = self._context.transfer(
            self.order[row_indices], self._context.index_dtype
        )
        original_column_indices = (
            original_row_indices
            if column_indices is row_indices
            else self._context.transfer(self.order[column_indices], original_row_indices.dtype)
        )
        return self._distances.take_submatrix(original_row_indices, original_column_indices)

    def _split_columns(self, band: slice, start: int, stop: int) -> Iterator[slice]:
        """Split ``range(start, stop)`` into the column slices of the tiles of `band`."""
        chunks = self._context.split_rows(
            -(-(stop - start) // TILE_ALIGNMENT), (band.stop - band.start) * TILE_ALIGNMENT
        )
        for chunk in chunks:
            yield slice(
                start + chunk.start * TILE_ALIGNMENT, min(start + chunk.stop * TILE_ALIGNMENT, stop)
            )

    def _sum_neighbor_weights(self, distances: Distances, weights: Array) -> Array:
        context, xp, (n, m) = self._context, self._context.xp, distances.shape
        weights = context.transfer(weights, context.widest_float)

        def sum_band(band: slice) -> Array:
            return sum(
                xp.astype(
                    distances.compute_tile(band, columns) <= self._radius, context.widest_float
                )
                @ weights[columns]
                for columns in self._split_columns(band, 0, m)
            )

        with context.use_exact_matmul():
            bands = distances.split_bands(n, _COLUMNS_PER_TILE)
            return to_numpy(xp.concat(distances.map_slices(sum_band, bands)))


def argsort_by_coordinates(context: ArrayContext, rows: Array) -> Array:
    """Return the (n,) host indices that sort `rows` (n, d) lexicographically."""
    xp = context.xp

    def get_column(feature: int) -> Array:
        return xp.astype(rows[:, feature], context.widest_float)

    sorted_first_column = xp.sort(get_column(0))
    # The other columns matter only if the first one has ties.
    n_sort_keys = (
        rows.shape[1] if bool(xp.any(sorted_first_column[1:] == sorted_first_column[:-1])) else 1
    )
    order = xp.arange(rows.shape[0], device=context.device)
    for feature in reversed(range(n_sort_keys)):
        order = xp.take(order, xp.argsort(xp.take(get_column(feature), order), stable=True))
    return to_numpy(order).astype(np.int64)
