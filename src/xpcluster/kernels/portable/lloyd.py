"""Statistics of a hard partition."""

from collections.abc import Callable

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.kernels.contracts import LabeledRows, LloydStats, RowBlock
from xpcluster.kernels.portable.distances import (
    compute_distance_tile,
    find_nearest,
    find_two_smallest,
)
from xpcluster.kernels.portable.sums import (
    compute_centers_from_sums,
    sum_by_label,
    sum_values_by_label,
)
from xpcluster.kernels.portable.tiles import iterate_chunks


class Assignment:
    """A `contracts.Assignment` that recomputes its sums in every step, relative to the centers."""

    def __init__(self, block: RowBlock, k: int) -> None:
        self._block = block
        self._means: Array = None
        self.labels: Array = -1  # Differs from every label, so the first step reassigns all rows.

    def update(self, centers: Array) -> LloydStats:
        sums, objective, n_reassigned = self._reassign_rows(centers)
        self._means = compute_centers_from_sums(self._block, sums, centers, centers)
        return build_lloyd_stats(self._means, sums[:, -1], centers, objective, n_reassigned)

    def _reassign_rows(self, centers: Array) -> tuple[Array, float, float]:
        """Update `labels`. Return the host (k, d + 1) sums, the objective and `n_reassigned`."""
        block, centers = self._block, self._block.context.transfer(centers)
        labels, distances = find_nearest(block, centers)
        objective, n_reassigned = compute_objective_and_n_reassigned(
            block, distances, labels, self.labels
        )
        self.labels, sums = labels, sum_by_label(block, labels, centers)
        sums, objective, n_reassigned = block.context.fetch_arrays(sums, objective, n_reassigned)
        return sums, float(objective), float(n_reassigned)

    def compute_exact_means(self) -> Array:
        return self._means


def compute_objective_and_n_reassigned(
    block: RowBlock, distances: Array, labels: Array, previous_labels: Array
) -> tuple[Array, Array]:
    """Return the weighted sum of (n,) `distances`, and `LloydStats.n_reassigned`, on the device."""
    xp, is_reassigned = block.context.xp, labels != previous_labels
    if block.weights is not None:
        distances, is_reassigned = distances * block.weights, is_reassigned & (block.weights > 0)
    return xp.sum(distances, dtype=block.context.widest_float), xp.count_nonzero(is_reassigned)


def build_lloyd_stats(
    means: Array, masses: Array, centers: Array, objective: float, n_reassigned: float
) -> LloydStats:
    """Return the stats of a step from host (k, d) `centers` to `means` with (k,) `masses`."""
    offsets = (means - centers).astype(np.float64)
    squared_shifts = (offsets * offsets).sum(axis=1)
    scalars = (
        objective,
        n_reassigned,
        masses.min(),
        squared_shifts.sum(),
        (masses * squared_shifts).sum(),
    )
    return LloydStats(means, masses, *map(float, scalars))


def label_rows(
    block: RowBlock,
    centers: Array,
    needs_sums: bool,
    find_nearest: Callable[[RowBlock, Array], tuple[Array, Array]] = find_nearest,
    sum_by_label: Callable[[RowBlock, Array, Array], Array] = sum_by_label,
) -> LabeledRows:
    """Assign rows to (k, d) `centers`. `find_nearest` and `sum_by_label` may be fused forms."""
    context = block.context
    labels, distances = find_nearest(block, centers)
    distances = distances if block.weights is None else distances * block.weights
    objective = context.xp.sum(distances, dtype=context.widest_float)
    if not needs_sums:
        return LabeledRows(labels, None, float(objective))
    sums, objective = context.fetch_arrays(sum_by_label(block, labels, centers), objective)
    return LabeledRows(labels, sums, float(objective))


def compute_cluster_costs(block: RowBlock, centers: Array) -> Array:
    """Return (k, 2): each cluster's objective, and its increase if the center is removed."""
    context, xp = block.context, block.context.xp
    centers = block.context.transfer(centers, block.dtype)
    k = centers.shape[0]
    costs = xp.zeros((k, 2), dtype=context.widest_float, device=context.device)
    for chunk in iterate_chunks(block, k):
        labels, min_distances, second_distances = find_two_smallest(
            context, compute_distance_tile(block, chunk.rows, centers)
        )
        row_costs = (
            xp.stack([min_distances, second_distances - min_distances], axis=1)
            * chunk.weights[:, None]
        )
        costs += sum_values_by_label(context, labels, xp.astype(row_costs, context.widest_float), k)
    return costs
