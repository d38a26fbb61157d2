"""Find each row's nearest neighbor in another component, from a precomputed distance matrix.

`kernels.merging.NeighborSearch` defines components and costs.
"""

from functools import partial

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.condensed import get_condensed_index
from xpcluster.kernels.cpu.matrix import find_row_minimum
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import In, Kernel, Out

#: The estimated work per matrix entry, from which `threads.split_rows` sizes the tasks.
_WORK_PER_ENTRY = 8


class PrecomputedSearch:
    """A `NeighborSearch` on a square or condensed `matrix` of the distances among n rows.

    A search reads the upper triangle once, sequentially, and uses entry (i, j) for both i and j.
    """

    #: This search does not permute the rows.
    order = None

    def __init__(self, matrix: Array, n: int) -> None:
        row_indices = np.arange(n)
        #: Entry (i, j) of the upper triangle is ``_entries[_row_offsets[i] + j]``.
        self._row_offsets = (
            row_indices * n if matrix.ndim == 2 else get_condensed_index(row_indices, 0, n)
        )
        self._entries = np.ascontiguousarray(matrix).reshape(-1)

    def find_nearest(
        self, rows: Array, component_ids: Array, cost_divisors: Array, upper_bounds: Array
    ) -> tuple[Array, Array]:
        """Return the nearest row in another component, and its distance, for each of `rows`.

        `cost_divisors` is ignored: only single linkage calls this, with equal divisors.
        `upper_bounds` is ignored, because no bound can avoid reading an entry.
        """
        n = len(component_ids)
        kernel = partial(
            _search_upper_triangle,
            self._entries,
            self._row_offsets,
            component_ids.astype(np.float64),
        )

        def search_range(start: int, stop: int) -> Array:
            # The rows of `buffers` are the kernel's `nearest_neighbors`, `costs` and `masked_row`.
            buffers = np.full((3, n + simd.SHORT_WIDTH), np.inf)
            kernel(*buffers, start, stop)
            return buffers[:2, rows]

        range_results = np.stack(
            threads.run_ranges(search_range, threads.split_rows(n, _WORK_PER_ENTRY * n // 2, 1))
        )
        # `range_results` is (n_ranges, 2, len(rows)). Select each row's lowest-cost range.
        nearest_neighbors, costs = range_results[
            range_results[:, 1].argmin(axis=0), :, np.arange(len(rows))
        ].T
        return nearest_neighbors.astype(np.int64), costs.clip(min=0)


@Kernel
def _search_upper_triangle(
    entries: In,
    row_offsets: In,
    component_ids: In,
    nearest_neighbors: Out,
    costs: Out,
    masked_row: Out,
    start: int,
    stop: int,
) -> None:
    zeros, n = simd.make_short_zero_vector(costs), component_ids.size
    for row in range(start, min(stop, n - 1)):
        for column in range(row + 1, n, simd.get_width(zeros)):
            distances = simd.load(entries, row_offsets[row] + column, zeros)
            distances = simd.where(
                simd.load(component_ids, column, zeros) == component_ids[row], np.inf, distances
            )
            simd.store_unchecked(masked_row, column, distances)
            old_costs = simd.load_unchecked(costs, column, zeros)
            if simd.mask_to_bits(distances < old_costs):
                old_neighbors = simd.load_unchecked(nearest_neighbors, column, zeros)
                simd.store_unchecked(
                    nearest_neighbors, column, simd.where(distances < old_costs, row, old_neighbors)
                )
                simd.store_unchecked(costs, column, simd.minimum(distances, old_costs))
        offset, min_cost = find_row_minimum(masked_row[row + 1 : n], masked_row[:0], 0.0)
        if min_cost < costs[row]:
            nearest_neighbors[row], costs[row] = row + 1 + offset, min_cost
