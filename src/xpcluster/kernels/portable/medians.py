"""Statistics of a hard partition whose centers are medians."""

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.kernels.contracts import LloydStats, Primitives, RowBlock
from xpcluster.kernels.portable.lloyd import build_lloyd_stats, compute_objective_and_n_reassigned
from xpcluster.kernels.portable.sums import compute_segmented_cumsum


class MedianAssignment:
    """A `contracts.Assignment` whose `LloydStats.means` are per-feature weighted medians.

    `sort_orders` is (d, n): the argsort of each feature.
    """

    def __init__(
        self, primitives: Primitives, block: RowBlock, sort_orders: Array, total_weight: float
    ) -> None:
        self._primitives, self._block, self._sort_orders = primitives, block, sort_orders
        self._total_weight = total_weight
        self.labels: Array = -1  # Differs from every label, so the first step reassigns all rows.

    def update(self, centers: Array) -> LloydStats:
        block, context = self._block, self._block.context
        labels, distances = self._primitives.find_nearest(block, centers)
        objective, n_reassigned = compute_objective_and_n_reassigned(
            block, distances, labels, self.labels
        )
        self.labels = labels
        masses = self._primitives.sum_by_label(block, labels, centers)[:, -1]
        median_bounds = self._primitives.find_median_bounds(
            block, self._sort_orders, labels, masses
        )
        median_bounds, masses, objective, n_reassigned = context.fetch_arrays(
            median_bounds, masses, objective, n_reassigned
        )
        medians = (median_bounds.sum(axis=0) / 2).astype(centers.dtype)
        self._medians = np.where(masses[:, None] > 0, medians, centers)
        stats = build_lloyd_stats(self._medians, masses, centers, objective, n_reassigned)
        # The objective decreases by about the squared shift times the row density at the median.
        row_density = self._total_weight * centers.shape[1] / (stats.objective or 1)
        return stats._replace(objective_decrease=stats.objective_decrease * row_density)

    def compute_exact_means(self) -> Array:
        return self._medians


def find_median_bounds(block: RowBlock, sort_orders: Array, labels: Array, masses: Array) -> Array:
    """Return the (2, k, d) lower and upper weighted medians of each cluster and feature.

    `sort_orders` is the (d, n) argsort of each feature, `labels` is (n,) and `masses` is (k,).
    """
    context, xp = block.context, block.context.xp
    n_rows, n_features = block.data.shape
    ones = xp.ones(n_rows, dtype=context.widest_float, device=context.device)
    weights = (
        ones if block.weights is None else context.transfer(block.weights, context.widest_float)
    )
    cluster_labels = xp.arange(masses.shape[0], dtype=xp.int32, device=context.device)
    median_bounds = []
    for feature in range(n_features):
        order = sort_orders[feature, :]
        order = xp.take(order, xp.argsort(xp.take(labels, order), stable=True))
        sorted_labels, cumulative_weights = compute_segmented_cumsum(
            context, xp.take(labels, order), xp.take(weights, order)[:, None], n_rows
        )
        half_masses = xp.take(masses, sorted_labels) / 2
        for is_past_half in (
            cumulative_weights[:, 0] >= half_masses,
            cumulative_weights[:, 0] > half_masses,
        ):
            # `keys` is sorted, so one search finds each cluster's first row with `is_past_half`.
            keys = 2 * sorted_labels + xp.astype(is_past_half, xp.int32)
            positions = xp.searchsorted(keys, 2 * cluster_labels + 1)
            median_row_indices = xp.take(order, xp.where(positions < n_rows, positions, 0))
            median_bounds.append(xp.take(block.data[:, feature], median_row_indices))
    return xp.stack([xp.stack(median_bounds[bound_index::2], axis=1) for bound_index in (0, 1)])
