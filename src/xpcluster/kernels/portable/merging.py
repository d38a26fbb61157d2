"""Merging clusters that are represented by a cost matrix or by their centers."""

from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext, to_numpy
from xpcluster.formulas.linkage import WARD, LinkageMethod, cost_divisor, merged_center
from xpcluster.formulas.metrics import Formula
from xpcluster.kernels.merging import MergeLoop, compute_merged_sizes


def find_row_minima(context: ArrayContext, tile: Array, is_excluded: Array) -> tuple[Array, Array]:
    """Return the argmin and minimum along the last axis of `tile`, ignoring excluded entries."""
    xp = context.xp
    tile = xp.where(is_excluded, xp.finfo(tile.dtype).max, tile)
    return xp.argmin(tile, axis=-1), xp.min(tile, axis=-1)


def fetch_minima(context: ArrayContext, minima: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Concatenate results of `find_row_minima` into 1-d int64 and float64 host arrays."""
    indices, costs = (to_numpy(context.xp.concat(parts)) for parts in zip(*minima, strict=True))
    return indices.astype(np.int64), costs.astype(np.float64)


class _SequentialMerger:
    """The two callbacks of `formulas.merge_algorithms`, and their state.

    `cluster_rows` has each cluster's center, or its row of the cost matrix. A merge of b into a
    does not remove row b. It sets the creation step of b to n, which excludes b from later
    searches, because they skip the clusters whose creation step exceeds that of the query cluster.
    """

    def __init__(
        self, context: ArrayContext, cluster_rows: Array, sizes: Array, method: LinkageMethod
    ) -> None:
        self._context, self._rows, self._sizes, self._method = context, cluster_rows, sizes, method

    def bind_merge_loop(self, update_formula: Formula) -> MergeLoop:
        """Return a merge loop that updates `cluster_rows` with `update_formula`."""
        context, xp = self._context, self._context.xp
        self._cluster_indices = xp.arange(len(self._sizes), device=context.device)
        self._creation_steps = xp.zeros_like(self._cluster_indices)
        self._device_sizes = context.transfer(self._sizes, context.widest_float)
        bound_args = (
            self,
            type(self).find_nearest_cluster,
            type(self).merge_clusters,
            update_formula(xp),
        )
        return lambda merge_algorithm, *loop_args: merge_algorithm(xp)(*bound_args, *loop_args)

    def find_nearest_cluster(self, cluster: int) -> tuple[int, float]:
        cluster = int(cluster)
        is_newer = self._creation_steps > self._creation_steps[cluster]
        is_excluded = is_newer | (self._cluster_indices == cluster)
        argmin_and_min = find_row_minima(self._context, self._compute_costs(cluster), is_excluded)
        neighbor, cost = self._context.fetch_floats(*argmin_and_min)
        return int(neighbor), cost

    def merge_clusters(self, update_rule: Any, a: int, b: int, cost: float, step: int) -> None:
        xp, a, b = self._context.xp, int(a), int(b)
        size_a, size_b = float(self._sizes[a]), float(self._sizes[b])
        self._update_cluster_row(update_rule, a, b, float(cost), size_a, size_b)
        self._sizes[a] = merged_size = (size_a + size_b) * self._method.size_factor
        self._device_sizes = xp.where(self._cluster_indices == a, merged_size, self._device_sizes)
        creation_steps = xp.where(self._cluster_indices == a, int(step), self._creation_steps)
        self._creation_steps = xp.where(
            self._cluster_indices == b, len(self._sizes), creation_steps
        )

    def _compute_costs(self, cluster: int) -> Array:
        """Return the (n,) costs from `cluster` to every cluster."""
        raise NotImplementedError

    def _update_cluster_row(
        self, update_rule: Any, a: int, b: int, cost: float, size_a: float, size_b: float
    ) -> None:
        """Replace ``cluster_rows[a]`` with the row of the union of the clusters `a` and `b`."""
        raise NotImplementedError


class _CenterMerger(_SequentialMerger):
    def _compute_costs(self, cluster: int) -> Array:
        context = self._context
        divisors = cost_divisor(context.xp)(self._device_sizes, self._method is WARD)
        squared_distances = context.compute_squared_norms(self._rows - self._rows[cluster, :])
        return squared_distances / (divisors + divisors[cluster])

    def _update_cluster_row(
        self, update_rule: Any, a: int, b: int, cost: float, size_a: float, size_b: float
    ) -> None:
        center = update_rule(self._rows[a, :], self._rows[b, :], size_a, size_b)
        self._rows = self._context.set_item(self._rows, (a, ...), center)


def create_center_merge_loop(
    context: ArrayContext, centers: Array, sizes: Array, method: LinkageMethod
) -> MergeLoop:
    """Return the merge loop for (n, d) `centers` and (n,) `sizes`, both of which it may modify."""
    return _CenterMerger(context, centers, sizes, method).bind_merge_loop(merged_center)


class MatrixClusters(_SequentialMerger):
    """`ActiveClusters` that take ownership of an (n, n) cost matrix and of (n,) sizes."""

    max_sequential_clusters = 1

    def find_nearest(self) -> tuple[Array, Array]:
        context, xp, n_clusters = self._context, self._context.xp, len(self._sizes)
        indices = xp.arange(n_clusters, device=context.device)
        minima = [
            find_row_minima(context, self._rows[chunk, :], indices[chunk][:, None] == indices)
            for chunk in context.split_rows(n_clusters, n_clusters)
        ]
        return fetch_minima(context, minima)

    def merge_pairs(self, unmerged: Array, a: Array, b: Array, costs: Array) -> None:
        context, xp, host_sizes = self._context, self._context.xp, self._sizes
        update_cost = self._method.cost_formula(xp)
        to_device = partial(context.transfer, dtype=context.widest_float)
        self._sizes = compute_merged_sizes(host_sizes, unmerged, a, b, self._method)
        # The `cost_ab`, `size_a` and `size_b` arguments of `update_cost`, with one value per pair.
        pair_args = [to_device(x) for x in (costs, host_sizes[a], host_sizes[b])]
        old_sizes, new_sizes = to_device(host_sizes), to_device(self._sizes)
        unmerged, a, b = (context.transfer(x, context.index_dtype) for x in (unmerged, a, b))
        n_old, n_new, n_unmerged = len(host_sizes), len(self._sizes), unmerged.shape[0]
        matrix = xp.empty((n_new, n_new), dtype=context.widest_float, device=context.device)

        def write_rows(row_slice: slice, rows: Array) -> Array:
            """Merge the columns `a` and `b` of `rows`, and store the rows in the new matrix."""
            costs_to_unmerged, costs_to_a, costs_to_b = (
                xp.take(rows, x, axis=1) for x in (unmerged, a, b)
            )
            costs_to_merged = update_cost(
                costs_to_a, costs_to_b, *pair_args, new_sizes[row_slice][:, None]
            )
            new_rows = xp.concat([costs_to_unmerged, costs_to_merged], axis=1)
            return context.set_item(matrix, (row_slice, ...), new_rows)

        for chunk in context.split_rows(n_unmerged, n_old):
            matrix = write_rows(chunk, xp.take(self._rows, unmerged[chunk], axis=0))
        for chunk in context.split_rows(n_new - n_unmerged, n_old):
            pair_rows = (xp.take(self._rows, indices[chunk], axis=0) for indices in (a, b))
            rows = update_cost(*pair_rows, *(x[chunk][:, None] for x in pair_args), old_sizes)
            matrix = write_rows(slice(n_unmerged + chunk.start, n_unmerged + chunk.stop), rows)
        self._rows = matrix

    def create_merge_loop(self) -> MergeLoop:
        return self.bind_merge_loop(self._method.cost_formula)

    def _compute_costs(self, cluster: int) -> Array:
        return self._rows[cluster, :]

    def _update_cluster_row(
        self, update_rule: Any, a: int, b: int, cost: float, size_a: float, size_b: float
    ) -> None:
        context, matrix = self._context, self._rows
        row = update_rule(matrix[a, :], matrix[b, :], cost, size_a, size_b, self._device_sizes)
        is_absorbed = self._creation_steps == len(self._sizes)
        row = context.xp.where(is_absorbed, 0.0, row)
        self._rows = context.set_item(context.set_item(matrix, (a, ...), row), (..., a), row)
