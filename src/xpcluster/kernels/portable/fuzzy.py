"""Statistics of a fuzzy partition. `formulas.membership` defines the terms."""

from xpcluster.arrays.context import Array, ArrayContext
from xpcluster.formulas import membership
from xpcluster.kernels.contracts import FuzzyStats, RowBlock
from xpcluster.kernels.portable.distances import compute_distance_tile, iterate_offsets
from xpcluster.kernels.portable.tiles import iterate_chunks


def compute_memberships(block: RowBlock, centers: Array, m: float) -> Array:
    """Return the (n, k) memberships for (k, d) `centers` and the fuzzifier `m`."""
    centers = block.context.transfer(centers, block.dtype)
    xp = block.context.xp
    memberships = []
    for chunk in iterate_chunks(block, centers.shape[0]):
        _, _, affinities = _compute_affinities(block, chunk.rows, centers, m)
        memberships.append((affinities / xp.sum(affinities, axis=0)).T)
    return xp.concat(memberships)


def compute_fuzzy_stats(block: RowBlock, centers: Array, m: float) -> FuzzyStats:
    """Return the sums for one fuzzy c-means step from (k, d) `centers`."""
    centers = block.context.transfer(centers, block.dtype)
    context, xp = block.context, block.context.xp
    k, n_features = centers.shape
    sums = xp.zeros((k, n_features + 1), dtype=context.widest_float, device=context.device)
    objective = squared_membership_sum = moments = 0.0
    for chunk in iterate_chunks(block, k):
        min_distances, distance_ratios, affinities = _compute_affinities(
            block, chunk.rows, centers, m
        )
        affinity_sums = xp.sum(affinities, axis=0)
        weighted_normalizers = chunk.weights * membership.normalizer(xp)(affinity_sums, m)
        # The ``w`` of `FuzzyStats`: weight * membership ** m.
        center_weights = affinities * distance_ratios * weighted_normalizers
        sums += _sum_offsets(context, center_weights, chunk.rows, centers)
        if block.norm_factors is not None:
            moments += _sum_outer_products(context, center_weights, chunk.rows, centers)
        row_squared_membership_sums = xp.sum(affinities * affinities, axis=0) / (
            affinity_sums * affinity_sums
        )
        objective += xp.sum(
            min_distances * affinity_sums * weighted_normalizers, dtype=context.widest_float
        )
        squared_membership_sum += xp.sum(
            chunk.weights * row_squared_membership_sums, dtype=context.widest_float
        )
    device_stats = (
        sums,
        objective,
        squared_membership_sum,
        *([] if block.norm_factors is None else [moments]),
    )
    sums, objective, squared_membership_sum, *host_moments = context.fetch_arrays(*device_stats)
    return FuzzyStats(sums, float(objective), float(squared_membership_sum), *host_moments)


def _compute_affinities(
    block: RowBlock, rows: Array, centers: Array, m: float
) -> tuple[Array, Array, Array]:
    """Return the (n,) minimum distances, the (k, n) distance ratios and the (k, n) affinities."""
    xp = block.context.xp
    distances = compute_distance_tile(block, rows, centers)
    min_distances = xp.min(distances, axis=0)
    distance_ratios = membership.distance_ratio(xp)(min_distances, distances)
    return min_distances, distance_ratios, membership.affinity(xp)(distance_ratios, 1 / (m - 1))


def _sum_offsets(
    context: ArrayContext, center_weights: Array, rows: Array, centers: Array
) -> Array:
    """Return the (k, d + 1) `FuzzyStats.sums` for (k, n) `center_weights`."""
    xp = context.xp
    k, n_features = centers.shape
    offset_sums = [
        xp.sum(
            center_weights * (rows.T[feature_slice, None, :] - centers.T[feature_slice, :, None]),
            axis=2,
            dtype=context.widest_float,
        )
        for feature_slice in context.split_rows(n_features, k * rows.shape[0])
    ]
    return xp.concat(
        [*offset_sums, xp.sum(center_weights, axis=1, dtype=context.widest_float)[None, :]]
    ).T


def _sum_outer_products(
    context: ArrayContext, center_weights: Array, rows: Array, centers: Array
) -> Array:
    """Return the (k, d, d) `FuzzyStats.moments` for (k, n) `center_weights`."""
    with context.use_exact_matmul():
        return sum(
            context.transfer(
                (offsets * center_weights[:, None, row_slice]) @ offsets.mT, context.widest_float
            )
            for row_slice, offsets in iterate_offsets(context, rows, centers)
        )
