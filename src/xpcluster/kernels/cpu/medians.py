"""Weighted medians per cluster and feature."""

from functools import partial

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.kernels.contracts import RowBlock
from xpcluster.kernels.cpu.batches import get_kernel_weights
from xpcluster.kernels.jit import threads
from xpcluster.kernels.jit.compiler import In, Kernel, Out, Scratch

#: The estimated work per value, from which `threads.split_rows` sizes the tasks.
_WORK_PER_VALUE = 64


def find_median_bounds(block: RowBlock, sort_order: Array, labels: Array, masses: Array) -> Array:
    """Return the (2, k, n_features) lower and upper weighted medians.

    `masses`, (k,), is each cluster's total weight. The lower median is the first value at which a
    cluster's cumulative weight is >= mass / 2, and the upper median is the first value at which
    that weight is > mass / 2. `sort_order` is the (n_features, n_rows) argsort of each feature, and
    `labels` has shape (n_rows,).
    """
    (n_rows, n_features), k = block.data.shape, len(masses)
    out = np.zeros((2, k, n_features))
    inputs = block.data, get_kernel_weights(block), sort_order, labels
    kernel = partial(_find_median_bounds, *inputs, masses / 2, Scratch(k, np.float64), out)
    threads.run_ranges(kernel, threads.split_rows(n_features, _WORK_PER_VALUE * n_rows, 1))
    return out


@Kernel
def _find_median_bounds(
    data: In,
    weights: In,
    sort_order: In,
    labels: In,
    half_masses: In,
    cumulative_masses: Out,
    out: Out,
    start: int,
    stop: int,
) -> None:
    for feature in range(start, stop):
        cumulative_masses[:] = 0
        for row in sort_order[feature]:
            label = np.uint64(labels[np.uint64(row)])
            previous_mass, half_mass = cumulative_masses[label], half_masses[label]
            cumulative_masses[label] += weights[np.uint64(row)] if weights.size else 1.0
            if previous_mass <= half_mass <= cumulative_masses[label]:
                if previous_mass < half_mass:
                    out[0, label, feature] = data[row, feature]
                if half_mass < cumulative_masses[label]:
                    out[1, label, feature] = data[row, feature]
