"""Statistics of a Gaussian mixture. `formulas.density` defines the terms."""

from collections.abc import Iterator

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext, to_numpy
from xpcluster.formulas import density
from xpcluster.kernels.contracts import MixtureComponents, MixtureStats, RowBlock
from xpcluster.kernels.portable.tiles import iterate_chunks


def compute_mixture_stats(block: RowBlock, components: MixtureComponents) -> MixtureStats:
    """Run the E-step, and return the sums that the M-step needs."""
    context, xp = block.context, block.context.xp
    k, _, n_features = components.factors.shape
    components = _transfer_components(block, components)
    sums = log_likelihood = 0.0
    for chunk in iterate_chunks(block, k):
        min_neg_log_densities, relative_densities = _compute_relative_densities(
            context, _compute_neg_log_densities(context, chunk.rows, components)
        )
        density_sums = xp.sum(relative_densities, axis=0)
        sums += _sum_moments(
            context, relative_densities * (chunk.weights / density_sums), chunk.rows, components
        )
        log_likelihood += xp.sum(
            chunk.weights * density.log_density(xp)(min_neg_log_densities, density_sums)
        )
    packed = xp.concat([xp.reshape(array, (-1,)) for array in (sums, log_likelihood)])
    host_packed = to_numpy(packed).astype(np.float64)
    component_sums = host_packed[:-1].reshape(k, -1)
    moments = component_sums[:, n_features + 1 :].reshape(components.factors.shape)
    return MixtureStats(
        component_sums[:, 0], component_sums[:, 1 : n_features + 1], moments, host_packed[-1]
    )


def predict_components(block: RowBlock, components: MixtureComponents) -> tuple[Array, Array]:
    """Return each row's most probable component and the mixture's log density, each (n,)."""
    context, xp, k = block.context, block.context.xp, len(components.log_constants)
    components = _transfer_components(block, components)
    labels, log_densities = [], []
    for chunk in iterate_chunks(block, k):
        neg_log_densities = _compute_neg_log_densities(context, chunk.rows, components)
        min_neg_log_densities, relative_densities = _compute_relative_densities(
            context, neg_log_densities
        )
        labels.append(xp.astype(xp.argmin(neg_log_densities, axis=0), xp.int32))
        log_densities.append(
            density.log_density(xp)(min_neg_log_densities, xp.sum(relative_densities, axis=0))
        )
    return xp.concat(labels), xp.concat(log_densities)


def compute_responsibilities(block: RowBlock, components: MixtureComponents) -> Array:
    """Return the (n, k) posterior probabilities of the components."""
    context, xp, k = block.context, block.context.xp, len(components.log_constants)
    components = _transfer_components(block, components)
    responsibilities = []
    for chunk in iterate_chunks(block, k):
        _, relative_densities = _compute_relative_densities(
            context, _compute_neg_log_densities(context, chunk.rows, components)
        )
        responsibilities.append((relative_densities / xp.sum(relative_densities, axis=0)).T)
    return xp.concat(responsibilities)


def _transfer_components(block: RowBlock, components: MixtureComponents) -> MixtureComponents:
    return MixtureComponents(*(block.context.transfer(array, block.dtype) for array in components))


def _iterate_offsets(
    context: ArrayContext, rows: Array, centers: Array
) -> Iterator[tuple[slice, Array]]:
    """Yield slices of `centers`, each with its (slice length, d, n) values of ``row - center``."""
    transposed_rows = context.make_contiguous(rows.T)
    for center_slice in context.split_rows(centers.shape[0], max(rows.shape[0], 1) * rows.shape[1]):
        yield center_slice, transposed_rows - centers[center_slice, :, None]


@np.errstate(over="ignore", invalid="ignore")
def _compute_neg_log_densities(
    context: ArrayContext, rows: Array, components: MixtureComponents
) -> Array:
    """Return ``-log(proportion * density)`` for each component and row, as (k, n)."""
    xp, squared_distances = context.xp, []
    with context.use_exact_matmul():
        for center_slice, offsets in _iterate_offsets(context, rows, components.centers):
            factors = components.factors[center_slice, ...].mT
            whitened = factors * offsets if components.is_diagonal else factors @ offsets
            squared_distances.append(xp.sum(whitened * whitened, axis=1))
    max_float = float(xp.finfo(rows.dtype).max)
    return density.neg_log_density(xp)(
        xp.concat(squared_distances), components.log_constants[:, None], max_float
    )


def _compute_relative_densities(
    context: ArrayContext, neg_log_densities: Array
) -> tuple[Array, Array]:
    """Return the (n,) minima of (k, n) `neg_log_densities`, and the (k, n) relative densities."""
    min_neg_log_densities = context.xp.min(neg_log_densities, axis=0)
    return min_neg_log_densities, density.relative_density(context.xp)(
        min_neg_log_densities, neg_log_densities
    )


def _sum_moments(
    context: ArrayContext, weights: Array, rows: Array, components: MixtureComponents
) -> Array:
    """Return a row per component: its mass, first moments and flattened second moments.

    `weights` is (k, n): each row's weight times its responsibility.
    """
    xp, moments = context.xp, []
    with context.use_exact_matmul():
        for center_slice, offsets in _iterate_offsets(context, rows, components.centers):
            weighted_offsets = offsets * weights[center_slice, None, :]
            second_moments = (
                xp.sum(weighted_offsets * offsets, axis=2)
                if components.is_diagonal
                else weighted_offsets @ offsets.mT
            )
            flat_second_moments = xp.reshape(second_moments, (second_moments.shape[0], -1))
            moments.append(
                xp.concat([xp.sum(weighted_offsets, axis=2), flat_second_moments], axis=1)
            )
    return xp.concat([xp.sum(weights, axis=1, keepdims=True), xp.concat(moments)], axis=1)
