"""Fuzzy c-means statistics, computed per batch without storing the membership matrix.

A batch is `WIDTH` transposed rows, one per SIMD lane: see `batches`.
`formulas.membership` defines the distance ratio, the affinity and the normalizer.
"""

from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas import membership
from xpcluster.formulas.metrics import squared_difference
from xpcluster.kernels.contracts import FuzzyStats, RowBlock
from xpcluster.kernels.cpu.batches import (
    compute_center_distance,
    get_kernel_weights,
    load_batch,
    load_weights,
    make_batch_scratch,
    split_block,
    split_scratch,
    store_batch,
)
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import In, Kernel, Out, compile_for_simd, compile_inline
from xpcluster.kernels.jit.simd import WIDTH

#: The work per row and center, relative to a Lloyd step.
_WORK_PER_CENTER = 4
#: After this many batches, the partial sums are added to the float64 sums, to limit rounding error.
_BATCHES_PER_FLUSH = 64

_squared_difference = compile_for_simd(squared_difference)
_distance_ratio = compile_for_simd(membership.distance_ratio)
_affinity = compile_for_simd(membership.affinity)
_normalizer = compile_for_simd(membership.normalizer)


def compute_fuzzy_stats(block: RowBlock, centers: Array, m: float) -> FuzzyStats:
    """Return one iteration's statistics for the (k, n_features) `centers` and fuzzifier `m`."""
    k, n_features = centers.shape
    n_partial_sum_vectors = -(-k * (n_features + 1) * simd.N_PARTIAL_SUMS // WIDTH)
    scratch = make_batch_scratch(block, k + n_partial_sum_vectors)
    kernel = partial(
        _compute_fuzzy_stats, block.data, get_kernel_weights(block), centers, float(m), scratch
    )
    sums = threads.sum_ranges(
        kernel, (k + 1, n_features + 1), split_block(block, _WORK_PER_CENTER * k)
    )
    return FuzzyStats(sums[:-1], sums[-1, 0], sums[-1, 1])


def compute_memberships(block: RowBlock, centers: Array, m: float) -> Array:
    """Return the (n_rows, k) memberships for the (k, n_features) `centers` and fuzzifier `m`."""
    out = np.empty((len(block.data), len(centers)), block.dtype)
    scratch = make_batch_scratch(block, len(centers))
    kernel = partial(_compute_memberships, block.data, centers, float(m), out, scratch)
    threads.run_ranges(kernel, split_block(block, _WORK_PER_CENTER * len(centers)))
    return out


@compile_inline
def _compute_batch_distances(batch: In, centers: In, buffer: Out) -> Any:
    """Fill ``buffer[:k]`` with the squared distances, and return each row's minimum."""
    min_distance = simd.full(batch, np.inf)
    for cluster in range(centers.shape[0]):
        distance = compute_center_distance(batch, centers, cluster, _squared_difference)
        simd.store_row(buffer, cluster, distance)
        min_distance = simd.minimum(distance, min_distance)
    return min_distance


@compile_inline
def _flush_partial_sums(partial_sums: Out, sums: Out) -> None:
    """Add `partial_sums`, which have the block's dtype, to the float64 `sums`, and zero them."""
    for cluster in range(sums.shape[0] - 1):
        for column in range(sums.shape[1]):
            flat_index, total = cluster * sums.shape[1] + column, 0.0
            for lane in range(simd.N_PARTIAL_SUMS):
                total += partial_sums[np.uint64(flat_index), lane]
                partial_sums[np.uint64(flat_index), lane] = 0
            sums[cluster, column] += total


@Kernel
def _compute_fuzzy_stats(
    data: In, weights: In, centers: In, m: float, scratch: Out, sums: Out, start: int, stop: int
) -> None:
    """Add rows ``start:stop`` to the (k + 1, n_features + 1) `sums`.

    For j < k, ``sums[j]`` holds the sums of ``weight * u**m * (row - centers[j])`` and of
    ``weight * u**m``, where u is a row's membership in cluster j. ``sums[k, 0]`` holds the
    objective, and ``sums[k, 1]`` the sum of ``weight * u**2`` over all clusters.
    """
    k, n_features = centers.shape
    batch, buffer = split_scratch(data, scratch)
    buffer[k:] = 0
    partial_sums = buffer[k:].reshape(-1, simd.N_PARTIAL_SUMS)
    affinity_exponent = 1 / (m - 1)
    for first_row in range(start, stop, WIDTH):
        load_batch(data, first_row, batch)
        min_distance = _compute_batch_distances(batch, centers, buffer)
        affinity_sum = squared_affinity_sum = simd.full(batch, 0)
        for cluster in range(k):
            distance_ratio = _distance_ratio(min_distance, simd.load_row(buffer, cluster))
            affinity = _affinity(distance_ratio, affinity_exponent)
            affinity_sum += affinity
            squared_affinity_sum += affinity * affinity
            simd.store_row(buffer, cluster, affinity * distance_ratio)
        weight = load_weights(weights, first_row, data.shape[0])
        weighted_normalizer = weight * _normalizer(affinity_sum, m)
        sums[k, 0] += simd.reduce_sum(min_distance * affinity_sum * weighted_normalizer)
        sums[k, 1] += simd.reduce_sum(weight * squared_affinity_sum / (affinity_sum * affinity_sum))
        for cluster in range(k):
            weighted_u_pow_m = simd.load_row(buffer, cluster) * weighted_normalizer
            flat_index = cluster * (n_features + 1)
            for feature in range(n_features):
                offset = simd.load_row(batch, feature) - centers[cluster, feature]
                simd.add_product(partial_sums, flat_index + feature, weighted_u_pow_m, offset)
            simd.add_product(partial_sums, flat_index + n_features, weighted_u_pow_m, 1)
        if (first_row + WIDTH) % (_BATCHES_PER_FLUSH * WIDTH) == 0 or first_row + WIDTH >= stop:
            _flush_partial_sums(partial_sums, sums)


@Kernel
def _compute_memberships(
    data: In, centers: In, m: float, out: Out, scratch: Out, start: int, stop: int
) -> None:
    k = centers.shape[0]
    batch, buffer = split_scratch(data, scratch)
    for first_row in range(start, stop, WIDTH):
        load_batch(data, first_row, batch)
        min_distance = _compute_batch_distances(batch, centers, buffer)
        affinity_sum = simd.full(batch, 0)
        for cluster in range(k):
            affinity = _affinity(
                _distance_ratio(min_distance, simd.load_row(buffer, cluster)), 1 / (m - 1)
            )
            affinity_sum += affinity
            simd.store_row(buffer, cluster, affinity)
        for cluster in range(k):
            simd.store_row(buffer, cluster, simd.load_row(buffer, cluster) / affinity_sum)
        store_batch(buffer, first_row, out)
