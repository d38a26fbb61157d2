"""Agglomerative clustering on a cost matrix that is updated in place.

Matrix rows never move: ``row_indices[j]`` is the row of active cluster j. After each round of
merges the columns are compacted, so that column j belongs to active cluster j.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext
from xpcluster.formulas.linkage import LinkageMethod
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import UNBOUND, In, Kernel, Out, Scratch, compile_inline
from xpcluster.kernels.jit.simd import SHORT_WIDTH
from xpcluster.kernels.merging import MergeLoop, compute_merged_sizes

#: The estimated work per matrix entry, from which `threads.split_rows` sizes the tasks.
_WORK_PER_ENTRY = 16

#: Set by `Kernel.bind_formulas`, from `formulas.merge_algorithms` and `formulas.linkage`.
merge_algorithm = update_rule = UNBOUND


class MatrixClusters:
    """`ActiveClusters` for an (n, n) cost `matrix`, which is overwritten, and (n,) `sizes`."""

    max_sequential_clusters = 400

    def __init__(
        self, context: ArrayContext, matrix: Array, sizes: Array, method: LinkageMethod
    ) -> None:
        np.fill_diagonal(matrix, np.inf)
        self._matrix, self._sizes, self._method = matrix, sizes, method
        self._row_indices = np.arange(len(sizes))
        self._cached_nearest: tuple[Array, Array] | None = None

    def find_nearest(self) -> tuple[Array, Array]:
        return self._cached_nearest or self._run_row_kernel(
            partial(_find_row_minima, self._matrix, self._row_indices)
        )

    def merge_pairs(self, unmerged: Array, a: Array, b: Array, costs: Array) -> None:
        old_sizes, old_row_indices = self._sizes, self._row_indices
        self._sizes = compute_merged_sizes(old_sizes, unmerged, a, b, self._method)
        self._row_indices = old_row_indices[np.concatenate([unmerged, a])]
        kernel = partial(
            _apply_merge_round.bind_formulas(update_rule=self._method.cost_formula),
            self._matrix,
            self._row_indices,
            old_row_indices[b],
            np.concatenate([unmerged, a, b]),
            np.stack([costs, old_sizes[a], old_sizes[b]]),
            old_sizes,
            self._sizes,
            Scratch(len(old_sizes) + SHORT_WIDTH, np.float64),
        )
        self._cached_nearest = self._run_row_kernel(kernel)

    def create_merge_loop(self) -> MergeLoop:
        creation_steps = np.zeros(len(self._sizes))
        state = _MatrixMergeState(
            self._matrix, self._row_indices, self._sizes, creation_steps, self._method.size_factor
        )
        return lambda merge_algorithm, *args: _run_matrix_merges.bind_formulas(
            merge_algorithm=merge_algorithm, update_rule=self._method.cost_formula
        )(state, *args)

    def _run_row_kernel(self, kernel: Any) -> tuple[Array, Array]:
        """Run ``kernel(nearest_neighbors, costs, start, stop)``, and return both outputs."""
        n_clusters = len(self._sizes)
        outputs = np.empty(n_clusters, np.int64), np.empty(n_clusters)
        threads.run_ranges(
            partial(kernel, *outputs),
            threads.split_rows(n_clusters, _WORK_PER_ENTRY * n_clusters, 1),
        )
        return outputs


class _MatrixMergeState(NamedTuple):
    matrix: Array
    row_indices: Array
    sizes: Array
    #: The merge step that created each cluster; infinite for one that has been merged into another.
    creation_steps: Array
    #: The size of a merged cluster is ``(size_a + size_b) * size_factor``.
    size_factor: float


@compile_inline
def find_row_minimum(row: In, creation_steps: In, max_step: float) -> Any:
    """Return the first index of the minimum of `row`, (n,), and the minimum.

    Ignore entries whose `creation_steps`, (n,), exceed `max_step`. If `creation_steps` is
    empty, consider all entries.
    """
    zeros = simd.make_short_zero_vector(row)
    minima, argmin_vector_starts = simd.full(zeros, np.inf), zeros
    for start in range(0, row.size, simd.get_width(zeros)):
        values = simd.load(row, start, zeros)
        if creation_steps.size:
            values = simd.where(simd.load(creation_steps, start, zeros) > max_step, np.inf, values)
        if start + simd.get_width(zeros) > row.size:
            values = simd.where(simd.get_lane_indices(zeros) < row.size - start, values, np.inf)
        argmin_vector_starts = simd.where(values < minima, start, argmin_vector_starts)
        minima = simd.minimum(values, minima)
    minimum = simd.reduce_min(minima)
    indices = simd.where(
        minima == minimum, argmin_vector_starts + simd.get_lane_indices(zeros), np.inf
    )
    return np.int64(simd.reduce_min(indices)), minimum


@compile_inline
def _merge_cost_rows(
    row_a: Out, row_b: In, cost_ab: float, size_a: float, size_b: float, sizes: In, update_rule: Any
) -> None:
    """Overwrite `row_a` with the Lance-Williams costs of the union of clusters a and b."""
    zeros = simd.make_short_zero_vector(row_a)
    for start in range(0, row_a.size, simd.get_width(zeros)):
        costs_a, costs_b = simd.load(row_a, start, zeros), simd.load(row_b, start, zeros)
        simd.store(
            row_a,
            start,
            update_rule(costs_a, costs_b, cost_ab, size_a, size_b, simd.load(sizes, start, zeros)),
        )


@Kernel
def _find_row_minima(
    matrix: In, row_indices: In, nearest_neighbors: Out, costs: Out, start: int, stop: int
) -> None:
    for cluster in range(start, stop):
        # ``costs[:0]`` is an empty `creation_steps`, so that no entry is ignored.
        nearest_neighbors[cluster], costs[cluster] = find_row_minimum(
            matrix[row_indices[cluster], : row_indices.size], costs[:0], 0.0
        )


@Kernel
def _apply_merge_round(
    matrix: Out,
    row_indices: In,
    row_indices_b: In,
    old_columns: In,
    pair_costs_and_sizes: In,
    old_sizes: In,
    new_sizes: In,
    gathered_row: Out,
    nearest_neighbors: Out,
    costs: Out,
    start: int,
    stop: int,
) -> None:
    """Apply a round of merges of pairs (a, b) to the rows, and find each row's new minimum.

    `row_indices` holds each new cluster's matrix row, and `row_indices_b` the row of each b.
    `old_columns` lists the old indices of the unmerged clusters, then of each a, then of each b.
    `pair_costs_and_sizes`, (3, n_pairs), holds each pair's cost, the size of a and the size of b.
    """
    n_new_clusters, n_old_clusters, zeros = (
        row_indices.size,
        old_columns.size,
        simd.make_short_zero_vector(matrix),
    )
    n_unmerged = 2 * n_new_clusters - n_old_clusters
    for cluster in range(start, stop):
        row, pair = matrix[row_indices[cluster], :n_old_clusters], cluster - n_unmerged
        if pair >= 0:
            row_b = matrix[row_indices_b[pair], :n_old_clusters]
            _merge_cost_rows(
                row,
                row_b,
                pair_costs_and_sizes[0, pair],
                pair_costs_and_sizes[1, pair],
                pair_costs_and_sizes[2, pair],
                old_sizes,
                update_rule,
            )
        for column in range(np.uint64(n_unmerged), np.uint64(n_old_clusters)):
            gathered_row[column] = row[np.uint64(old_columns[column])]
        # Compacting in place is safe, because old_columns[column] >= column.
        for column in range(np.uint64(n_unmerged)):
            row[column] = row[np.uint64(old_columns[column])]
        for first_pair in range(0, n_new_clusters - n_unmerged, simd.get_width(zeros)):
            merged_costs = update_rule(
                simd.load_unchecked(gathered_row, n_unmerged + first_pair, zeros),
                simd.load_unchecked(gathered_row, n_new_clusters + first_pair, zeros),
                simd.load(pair_costs_and_sizes[0], first_pair, zeros),
                simd.load(pair_costs_and_sizes[1], first_pair, zeros),
                simd.load(pair_costs_and_sizes[2], first_pair, zeros),
                new_sizes[cluster],
            )
            simd.store(row[:n_new_clusters], n_unmerged + first_pair, merged_costs)
        row[cluster] = np.inf
        nearest_neighbors[cluster], costs[cluster] = find_row_minimum(
            row[:n_new_clusters], costs[:0], 0.0
        )


@compile_inline
def _find_nearest_cluster(state: Any, cluster: int) -> Any:
    """Return the nearest cluster created no later than `cluster`, and the cost between the two."""
    row = state.matrix[state.row_indices[cluster], : state.row_indices.size]
    return find_row_minimum(row, state.creation_steps, state.creation_steps[cluster])


@compile_inline
def _merge_clusters(state: Any, update_rule: Any, a: int, b: int, cost: float, step: int) -> None:
    """Merge cluster `b` into `a`, and update the row and the column of `a`."""
    matrix, row_indices, sizes = state.matrix, state.row_indices, state.sizes
    row = matrix[row_indices[a], : row_indices.size]
    _merge_cost_rows(
        row,
        matrix[row_indices[b], : row_indices.size],
        cost,
        sizes[a],
        sizes[b],
        sizes,
        update_rule,
    )
    sizes[a] = (sizes[a] + sizes[b]) * state.size_factor
    state.creation_steps[a], state.creation_steps[b] = step, np.inf
    row[a] = np.inf
    for cluster in range(np.uint64(row_indices.size)):
        if state.creation_steps[cluster] < np.inf:
            matrix[np.uint64(row_indices[cluster]), np.uint64(a)] = row[cluster]


@Kernel
def _run_matrix_merges(
    state: Any,
    loop_state: Out,
    neighbor_costs: Out,
    merged_pairs: Out,
    merge_costs: Out,
    start: int,
    stop: int,
) -> None:
    merge_algorithm(
        state,
        _find_nearest_cluster,
        _merge_clusters,
        update_rule,
        loop_state,
        neighbor_costs,
        merged_pairs,
        merge_costs,
        start,
        stop,
    )
