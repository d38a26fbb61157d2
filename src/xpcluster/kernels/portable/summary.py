"""The two reductions of many rows to a bounded summary: importance sampling and color cells."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext, to_numpy
from xpcluster.formulas.color_keys import KEY_BITS
from xpcluster.formulas.sampling import inclusion_probability, row_uniform
from xpcluster.kernels.contracts import (
    ColorCells,
    RowBlock,
    RowUniforms,
    SamplingPlan,
    SliceMapper,
    map_slices_serially,
)
from xpcluster.kernels.portable import distances, sums


def compute_uniforms(block: RowBlock, uniforms: RowUniforms, start_row: int) -> Array:
    """Return one variate in [0, 1) per row of `block`. Its first row has index `start_row`."""
    context, n_rows, bucket_size = block.context, block.data.shape[0], len(uniforms.offset_uniforms)
    first_bucket, offset = divmod(start_row, bucket_size)
    bucket_uniforms = uniforms.bucket_uniforms[
        first_bucket : -(-(start_row + n_rows) // bucket_size), None
    ]
    parts = (
        context.transfer(part, block.dtype) for part in (bucket_uniforms, uniforms.offset_uniforms)
    )
    return context.xp.reshape(row_uniform(context.xp)(*parts), (-1,))[offset : offset + n_rows]


def sample_rows(
    block: RowBlock,
    plan: SamplingPlan,
    start_row: int,
    find_nearest: Callable[[RowBlock, Array], tuple[Array, Array]] = distances.find_nearest,
    map_slices: SliceMapper = map_slices_serially,
) -> tuple[Array, Array]:
    """Return the sampled rows and weights. `find_nearest` may be a fused form."""
    context, xp = block.context, block.context.xp
    labels, row_distances = find_nearest(block, plan.centers)
    cluster_rates = context.transfer(plan.cluster_rates, block.dtype)

    @np.errstate(over="ignore")
    def sample_chunk(chunk: slice) -> tuple[Array, Array]:
        data = block.data[chunk, :]
        weights = 1.0 if block.weights is None else block.weights[chunk]
        probabilities = inclusion_probability(xp)(
            weights,
            xp.take(cluster_rates, labels[chunk]),
            row_distances[chunk],
            plan.distance_scale,
        )
        uniforms = compute_uniforms(
            block._replace(data=data), plan.uniforms, start_row + chunk.start
        )
        (sampled_indices,) = xp.nonzero(uniforms < probabilities)
        weights = 1.0 if block.weights is None else xp.take(weights, sampled_indices)
        rows = to_numpy(xp.take(data, sampled_indices, axis=0)).astype(block.host_dtype)
        return rows, to_numpy(weights / xp.take(probabilities, sampled_indices))

    chunk_samples = map_slices(sample_chunk, list(context.split_rows(block.data.shape[0], 1)))
    rows, weights = map(np.concatenate, zip(*chunk_samples, strict=True))
    return rows, weights


def find_cell_starts(context: ArrayContext, keys: Array, max_cell_boundaries: int) -> Array:
    """Return the index of each cell's first row: see `Primitives.merge_color_cells`."""
    xp, changed_bits = context.xp, keys[1:] ^ keys[:-1]
    n_dropped_bits = bisect_left(
        range(KEY_BITS),
        True,
        key=lambda n: int(xp.count_nonzero(changed_bits >= 2**n)) <= max_cell_boundaries,
    )
    boundaries = xp.nonzero(changed_bits >= 2**n_dropped_bits)[0] + 1
    return xp.concat([context.transfer([0], boundaries.dtype), boundaries])


def merge_color_cells(block: RowBlock, keys: Array, max_cell_boundaries: int) -> ColorCells:
    """Return the weighted mean of the rows in each cell."""
    context, xp = block.context, block.context.xp
    starts = find_cell_starts(context, keys, max_cell_boundaries)
    stops = xp.concat([starts[1:], context.transfer([keys.shape[0]], starts.dtype)])
    cell_labels = xp.arange(starts.shape[0], dtype=xp.int32, device=context.device)
    anchors = to_numpy(xp.take(block.data, starts, axis=0)).astype(np.float64)
    cell_sums = to_numpy(sums.sum_by_label(block, xp.repeat(cell_labels, stops - starts), anchors))
    means = sums.compute_means_from_sums(cell_sums, anchors)
    return ColorCells(to_numpy(xp.take(keys, starts)), means, cell_sums[:, -1])
