"""Gustafson-Kessel norms: one ellipsoidal norm per cluster, all with the same volume.

A norm matrix is stored as its factor F, with ``A = F @ F.T``. The k matrices are small, so they
are computed on the host.
"""

import numpy as np

from xpcluster.arrays.context import HOST, Array
from xpcluster.dataset.base import Dataset
from xpcluster.kernels.contracts import FuzzyStats
from xpcluster.preprocessing.transforms import Whitening

#: Keeps the covariance of a planar cluster from becoming singular. The condition number is measured
#: after each feature is scaled by its standard deviation within the initial clusters.
_MAX_CONDITION_NUMBER = 1e6
#: Norms A and B are similar if the mean eigenvalue of ``A @ inv(B)`` is below this.
_MAX_MEAN_EIGENVALUE_RATIO = 1.1
#: A feature is constant if its variance is below this fraction of its second moment.
_CONSTANT_FEATURE_RTOL = 1e-6
_N_BISECTION_STEPS = 40


def create_identity_factors(k: int, n_features: int) -> Array:
    """Return the (k, d, d) factors of Euclidean norms."""
    return np.tile(np.eye(n_features), (k, 1, 1))


def whiten_dataset(dataset: Dataset) -> tuple[Dataset, Array]:
    """Fit one norm to all rows. Return the whitened dataset and the norm's (1, d, d) factor."""
    origin, identity = dataset.get_max_weight_row(), create_identity_factors(1, dataset.n_features)
    stats = dataset.attach_norm_factors(identity).compute_fuzzy_stats(origin, 2.0)
    factors, _ = fit_norm_factors(stats)
    return dataset.whiten_rows(Whitening(origin, factors[0], None)), factors


def fit_norm_factors(stats: FuzzyStats, feature_scales: Array | None = None) -> tuple[Array, Array]:
    """Return the (k, d, d) factors that minimize the objective for the updated centers.

    Also return the (d,) `feature_scales`, which are estimated if None. A run must reuse the scales
    from its first iteration, or the objective could increase.
    """
    sums, moments = stats.sums, np.asarray(stats.moments)
    masses = np.where(sums[:, -1:] > 0, sums[:, -1:], 1)
    scatter_matrices = moments - sums[:, :-1, None] * (sums[:, :-1] / masses)[:, None, :]
    if feature_scales is None:
        variances = scatter_matrices.sum(axis=0).diagonal()
        is_varying = variances > _CONSTANT_FEATURE_RTOL * moments.sum(axis=0).diagonal()
        fallback_variance = variances.max() if is_varying.any() else 1
        feature_scales = np.sqrt(np.where(is_varying, variances, fallback_variance))
    with HOST.use_exact_matmul():
        eigenvalues, eigenvectors = np.linalg.eigh(
            scatter_matrices / feature_scales / feature_scales[:, None]
        )
    max_eigenvalues = eigenvalues[:, -1:]
    eigenvalues = np.where(
        max_eigenvalues > 0,
        np.maximum(eigenvalues, 0) / np.where(max_eigenvalues > 0, max_eigenvalues, 1),
        1,
    )
    axis_lengths = np.sqrt(_clip_eigenvalues(eigenvalues))
    return _build_unit_volume_factors(eigenvectors, axis_lengths, feature_scales), feature_scales


def _clip_eigenvalues(eigenvalues: Array) -> Array:
    """Return the (k, d) `eigenvalues`, clipped to a max/min ratio of `_MAX_CONDITION_NUMBER`.

    The maximum of each input row must be 1. Bisection finds the optimal clipping range, at which
    the mean ratio of original to clipped eigenvalue is 1.
    """
    if eigenvalues.min() * _MAX_CONDITION_NUMBER >= 1:
        return eigenvalues
    low, high = np.zeros((len(eigenvalues), 1)), np.ones((len(eigenvalues), 1))
    for _ in range(_N_BISECTION_STEPS):
        upper_bound = (low + high) / 2
        clipped = eigenvalues.clip(upper_bound / _MAX_CONDITION_NUMBER, upper_bound)
        is_too_low = (eigenvalues / clipped).mean(axis=1, keepdims=True) > 1
        low, high = np.where(is_too_low, upper_bound, low), np.where(is_too_low, high, upper_bound)
    return clipped


def _build_unit_volume_factors(axes: Array, axis_lengths: Array, feature_scales: Array) -> Array:
    axis_lengths = axis_lengths / np.exp(np.log(axis_lengths).mean(axis=1, keepdims=True))
    return (
        axes
        / axis_lengths[:, None, :]
        / (feature_scales / np.exp(np.log(feature_scales).mean()))[:, None]
    )


def are_norms_similar(factors: Array, other_factors: Array) -> Array:
    """Return an (a, b) mask of similar norms, for (a, d, d) and (b, d, d) factors."""
    with HOST.use_exact_matmul():
        inverses = np.linalg.inv(other_factors)
        norms, covariances = factors @ factors.mT, inverses.mT @ inverses
    return (
        np.einsum("iab,jab->ij", norms, covariances) < _MAX_MEAN_EIGENVALUE_RATIO * factors.shape[1]
    )
