"""Expectation-maximization for a Gaussian mixture, in the dataset's scaled units."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from xpcluster.algorithms.convergence import RunResult, StoppingCriteria
from xpcluster.algorithms.gaussians import (
    Gaussians,
    create_unit_gaussians,
    estimate_gaussians,
    get_diagonals,
)
from xpcluster.arrays.context import Array
from xpcluster.dataset.base import Dataset
from xpcluster.progress import Progress, ProgressCallback

#: Gaussians this many times narrower than the data assign each row entirely to its nearest center.
_NARROWING_FACTOR, _NARROWING_FACTOR_FLOAT32 = 2.0**200, 2.0**30
#: The assumed relative rounding error of a second moment, in units of ``eps * sqrt(n_features)``.
_ROUNDING_ERROR_IN_EPS = 16


class MixtureParameters(NamedTuple):
    #: (k, d), on the host, in float64.
    centers: Array
    gaussians: Gaussians
    #: (d,), added to the variances of every component.
    reg_covar: Array


class FeatureVariances(NamedTuple):
    """The (d,) variances of the features: over all rows, and within the initial clusters."""

    overall: Array
    within: Array

    def cap_overall_variances(self, max_ratio: float) -> Array:
        """Return `overall`, capped at ``max_ratio * within`` to limit the effect of outliers."""
        return np.where(
            self.within > 0, np.minimum(self.overall, max_ratio * self.within), self.overall
        )


#: Returns the (d,) `MixtureParameters.reg_covar`, in the dataset's scaled units.
Regularizer: TypeAlias = Callable[[FeatureVariances], Array]


def compute_feature_variances(dataset: Dataset) -> Array:
    """Return the (d,) variances on the host. Zeros are replaced by the largest variance, or 1."""
    unit_gaussian = create_unit_gaussians("diag", 1, dataset.n_features)
    stats = dataset.compute_mixture_stats(unit_gaussian.to_components(dataset.get_max_weight_row()))
    variances = stats.moments[0, 0] / stats.masses - (stats.sums[0] / stats.masses) ** 2
    return np.where(variances > 0, variances, variances.max() if variances.max() > 0 else 1.0)


def initialize_mixture(
    dataset: Dataset, centers: Array, covariance: str, variances: Array, regularizer: Regularizer
) -> MixtureParameters:
    """Return the mixture with the (k, d) means `centers`, estimated from hard assignments.

    `variances` is the result of `compute_feature_variances`.
    """
    centers = centers.astype(np.float64)
    is_float32 = dataset.context.widest_float == dataset.xp.float32
    narrowing_factor = _NARROWING_FACTOR_FLOAT32 if is_float32 else _NARROWING_FACTOR
    narrow_gaussians = create_unit_gaussians(covariance, *centers.shape).convert_units(
        variances.max() ** 0.5 / narrowing_factor
    )
    stats = dataset.compute_mixture_stats(narrow_gaussians.to_components(centers))
    within_variances = get_diagonals(stats.moments).sum(axis=(0, 1)) / stats.masses.sum()
    # `compute_feature_variances` gives constant features the variance of the most variable feature.
    # Give constant features that feature's within-cluster variance too.
    has_max_variance = variances == variances.max()
    within_variances[has_max_variance & (within_variances == 0)] = within_variances[
        has_max_variance
    ].max()
    reg_covar = regularizer(FeatureVariances(variances, within_variances))
    rounding_rtol = _compute_rounding_rtol(dataset)
    gaussians = estimate_gaussians(covariance, stats, 0 * centers, reg_covar, rounding_rtol)
    return MixtureParameters(centers, gaussians, reg_covar)


def run_em(
    dataset: Dataset,
    initial: MixtureParameters,
    criteria: StoppingCriteria,
    report_progress: ProgressCallback,
) -> tuple[RunResult, Gaussians]:
    """Iterate until convergence. The objective is the log-likelihood of the returned mixture."""
    (centers, gaussians, reg_covar), rounding_rtol = initial, _compute_rounding_rtol(dataset)
    result_dtype = dataset.scaling.host_dtype
    stats = dataset.compute_mixture_stats(gaussians.to_components(centers))
    history: list[float] = []
    converged = False
    while not converged and len(history) < criteria.max_iter:
        shifts = stats.sums / np.where(stats.masses > 0, stats.masses, 1)[:, None]
        means = (centers + shifts).astype(result_dtype).astype(np.float64)
        gaussians = estimate_gaussians(
            gaussians.covariance, stats, means - centers, reg_covar, rounding_rtol
        )
        previous_log_likelihood, centers = stats.log_likelihood, means
        stats = dataset.compute_mixture_stats(gaussians.to_components(centers))
        change = abs(stats.log_likelihood - previous_log_likelihood)
        converged = bool(change <= criteria.tol * dataset.total_weight)
        history.append(export_log_likelihood(dataset, stats.log_likelihood))
        report_progress(Progress("mixture", len(history), objective=history[-1]))
    return RunResult(centers, stats.log_likelihood, tuple(history), converged), gaussians


def compute_log_density_offset(dataset: Dataset) -> float:
    """Return the term that converts a log density from the dataset's units to the caller's."""
    return dataset.n_features * math.log(dataset.scaling.scale)


def export_log_likelihood(dataset: Dataset, log_likelihood: float) -> float:
    """Convert a weighted sum of log densities from the dataset's units to the caller's."""
    total = log_likelihood + dataset.total_weight * compute_log_density_offset(dataset)
    return float(total / dataset.scaling.weight_scale)


def _compute_rounding_rtol(dataset: Dataset) -> float:
    eps = float(dataset.xp.finfo(dataset.context.widest_float).eps)
    return _ROUNDING_ERROR_IN_EPS * math.sqrt(dataset.n_features) * eps
