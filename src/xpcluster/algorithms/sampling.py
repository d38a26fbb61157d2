"""Random sampling of rows, in proportion to a per-row mass.

The masses stay on the device, reshaped into buckets of equal size. A draw selects a bucket from the
bucket sums and then a row within it, so only about ``sqrt(n_rows)`` values are copied to the host.
"""

import math

import numpy as np

from xpcluster.arrays.context import Array, to_numpy
from xpcluster.dataset.array_dataset import ArrayDataset
from xpcluster.dataset.base import Dataset
from xpcluster.kernels.contracts import RowUniforms
from xpcluster.kernels.portable.summary import compute_uniforms


def _choose_bucket_shape(n_rows: int) -> tuple[int, int]:
    """Return (n_buckets, bucket_size)."""
    # A power of two of at least 64 is a multiple of the fused kernels' batch and warp sizes.
    bucket_size = max(64, 2 ** math.isqrt(n_rows).bit_length() // 2)
    return -(-n_rows // bucket_size), bucket_size


def pad_to_buckets(dataset: ArrayDataset, masses: Array | float) -> Array:
    """Return (n,) or scalar `masses` as an (n_buckets, bucket_size) array, padded with zeros."""
    context, shape = dataset.context, _choose_bucket_shape(dataset.n_rows)
    padded = context.xp.zeros(math.prod(shape), dtype=dataset.dtype, device=context.device)
    return context.xp.reshape(context.set_item(padded, slice(0, dataset.n_rows), masses), shape)


def draw_by_mass(
    dataset: ArrayDataset, masses: Array, bucket_sums: Array, n_draws: int, rng: np.random.Generator
) -> Array:
    """Return (n_draws,) row indices on the host, drawn with replacement.

    `masses` is (n_buckets, bucket_size), on the device. `bucket_sums` is (n_buckets,), on the host.
    """
    context = dataset.context
    bucket_uniforms, row_uniforms = rng.random((2, n_draws))
    bucket_cumsum = bucket_sums.cumsum(dtype=np.float64)
    bucket_indices = bucket_cumsum.searchsorted(bucket_uniforms * bucket_cumsum[-1], side="right")
    row_masses = dataset.xp.take(
        masses, context.transfer(bucket_indices, context.index_dtype), axis=0
    )
    row_cumsum = to_numpy(row_masses).cumsum(axis=1, dtype=np.float64)
    offsets_in_bucket = (row_cumsum > row_uniforms[:, None] * row_cumsum[:, -1:]).argmax(axis=1)
    return bucket_indices * masses.shape[1] + offsets_in_bucket


def draw_by_weight(dataset: ArrayDataset, n_draws: int, rng: np.random.Generator) -> Array:
    """Return (n_draws,) row indices on the host, drawn with replacement only if weighted."""
    weights = dataset.block.weights
    if weights is None and n_draws > 1:
        return rng.choice(dataset.n_rows, n_draws, replace=False)
    masses = pad_to_buckets(dataset, 1.0 if weights is None else weights)
    return draw_by_mass(dataset, masses, to_numpy(dataset.xp.sum(masses, axis=1)), n_draws, rng)


def draw_row_uniforms(dataset: Dataset, rng: np.random.Generator) -> RowUniforms:
    """Return the random state from which `compute_uniforms` derives one variate per row."""
    n_buckets, bucket_size = _choose_bucket_shape(dataset.row_index_limit)
    return RowUniforms(rng.random(n_buckets), rng.random(bucket_size))


def draw_without_replacement(
    dataset: Dataset, n_draws: int, rng: np.random.Generator, *priority_factors: Array
) -> Array:
    """Return (at most n_draws, d) rows, drawn in one pass by priority sampling.

    Each of `priority_factors` is a per-row value. A row's priority is its weight times those
    values, divided by a uniform variate. The rows with the highest priorities are selected.
    """
    uniforms = draw_row_uniforms(dataset, rng)

    def draw_from_chunk(
        chunk: ArrayDataset, start: int, *chunk_factors: Array
    ) -> tuple[Array, Array]:
        xp, widest_float_chunk = chunk.xp, chunk.to_widest_float()
        masses = math.prod(chunk_factors, start=widest_float_chunk.weights)
        priorities = masses / (1 - compute_uniforms(widest_float_chunk.block, uniforms, start))
        # A strided subsample gives a lower bound on the selected priorities without a full sort.
        subsample = xp.sort(priorities[:: math.isqrt(chunk.n_rows // n_draws) or 1], stable=False)
        threshold = subsample[max(subsample.shape[0] - n_draws, 0)]
        (indices,) = xp.nonzero((priorities >= threshold) & (priorities > 0))
        return _select_highest_priorities(
            n_draws, to_numpy(xp.take(priorities, indices)), chunk.take_rows(indices)
        )

    results = dataset.collect_chunks(draw_from_chunk, *priority_factors)
    priorities, rows = (np.concatenate(arrays) for arrays in zip(*results, strict=True))
    return _select_highest_priorities(n_draws, priorities, rows)[1]


def _select_highest_priorities(
    max_rows: int, priorities: Array, rows: Array
) -> tuple[Array, Array]:
    """Return the `max_rows` highest `priorities` in descending order, and their `rows`."""
    order = (-priorities).argsort(stable=True)[:max_rows]
    return priorities[order], rows[order]
