"""Device functions that load rows into registers and compute their distances to centers."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from cupyx import jit

from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    compile_for_cuda,
    device_rawkernel,
    get_thread_index,
)
from xpcluster.kernels.cuda.planning import KernelSpec


@device_rawkernel
def load_parameters(parameters: Any, n_values: Any, shared: Any) -> Any:
    """Copy the first `n_values` parameters to `shared`, and return a pointer past them."""
    for index in range(get_thread_index(), n_values, THREADS_PER_BLOCK):
        shared[index] = parameters[index]
    jit.syncthreads()
    return shared + n_values


class RowFunctions(NamedTuple):
    load_row: Any
    compute_distance: Any
    find_two_nearest: Any
    compute_weighted_offsets: Any


@cache
def build_row_functions(spec: KernelSpec) -> RowFunctions:
    """Return the device functions for `spec`. `row_values` and `center` point to one row each."""
    float_type, n_features = spec.float_type, spec.n_features
    compute_term, max_float = compile_for_cuda(spec.term), np.finfo(float_type).max

    @device_rawkernel
    def load_row(data: Any, weights: Any, row: Any, stop: Any, row_values: Any) -> Any:
        """Load `row` into `row_values` and return its weight.

        If ``row >= stop``, load the row ``stop - 1`` instead, and return 0.
        """
        clamped_row = min(row, stop - 1)
        for feature in jit.range(n_features, unroll=True):
            row_values[feature] = float_type(data[clamped_row * n_features + feature])
        weight = weights[clamped_row] if weights.size > 0 else float_type(1)
        return weight if row < stop else float_type(0)

    @device_rawkernel
    def compute_distance(row_values: Any, center: Any) -> Any:
        total = compute_term(row_values[0], center[0])
        for feature in jit.range(1, n_features, unroll=True):
            total += compute_term(row_values[feature], center[feature])
        return total

    @device_rawkernel
    def find_two_nearest(row_values: Any, centers: Any, k: Any) -> Any:
        """Return the nearest center, the distance to it, and the distance to the second nearest."""
        label = 0
        min_distance = compute_distance(row_values, centers)
        second_distance = max_float if k > 1 else min_distance
        for center in range(1, k):
            distance = compute_distance(row_values, centers + center * n_features)
            label = center if distance < min_distance else label
            second_distance = min(max(distance, min_distance), second_distance)
            min_distance = min(distance, min_distance)
        return label, min_distance, second_distance

    @device_rawkernel
    def compute_weighted_offsets(row_values: Any, weight: Any, anchor: Any, out: Any) -> None:
        """Fill `out` with ``weight * (row - anchor)``, followed by `weight`."""
        for feature in jit.range(n_features, unroll=True):
            out[feature] = weight * (row_values[feature] - anchor[feature])
        out[n_features] = weight

    return RowFunctions(load_row, compute_distance, find_two_nearest, compute_weighted_offsets)
