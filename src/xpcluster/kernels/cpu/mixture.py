"""Gaussian mixture statistics, computed per batch without storing the responsibilities.

`formulas.density` defines the negative log density and the relative density.
A batch is `WIDTH` transposed rows, one per SIMD lane: see `batches`.
`factors` is (k, n_factor_rows, n_features), and ``factors[j]`` whitens the offsets from center j.
Each factor is upper triangular or, for a diagonal covariance, one row that holds the diagonal.
"""

from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas import density
from xpcluster.kernels.contracts import MixtureComponents, MixtureStats, RowBlock
from xpcluster.kernels.cpu.batches import (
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

_neg_log_density = compile_for_simd(density.neg_log_density)
_relative_density = compile_for_simd(density.relative_density)
_log_density = compile_for_simd(density.log_density)


def compute_mixture_stats(block: RowBlock, components: MixtureComponents) -> MixtureStats:
    """Return the sufficient statistics and the log-likelihood of one E-step."""
    k, n_factor_rows, n_features = components.factors.shape
    inputs = block.data, get_kernel_weights(block)
    kernel = partial(
        _compute_mixture_stats, *inputs, *components, make_batch_scratch(block, k + n_features)
    )
    sums = threads.sum_ranges(
        kernel, (k, n_factor_rows + 2, n_features + 1), _split_rows(block, components)
    )
    moments = sums[:, 2:, :-1]
    if not components.is_diagonal:
        moments = moments + moments.mT * (1 - np.eye(n_features))
    return MixtureStats(sums[:, 0, -1], sums[:, 0, :-1], moments, sums[0, 1, 0])


def predict_components(block: RowBlock, components: MixtureComponents) -> tuple[Array, Array]:
    """Return each row's most probable component and log mixture density, both (n_rows,)."""
    return _score_rows(block, components, n_responsibilities=0)[:2]


def compute_responsibilities(block: RowBlock, components: MixtureComponents) -> Array:
    """Return the (n_rows, k) posterior probabilities of the components."""
    return _score_rows(block, components, n_responsibilities=len(components.log_constants))[2]


def _score_rows(
    block: RowBlock, components: MixtureComponents, n_responsibilities: int
) -> tuple[Array, Array, Array]:
    """Return each row's label, log density and first `n_responsibilities` responsibilities."""
    n_rows, (k, n_features) = len(block.data), components.centers.shape
    outputs = np.empty(n_rows, np.int32), np.empty(n_rows), np.empty((n_rows, n_responsibilities))
    scratch = make_batch_scratch(block, k + n_features)
    kernel = partial(_compute_mixture_scores, block.data, *components, *outputs, scratch)
    threads.run_ranges(kernel, _split_rows(block, components))
    return outputs


def _split_rows(block: RowBlock, components: MixtureComponents) -> list[tuple[int, int]]:
    k, n_factor_rows, _ = components.factors.shape
    return split_block(block, 2 * k * (n_factor_rows + 8))


@compile_inline
def _subtract_center(batch: In, centers: In, component: int, offsets: Out) -> None:
    for feature in range(batch.shape[0]):
        simd.store_row(
            offsets, feature, simd.load_row(batch, feature) - centers[component, feature]
        )


@compile_inline
def _compute_relative_densities(
    batch: In, centers: In, factors: In, log_constants: In, offsets: Out, buffer: Out
) -> Any:
    """Fill ``buffer[:k]`` with the relative densities.

    Return each row's label, minimum negative log density and sum of relative densities.
    """
    label = density_sum = zeros = simd.full(batch, 0)
    min_neg_log_density, n_features = simd.full(batch, np.inf), batch.shape[0]
    for component in range(centers.shape[0]):
        _subtract_center(batch, centers, component, offsets)
        squared_norm, factor = zeros, factors[component]
        for j in range(n_features):
            if factor.shape[0] == 1:
                whitened = simd.load_row(offsets, j) * factor[0, j]
            else:
                whitened = zeros
                for i in range(j + 1):
                    whitened += simd.load_row(offsets, i) * factor[i, j]
            squared_norm += whitened * whitened
        neg_log_density = _neg_log_density(
            squared_norm, log_constants[component], np.finfo(batch.dtype).max
        )
        simd.store_row(buffer, component, neg_log_density)
        label = simd.where(neg_log_density < min_neg_log_density, component, label)
        min_neg_log_density = simd.minimum(neg_log_density, min_neg_log_density)
    for component in range(centers.shape[0]):
        relative_density = _relative_density(min_neg_log_density, simd.load_row(buffer, component))
        simd.store_row(buffer, component, relative_density)
        density_sum += relative_density
    return label, min_neg_log_density, density_sum


@Kernel
def _compute_mixture_stats(
    data: In,
    weights: In,
    centers: In,
    factors: In,
    log_constants: In,
    scratch: Out,
    sums: Out,
    start: int,
    stop: int,
) -> None:
    """Add rows ``start:stop`` to the (k, n_factor_rows + 2, n_features + 1) `sums`.

    ``sums[:, 0]`` holds the first moments followed by the mass, and ``sums[0, 1, 0]`` the
    log-likelihood. ``sums[:, 2:]`` holds the lower triangle, or diagonal, of the second moments.
    """
    k, n_features = centers.shape
    batch, buffer = split_scratch(data, scratch)
    offsets = buffer[k:]
    for first_row in range(start, stop, WIDTH):
        load_batch(data, first_row, batch)
        _, min_neg_log_density, density_sum = _compute_relative_densities(
            batch, centers, factors, log_constants, offsets, buffer
        )
        weight = load_weights(weights, first_row, data.shape[0])
        sums[0, 1, 0] += simd.dot(weight, _log_density(min_neg_log_density, density_sum))
        weight_over_density_sum = weight / density_sum
        for component in range(k):
            weighted_responsibility = simd.load_row(buffer, component) * weight_over_density_sum
            component_sums = sums[component]
            if not simd.mask_to_bits(weighted_responsibility > 0):
                continue
            _subtract_center(batch, centers, component, offsets)
            component_sums[0, n_features] += simd.reduce_sum(weighted_responsibility)
            for i in range(n_features):
                weighted_offset = weighted_responsibility * simd.load_row(offsets, i)
                component_sums[0, i] += simd.reduce_sum(weighted_offset)
                if factors.shape[1] == 1:
                    component_sums[2, i] += simd.dot(weighted_offset, simd.load_row(offsets, i))
                else:
                    for j in range(i + 1):
                        component_sums[i + 2, j] += simd.dot(
                            weighted_offset, simd.load_row(offsets, j)
                        )


@Kernel
def _compute_mixture_scores(
    data: In,
    centers: In,
    factors: In,
    log_constants: In,
    labels: Out,
    log_densities: Out,
    responsibilities: Out,
    scratch: Out,
    start: int,
    stop: int,
) -> None:
    batch, buffer = split_scratch(data, scratch)
    for first_row in range(start, stop, WIDTH):
        load_batch(data, first_row, batch)
        label, min_neg_log_density, density_sum = _compute_relative_densities(
            batch, centers, factors, log_constants, buffer[log_constants.size :], buffer
        )
        simd.store(labels, first_row, label)
        simd.store(log_densities, first_row, _log_density(min_neg_log_density, density_sum))
        for component in range(responsibilities.shape[1]):
            simd.store_row(buffer, component, simd.load_row(buffer, component) / density_sum)
        store_batch(buffer, first_row, responsibilities)
