"""Create a `DaskDataset`: one pass validates the blocks and finds their common scale."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import HOST, Array, get_context
from xpcluster.arrays.dispatch import select_compute_context
from xpcluster.arrays.validation import as_matrix, get_result_dtype
from xpcluster.blockwise.collection import BlockCollection, offset_row_errors
from xpcluster.dataset.array_dataset import ArrayDataset
from xpcluster.dataset.conversion import (
    ValueRange,
    build_dataset,
    convert_for_kernels,
    validate_rows,
)
from xpcluster.dataset.dask_dataset import DaskDataset
from xpcluster.exceptions import ParameterValueError
from xpcluster.preprocessing.geometry import EUCLIDEAN, Geometry, create_mahalanobis_geometry
from xpcluster.preprocessing.metrics import METRICS
from xpcluster.preprocessing.transforms import build_whitening_from_moments, fit_whitening


class NoRowsError(ParameterValueError):
    """Every block is empty."""


class _BlockStats(NamedTuple):
    n_rows: int
    value_range: ValueRange
    #: The block's total weight, divided by its maximum weight.
    relative_total_weight: float
    is_weighted: bool
    #: (1, d), before any transform.
    max_weight_row: Array


def prepare_dask_dataset(
    blocks: BlockCollection, metric: str = "euclidean", metric_params: Any = None
) -> DaskDataset:
    """Return the dataset of `blocks`: (X, weights, start_row) tuples as from `split_row_blocks`."""
    spec = METRICS[metric]
    if not spec.supports_dask:
        raise ParameterValueError(
            "metric", f"{metric!r} needs all rows at once: medians cannot be summed over blocks"
        )
    if not spec.whitens_rows:
        return _build_dask_dataset(blocks, Geometry(metric))
    dataset = _build_dask_dataset(blocks, EUCLIDEAN)
    scaling, n_effective_rows = dataset.scaling, dataset.n_effective_rows
    if (VI := (metric_params or {}).get("VI")) is not None:
        whitening = fit_whitening(HOST, scaling.export_centers(dataset.get_max_weight_row()), VI)
    else:
        mean, covariance = dataset.compute_moments(full=True)
        column_scales = np.full(dataset.n_features, 1 / scaling.scale)
        whitening = build_whitening_from_moments(
            HOST, mean / scaling.scale, column_scales, covariance, n_effective_rows, scaling.dtype
        )
    return _build_dask_dataset(blocks, create_mahalanobis_geometry(whitening))


def _build_dask_dataset(blocks: BlockCollection, geometry: Geometry) -> DaskDataset:
    def validate_block(block: tuple[Array, Array, int]) -> list[_BlockStats]:
        X, weights, start = block
        return [offset_row_errors(start, partial(_compute_block_stats, X, weights, geometry))]

    all_stats: list[_BlockStats] = blocks.sum_blocks(validate_block)
    if not all_stats:
        raise NoRowsError("X", "has no rows")
    positive_weight_stats = [stats for stats in all_stats if stats.relative_total_weight]
    if not positive_weight_stats:
        raise ParameterValueError("weights", "are all zero: no rows remain to cluster")
    max_weight_block_stats = max(
        positive_weight_stats, key=lambda stats: stats.value_range.max_weight
    )
    value_range = ValueRange(
        max(stats.value_range.max_abs for stats in all_stats),
        max(stats.value_range.max_abs_for_scaling for stats in positive_weight_stats),
        min(stats.value_range.min_weight for stats in positive_weight_stats),
        max_weight_block_stats.value_range.max_weight,
    )
    is_weighted = any(stats.is_weighted for stats in all_stats)
    convert_block = partial(_convert_block, geometry, value_range, is_weighted)
    one_row_weights = np.array([value_range.max_weight]) if is_weighted else None
    one_row_dataset, _ = convert_block((max_weight_block_stats.max_weight_row, one_row_weights, 0))
    return DaskDataset(
        scaling=one_row_dataset.scaling,
        primitives=one_row_dataset.primitives,
        blocks=blocks.map_blocks(convert_block),
        one_row_dataset=one_row_dataset,
        row_count=sum(stats.n_rows for stats in all_stats),
        weight_sum=sum(
            stats.relative_total_weight
            * (stats.value_range.max_weight * one_row_dataset.scaling.weight_scale)
            for stats in positive_weight_stats
        ),
    )


def _compute_block_stats(X: Array, weights: Array | None, geometry: Geometry) -> _BlockStats:
    X = as_matrix(X, "X")
    context, n_rows = select_compute_context(get_context(X)), X.shape[0]
    xp, result_dtype = context.xp, get_result_dtype(X, context)
    _, weights, value_range = validate_rows(
        X, weights, geometry, result_dtype, allow_all_zero_weights=True
    )
    max_weight_index, relative_total_weight = 0, n_rows
    if weights is not None:
        max_weight_index, max_weight = int(xp.argmax(weights)), value_range.max_weight or 1
        relative_total_weight = float(
            xp.sum(context.transfer(weights, context.widest_float) / max_weight)
        )
    max_weight_row = xp.asarray(X[max_weight_index : max_weight_index + 1, :], copy=True)
    return _BlockStats(
        n_rows, value_range, relative_total_weight, weights is not None, max_weight_row
    )


def _convert_block(
    geometry: Geometry, value_range: ValueRange, is_weighted: bool, block: Any
) -> tuple[ArrayDataset, int]:
    """Convert a block without validating its values again."""
    X, weights, start = block
    X = as_matrix(X, "X")
    input_context = get_context(X)
    context = select_compute_context(input_context)
    if weights is not None:
        weights = context.transfer(weights, context.widest_float)
    elif is_weighted:
        weights = context.xp.ones(X.shape[0], dtype=context.widest_float, device=context.device)
    result_dtype = get_result_dtype(X, context)
    data = geometry.transform(context, convert_for_kernels(X, context), "X", result_dtype)
    return build_dataset(value_range, data, weights, input_context, result_dtype, geometry), start
