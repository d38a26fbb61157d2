"""Distances from rows to centers, and nearest centers."""

from collections.abc import Iterator

from xpcluster.arrays.context import Array, ArrayContext
from xpcluster.formulas.metrics import squared_difference
from xpcluster.kernels.contracts import RowBlock
from xpcluster.kernels.portable.products import (
    MAX_DIRECT_NEAREST_FEATURES,
    choose_origin,
    compute_rounding_bound,
    replace_masked,
)
from xpcluster.kernels.portable.tiles import iterate_chunks


def compute_distance_tile(block: RowBlock, rows: Array, centers: Array) -> Array:
    """Return the (k, n) distances from (k, d) `centers` to (n, d) `rows`, in the block's metric.

    The distances are computed from differences, which avoids cancellation.
    """
    context, xp, term = block.context, block.context.xp, block.term(block.context.xp)
    k, n_features = centers.shape
    if block.norm_factors is not None:
        with context.use_exact_matmul():
            whitened_tiles = (
                block.norm_factors.mT @ offsets
                for _, offsets in iterate_offsets(context, rows, centers)
            )
            return xp.concat([xp.sum(tile * tile, axis=1) for tile in whitened_tiles], axis=1)
    if n_features > MAX_DIRECT_NEAREST_FEATURES:
        tiles = [
            xp.sum(term(rows[None, row_slice, :], centers[:, None, :]), axis=2)
            for row_slice in context.split_rows(rows.shape[0], k * n_features)
        ]
        return xp.concat(tiles, axis=1)
    distances = term(rows[:, 0], centers[:, :1])
    for feature in range(1, n_features):
        distances += term(rows[:, feature], centers[:, feature : feature + 1])
    return distances


def iterate_offsets(
    context: ArrayContext, rows: Array, centers: Array
) -> Iterator[tuple[slice, Array]]:
    """Yield slices of `rows`, each with its (k, d, slice length) values of ``row - center``."""
    for row_slice in context.split_rows(rows.shape[0], centers.shape[0] * centers.shape[1]):
        yield row_slice, context.make_contiguous(rows[row_slice, :].T) - centers[:, :, None]


def compute_distances(block: RowBlock, centers: Array) -> Array:
    """Return the (n, k) distances from the rows to (k, d) `centers`."""
    centers = block.context.transfer(centers, block.dtype)
    chunks = iterate_chunks(block, centers.shape[0])
    tiles = [compute_distance_tile(block, chunk.rows, centers).T for chunk in chunks]
    return block.context.xp.concat(tiles)


def find_nearest(block: RowBlock, centers: Array) -> tuple[Array, Array]:
    """Return each row's nearest of the (k, d) `centers` and the distance to it, each (n,)."""
    centers = block.context.transfer(centers, block.dtype)
    k, n_features = centers.shape
    if block.is_euclidean and n_features > MAX_DIRECT_NEAREST_FEATURES and k > 2:
        return _find_nearest_by_gemm(block, centers)
    return _find_nearest_directly(block, centers)


def find_two_smallest(context: ArrayContext, tile: Array) -> tuple[Array, Array, Array]:
    """Return the argmin, minimum and second smallest value of each column of a (k, n) tile."""
    xp = context.xp
    labels = xp.argmin(tile, axis=0)
    is_min = xp.arange(tile.shape[0], device=context.device)[:, None] == labels
    without_min = xp.where(is_min, xp.max(tile, axis=0), tile)
    return xp.astype(labels, xp.int32), xp.min(tile, axis=0), xp.min(without_min, axis=0)


def _find_nearest_directly(block: RowBlock, centers: Array) -> tuple[Array, Array]:
    xp = block.context.xp
    labels, min_distances = [], []
    for chunk in iterate_chunks(block, centers.shape[0]):
        distances = compute_distance_tile(block, chunk.rows, centers)
        labels.append(xp.astype(xp.argmin(distances, axis=0), xp.int32))
        min_distances.append(xp.min(distances, axis=0))
    return xp.concat(labels), xp.concat(min_distances)


def _find_nearest_by_gemm(block: RowBlock, centers: Array) -> tuple[Array, Array]:
    """Rank the centers with a matrix product, and resolve near ties from differences."""
    context, xp = block.context, block.context.xp
    k, n_features = centers.shape
    origin = choose_origin(context, centers)
    shifted_centers = centers - origin
    squared_center_norms = xp.sum(shifted_centers * shifted_centers, axis=1)[:, None]
    relative_error = 2 * compute_rounding_bound(context, block.dtype, n_features)
    term = squared_difference(xp)
    labels, min_distances, is_ambiguous = [], [], []
    with context.use_exact_matmul():
        for chunk in iterate_chunks(block, k):
            shifted_rows = chunk.rows - origin
            chunk_labels, smallest, second_smallest = find_two_smallest(
                context, squared_center_norms - 2 * (shifted_centers @ shifted_rows.T)
            )
            error_bound = relative_error * (
                xp.sum(shifted_rows * shifted_rows, axis=1) + xp.max(squared_center_norms)
            )
            labels.append(chunk_labels)
            min_distances.append(
                xp.sum(term(chunk.rows, xp.take(centers, chunk_labels, axis=0)), axis=1)
            )
            is_ambiguous.append(~(second_smallest - smallest > error_bound))
    return _recheck_ambiguous_rows(
        block, centers, xp.concat(is_ambiguous), xp.concat(labels), xp.concat(min_distances)
    )


def _recheck_ambiguous_rows(
    block: RowBlock, centers: Array, is_ambiguous: Array, labels: Array, min_distances: Array
) -> tuple[Array, Array]:
    xp = block.context.xp
    (ambiguous_indices,) = xp.nonzero(is_ambiguous)
    if not ambiguous_indices.shape[0]:
        return labels, min_distances
    ambiguous_block = block._replace(
        data=xp.take(block.data, ambiguous_indices, axis=0), weights=None
    )
    exact_labels, exact_distances = _find_nearest_directly(ambiguous_block, centers)
    return (
        replace_masked(block.context, labels, is_ambiguous, exact_labels),
        replace_masked(block.context, min_distances, is_ambiguous, exact_distances),
    )
