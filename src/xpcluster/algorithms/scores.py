"""Cluster validity scores."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpcluster.algorithms.distances import MetricLike
from xpcluster.arrays.context import HOST, Array, ArrayContext, get_context
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.lazy import reject_lazy
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.arrays.validation import as_weights, check_finite_range, count_effective_rows
from xpcluster.dataset.array_dataset import ArrayDataset, replace_rows
from xpcluster.dataset.factory import prepare_dataset
from xpcluster.exceptions import ParameterTypeError, ParameterValueError
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import RowBlock
from xpcluster.pairwise.base import Distances
from xpcluster.pairwise.computed import MetricDistances
from xpcluster.pairwise.factory import prepare_distances


@dataclass(frozen=True, eq=False)
class EncodedLabels:
    """Labels and weights for k clusters. Clusters with a total weight of 0 are excluded."""

    #: (n,) int32, from 0 to k - 1.
    labels: Array
    #: (n,), or None if all weights are 1.
    weights: Array | None
    #: (k,): the total weight of each cluster.
    sizes: Array


@release_memory_on_error
def silhouette(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = "euclidean",
    metric_params: dict[str, Any] | None = None,
    weights: Any = None,
) -> float:
    """Compute the mean silhouette coefficient of all rows, from -1 to 1. Higher is better.

    The time is quadratic in the number of rows, but the distance matrix is not stored.

    Parameters
    ----------
    X : array_like of shape (n, d)
        With ``metric="precomputed"``, a square or condensed distance matrix.
    labels : array_like of shape (n,)
        Numbers or strings, with at least two distinct values. A singleton cluster scores 0.
    metric, metric_params
        A metric of `pairwise_distances`, and its parameters.
    weights : array_like of shape (n,), optional

    Examples
    --------
    >>> round(xc.silhouette([[0], [1], [10], [11]], [0, 0, 1, 1]), 4)
    0.8997
    """
    with use_compute_context(X):
        distances = prepare_distances(X, None, metric, metric_params, weights)
        encoded = encode_labels(distances.context, distances.shape[0], labels, weights)
        if isinstance(distances, MetricDistances):
            distances = distances.drop_inverse_scale()
        return compute_mean_silhouette(distances, encoded)


@release_memory_on_error
def calinski_harabasz(X: Any, labels: Any, *, weights: Any = None) -> float:
    """Compute the ratio of between-cluster to within-cluster variance. Higher is better.

    The score is infinite if the rows within each cluster are identical. See `silhouette` for the
    parameters.

    Examples
    --------
    >>> xc.calinski_harabasz([[0], [1], [10], [11]], [0, 0, 1, 1])
    200.0
    """
    with use_compute_context(X):
        dataset = prepare_dataset(X, weights)
        encoded = encode_labels(dataset.context, dataset.n_rows, labels, weights)
        return ClusterDispersion(dataset, encoded).compute_calinski_harabasz()


@release_memory_on_error
def davies_bouldin(X: Any, labels: Any, *, weights: Any = None) -> float:
    """Compute the mean similarity of each cluster to its most similar one. Lower is better.

    The similarity of two clusters is the sum of their radii divided by the distance between their
    means, so the score is infinite if two means are equal. See `silhouette` for the parameters.

    Examples
    --------
    >>> xc.davies_bouldin([[0], [1], [10], [11]], [0, 0, 1, 1])
    0.1
    """
    with use_compute_context(X):
        dataset = prepare_dataset(X, weights)
        encoded = encode_labels(dataset.context, dataset.n_rows, labels, weights)
        return ClusterDispersion(dataset, encoded).compute_davies_bouldin()


def encode_labels(context: ArrayContext, n_rows: int, labels: Any, weights: Any) -> EncodedLabels:
    """Validate (n_rows,) `labels` and `weights`, and encode them in `context`."""
    xp = context.xp
    codes, n_codes = _factorize_labels(labels, n_rows)
    codes = context.make_contiguous(codes, xp.int32)
    if weights is None:
        row_weights = xp.ones(n_rows, dtype=context.widest_float, device=context.device)
    else:
        row_weights = weights = context.make_contiguous(as_weights(weights, n_rows, context)[0])
    sizes = _sum_by_label(context, row_weights[:, None], None, codes, n_codes)[:, 0]
    (nonempty_codes,) = xp.nonzero(sizes > 0)
    if nonempty_codes.shape[0] < 2:
        raise ParameterValueError(
            "labels", f"must contain at least 2 clusters, got {nonempty_codes.shape[0]}"
        )
    if nonempty_codes.shape[0] < n_codes:
        codes = xp.astype(
            xp.searchsorted(nonempty_codes[:-1], context.transfer(codes, nonempty_codes.dtype)),
            xp.int32,
        )
    return EncodedLabels(codes, weights, xp.take(sizes, nonempty_codes))


def _factorize_labels(labels: Any, n_rows: int) -> tuple[Array, int]:
    """Return integer codes and their exclusive upper bound. Some codes may be unused."""
    if hasattr(labels, "labels"):
        raise ParameterTypeError("labels", "must be an array, not a fit: pass its .labels")
    reject_lazy(labels, "labels")
    input_context = get_context(labels)
    xp, labels = input_context.xp, np.asarray(labels) if input_context is HOST else labels
    if tuple(labels.shape) != (n_rows,):
        raise ParameterValueError(
            "labels", f"must have shape ({n_rows},), one per row, got {tuple(labels.shape)}"
        )
    if input_context is HOST and labels.dtype.kind not in "biuf":
        if missing_indices := [row for row, x in enumerate(labels.tolist()) if x is None or x != x]:
            raise ParameterValueError("labels", "has a missing value", row=missing_indices[0])
        code_by_label: dict[Any, int] = {}
        codes = [code_by_label.setdefault(x, len(code_by_label)) for x in labels.tolist()]
        return np.array(codes), len(code_by_label)
    if xp.isdtype(labels.dtype, "real floating"):
        check_finite_range(labels, "labels")
    elif n_rows:
        labels = xp.astype(labels, input_context.index_dtype, copy=False)
        min_label, max_label = int(xp.min(labels)), int(xp.max(labels))
        if max_label - min_label < n_rows:  # A small range needs no sort.
            return labels - min_label, max_label - min_label + 1
    unique_labels, codes = xp.unique_inverse(labels)
    return codes, int(unique_labels.shape[0])


def _sum_by_label(
    context: ArrayContext, values: Array, weights: Array | None, labels: Array, k: int
) -> Array:
    """Return the (k, m) weighted sums of the (n, m) `values`."""
    block = RowBlock(context.make_contiguous(values), weights, values.dtype, context)
    anchors = np.zeros((k, values.shape[1]))
    return select_primitives(context).sum_by_label(block, labels, anchors)[:, :-1]


def compute_mean_silhouette(
    distances: Distances, encoded: EncodedLabels, sample_indices: Array | None = None
) -> float:
    """Return the mean silhouette over the columns of the (n, m) `distances`.

    Each column is a scored row: all n rows, or those at the (m,) `sample_indices`. The sample must
    be drawn by weight, because its mean is unweighted.
    """
    context, xp, (n_rows, n_scored_rows) = distances.context, distances.context.xp, distances.shape
    sizes, k = encoded.sizes[:, None], encoded.sizes.shape[0]
    cluster_indices = xp.arange(k, dtype=xp.int32, device=context.device)[:, None]
    labels, weights = encoded.labels, encoded.weights
    # A row of weight w counts as w copies. Only one copy is excluded from its own cluster's mean.
    self_weights = (
        xp.ones_like(labels, dtype=context.widest_float)
        if weights is None
        else context.clip(weights, 0.0, 1.0)
    )
    if sample_indices is not None:
        labels, weights = xp.take(labels, sample_indices), None
        self_weights = xp.take(self_weights, sample_indices)

    def score_band(band: slice) -> Array:
        distance_sums = 0.0  # Becomes (k, band width): from each cluster to each scored row.
        for row_slice in context.split_rows(n_rows, band.stop - band.start):
            row_weights = None if encoded.weights is None else encoded.weights[row_slice]
            tile = distances.compute_tile(row_slice, band)
            distance_sums += _sum_by_label(context, tile, row_weights, encoded.labels[row_slice], k)
        is_member = cluster_indices == labels[band]
        other_member_weights = xp.take(encoded.sizes, labels[band]) - self_weights[band]
        has_other_members = other_member_weights > 0
        within_sums = xp.sum(xp.where(is_member, distance_sums, 0.0), axis=0)
        within_means = within_sums / xp.where(has_other_members, other_member_weights, 1.0)
        mean_distances = distance_sums / sizes
        nearest_other_means = xp.min(
            xp.where(is_member, xp.max(mean_distances, axis=0), mean_distances), axis=0
        )
        denominators = xp.maximum(within_means, nearest_other_means)
        return xp.where(
            has_other_members,
            (nearest_other_means - within_means) / xp.where(denominators > 0, denominators, 1.0),
            0.0,
        )

    scores = xp.concat(
        distances.map_slices(score_band, distances.split_bands(n_scored_rows, max(n_rows // 16, k)))
    )
    if not bool(xp.all(xp.isfinite(scores))):
        raise ValueError("the silhouette is undefined, because some distances are infinite")
    return float(xp.mean(scores) if weights is None else xp.sum(scores * weights) / xp.sum(weights))


class ClusterDispersion:
    """The mean and the dispersion of each cluster, and the scores that derive from them."""

    def __init__(self, dataset: ArrayDataset, encoded: EncodedLabels) -> None:
        context, xp, k = dataset.context, dataset.xp, encoded.sizes.shape[0]
        self._dataset, self._sizes = dataset, HOST.transfer(encoded.sizes, np.float64)
        self._n_effective_rows = (
            dataset.n_rows if encoded.weights is None else count_effective_rows(encoded.weights)
        )
        anchor = dataset.get_max_weight_row().astype(np.float64)
        # The second pass is centered on approximate means, which avoids cancellation.
        means, _ = dataset.compute_means(encoded.labels, np.tile(anchor, (k, 1)))
        self._means, _ = dataset.compute_means(encoded.labels, means)
        squared_errors = dataset.compute_squared_errors(encoded.labels, self._means)
        errors = xp.stack([squared_errors, xp.sqrt(squared_errors)], axis=1)
        sums = HOST.transfer(
            _sum_by_label(context, errors, encoded.weights, encoded.labels, k), np.float64
        )
        self._within_sum_of_squares = float(sums[:, 0].sum())
        # A cluster's radius is the mean distance from its rows to its mean.
        self._radii = sums[:, 1] / self._sizes

    def compute_calinski_harabasz(self) -> float:
        sizes, k = self._sizes, self._sizes.shape[0]
        total_weight, within_sum_of_squares = float(np.sum(sizes)), self._within_sum_of_squares
        offsets = self._means - self._means[:1, :]
        offsets = offsets - np.sum(sizes[:, None] * offsets, axis=0) / total_weight
        between_sum_of_squares = float(np.sum(sizes * np.sum(offsets * offsets, axis=1)))
        if not within_sum_of_squares:
            return math.inf if between_sum_of_squares else 0.0
        return float(
            between_sum_of_squares / within_sum_of_squares * (self._n_effective_rows - k) / (k - 1)
        )

    def compute_davies_bouldin(self) -> float:
        radii, k = self._radii, len(self._radii)
        dataset_of_means = replace_rows(self._dataset, self._means).to_widest_float()
        cluster_indices, max_ratios = np.arange(k), []
        for chunk in HOST.split_rows(k, k):
            distances = np.sqrt(dataset_of_means.compute_distances(self._means[chunk, :]))
            is_off_diagonal = cluster_indices[:, None] != cluster_indices[chunk]
            if bool(np.any(is_off_diagonal & (distances == 0))):
                return math.inf
            ratios = (radii[:, None] + radii[chunk]) / np.where(is_off_diagonal, distances, 1.0)
            max_ratios.append(np.max(np.where(is_off_diagonal, ratios, 0.0), axis=0))
        return float(np.mean(np.concat(max_ratios)))
