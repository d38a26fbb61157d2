"""Sums by label, without scatter-add, which the array API lacks."""

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext
from xpcluster.kernels.contracts import RowBlock
from xpcluster.kernels.portable.tiles import iterate_chunks

#: With more labels, sorting by label is faster than a product with a one-hot matrix.
_MAX_ONE_HOT_LABELS = 128


def sum_by_label(block: RowBlock, labels: Array, anchors: Array) -> Array:
    """Return the (k, d + 1) sums of ``weight * (row - anchor)`` and of ``weight``, by label.

    `labels` is (n,). `anchors` is (k, d): a point near each cluster, to limit cancellation.
    """
    context, xp = block.context, block.context.xp
    k = anchors.shape[0]
    anchors = context.transfer(anchors, context.widest_float)
    sums = xp.zeros((k, anchors.shape[1] + 1), dtype=context.widest_float, device=context.device)
    for chunk in iterate_chunks(block, k if k <= _MAX_ONE_HOT_LABELS else 1):
        chunk_labels = xp.astype(labels[chunk.row_slice], xp.int32, copy=False)
        weights = xp.astype(chunk.weights, context.widest_float)[:, None]
        offsets = xp.astype(chunk.rows, context.widest_float) - xp.take(
            anchors, chunk_labels, axis=0
        )
        sums += sum_values_by_label(
            context, chunk_labels, xp.concat([weights * offsets, weights], axis=1), k
        )
    return sums


def compute_means_from_sums(sums: Array, anchors: Array) -> Array:
    """Convert host (k, d + 1) sums by label to (k, d) means. An empty cluster gets its anchor."""
    masses = sums[:, -1:]
    return anchors + sums[:, :-1] / np.where(masses > 0, masses, 1.0)


def compute_centers_from_sums(
    block: RowBlock, sums: Array, anchors: Array, centers: Array
) -> Array:
    """Return the means of host (k, d + 1) sums by label, in the dtype of the current `centers`.

    If `block.on_sphere`, the means are normalized, and a zero mean is replaced by its center.
    """
    means = compute_means_from_sums(sums, anchors)
    return (project_to_sphere(means, centers) if block.on_sphere else means).astype(centers.dtype)


def project_to_sphere(points: Array, fallback: Array) -> Array:
    """Normalize host (k, d) `points` to unit length. A zero row i becomes ``fallback[i]``.

    Points that are normalized to within rounding are unchanged, so that an iteration can reach an
    exact fixed point.
    """
    norms = np.sqrt(np.sum(points * points, axis=1, keepdims=True))
    needs_scaling = (np.abs(norms - 1) > 4 * np.finfo(fallback.dtype).eps) & (norms > 0)
    return np.where(norms > 0, points / np.where(needs_scaling, norms, 1.0), fallback)


def sum_values_by_label(context: ArrayContext, labels: Array, values: Array, k: int) -> Array:
    """Return the (k, n_columns) sums of (n, n_columns) `values`, grouped by (n,) `labels`."""
    xp = context.xp
    all_labels = xp.arange(k, dtype=labels.dtype, device=context.device)
    if k <= _MAX_ONE_HOT_LABELS:
        with context.use_exact_matmul():
            return xp.astype(all_labels[:, None] == labels, values.dtype) @ values
    labels, cumulative_sums = compute_segmented_cumsum(context, labels, values, labels.shape[0])
    last_row_indices = context.clip(
        xp.searchsorted(labels, all_labels, side="right") - 1, 0, labels.shape[0]
    )
    is_present = xp.take(labels, last_row_indices) == all_labels
    return xp.where(is_present[:, None], xp.take(cumulative_sums, last_row_indices, axis=0), 0.0)


def compute_segmented_cumsum(
    context: ArrayContext, keys: Array, values: Array, max_segment_length: int
) -> tuple[Array, Array]:
    """Return sorted (n,) `keys`, and the per-key cumulative sums of (n, n_columns) `values`.

    The last row of each segment holds its total. This is a Hillis-Steele scan, because differences
    of one global cumulative sum would round away a small segment's sum after a large segment.
    """
    xp = context.xp
    order = xp.argsort(keys, stable=True)
    keys, values = xp.take(keys, order), xp.take(values, order, axis=0)
    stride = 1
    while stride < min(max_segment_length, keys.shape[0]):
        preceding = xp.where((keys[stride:] == keys[:-stride])[:, None], values[:-stride, :], 0.0)
        values = xp.concat([values[:stride, :], values[stride:, :] + preceding])
        stride *= 2
    return keys, values
