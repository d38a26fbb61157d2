"""The weighted mean of each color cell: a run of sorted colors whose keys share a prefix."""

from functools import partial

import numpy as np

from xpcluster.arrays.context import HOST, Array
from xpcluster.kernels.contracts import ColorCells, RowBlock
from xpcluster.kernels.jit import threads
from xpcluster.kernels.jit.compiler import In, Kernel, Out
from xpcluster.kernels.portable.summary import find_cell_starts

#: The estimated work per row, from which `threads.split_rows` sizes the tasks.
_WORK_PER_ROW = 64


def merge_color_cells(block: RowBlock, keys: Array, max_cell_boundaries: int) -> ColorCells:
    """Return at most ``max_cell_boundaries + 1`` cells for the sorted (n_rows,) color `keys`."""
    cell_starts = find_cell_starts(HOST, keys, max_cell_boundaries)
    n_cells, cell_boundaries = len(cell_starts), np.append(cell_starts, len(keys)).astype(np.uint64)
    cells = ColorCells(
        keys[cell_starts], np.empty((n_cells, block.data.shape[1])), np.empty(n_cells)
    )
    threads.run_ranges(
        partial(
            _average_cells, block.data, block.weights, cell_boundaries, cells.means, cells.masses
        ),
        threads.split_rows(n_cells, _WORK_PER_ROW * len(keys) // n_cells, 1),
    )
    return cells


@Kernel
def _average_cells(
    data: In, weights: In, cell_boundaries: In, means: Out, masses: Out, start: int, stop: int
) -> None:
    for cell in range(start, stop):
        for feature in range(data.shape[1]):
            weighted_sum = mass = 0.0
            for row in range(cell_boundaries[cell], cell_boundaries[cell + 1]):
                weighted_sum += np.float64(weights[row]) * data[row, feature]
                mass += weights[row]
            means[cell, feature], masses[cell] = weighted_sum / mass, mass
