"""Gaussian mixtures: validation, initialization and the result class."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from xpcluster.algorithms.convergence import check_stopping_criteria
from xpcluster.algorithms.fits import Fit, map_over_blocks, sum_over_blocks
from xpcluster.algorithms.gaussians import (
    COVARIANCE_TYPES,
    Gaussians,
    compact_covariances,
    expand_covariances,
)
from xpcluster.algorithms.kmeans import fit_kmeans_centers
from xpcluster.algorithms.lloyd import LloydState
from xpcluster.algorithms.mixture_steps import (
    MixtureParameters,
    Regularizer,
    compute_feature_variances,
    compute_log_density_offset,
    export_log_likelihood,
    initialize_mixture,
    run_em,
)
from xpcluster.algorithms.seeding import check_init, check_k, initialize_centers
from xpcluster.arrays.context import HOST, Array, get_context, to_numpy
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.options import (
    Seed,
    check_choice,
    check_count,
    check_non_negative,
    create_generator,
)
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.arrays.validation import as_numeric_array, check_finite_range
from xpcluster.dataset.array_dataset import ArrayDataset
from xpcluster.dataset.base import Dataset
from xpcluster.dataset.factory import create_fit_dataset, create_query_dataset
from xpcluster.exceptions import ParameterValueError, warn_if_too_few_clusters
from xpcluster.kernels.contracts import MixtureComponents
from xpcluster.preprocessing.geometry import EUCLIDEAN
from xpcluster.progress import ProgressCallback, track_progress

#: For `reg`, a feature's variance is capped at this multiple of its within-cluster variance.
_MAX_VARIANCE_RATIO = 1e4


@dataclass(frozen=True, eq=False, repr=False)
class MixtureFit(Fit):
    """The result of `gaussian_mixture`.

    Attributes
    ----------
    labels : array of shape (n,)
        The index of each row's most probable component.
    centers : array of shape (k, d)
    covariances : array
        Of shape (k, d, d) for ``"full"``, (k, d) for ``"diag"``, (d, d) for ``"tied"``, and (k,)
        for ``"spherical"``.
    proportions : array of shape (k,)
    log_likelihood : float
        The weighted sum of the rows' log densities.
    bic, aic : float
        The Bayesian and Akaike information criteria. Lower is better.
    covariance : str
        The covariance type.
    n_iter : int
    converged : bool
    history : tuple of float
        The log-likelihood after each iteration.
    """

    __module__ = "xpcluster"

    log_likelihood: float
    bic: float
    aic: float
    _gaussians: Gaussians
    _total_weight: float
    _n_effective_rows: float

    @property
    def covariance(self) -> str:
        return self._gaussians.covariance

    @property
    def covariances(self) -> Array:
        with np.errstate(over="ignore"), HOST.use_exact_matmul():
            return self._export_array(
                compact_covariances(self.covariance, self._gaussians.covariances)
            )

    @property
    def proportions(self) -> Array:
        return self._export_array(self._gaussians.proportions)

    @map_over_blocks
    @release_memory_on_error
    def predict(self, Y: Any) -> Array:
        """Return the index of the most probable component for each row of `Y`."""
        with use_compute_context(Y):
            dataset, components = self._prepare_query(Y)
            return dataset.export_labels(dataset.predict_components(components)[0])

    @map_over_blocks
    @release_memory_on_error
    def memberships(self, Y: Any) -> Array:
        """Return the (n, k) posterior probabilities of the components for the rows of `Y`."""
        with use_compute_context(Y):
            dataset, components = self._prepare_query(Y)
            return dataset.scaling.export_floats(dataset.compute_responsibilities(components))

    @map_over_blocks
    @release_memory_on_error
    def log_density(self, Y: Any) -> Array:
        """Return the logarithm of the mixture's density at each row of `Y`."""
        with use_compute_context(Y), np.errstate(over="ignore"):
            dataset, components = self._prepare_query(Y)
            offset = compute_log_density_offset(dataset)
            return dataset.scaling.export_floats(dataset.predict_components(components)[1] + offset)

    @sum_over_blocks
    @release_memory_on_error
    def objective_on(self, Y: Any, weights: Any = None) -> float:
        """Return the log-likelihood of the rows of `Y`."""
        with use_compute_context(Y):
            dataset, components = self._prepare_query(Y, weights)
            _, log_densities = dataset.predict_components(components)
            log_likelihood = dataset.to_widest_float().sum_weighted(log_densities)
            return export_log_likelihood(dataset, log_likelihood)

    def __repr__(self) -> str:
        return self._format_repr(
            f"covariance={self.covariance!r}, log_likelihood={self.log_likelihood:.6g}"
        )

    def _prepare_query(self, Y: Any, weights: Any = None) -> tuple[ArrayDataset, MixtureComponents]:
        dataset, centers = create_query_dataset(Y, self.centers, EUCLIDEAN, weights)
        return dataset, self._gaussians.to_dataset_components(dataset, centers)

    @release_memory_on_error
    def _export_array(self, values: Array) -> Array:
        """Copy host `values` to the array type, device and dtype of `centers`."""
        with use_compute_context(self.centers):
            return get_context(self.centers).transfer(values.copy(), self.centers.dtype)


def get_gaussians(fit: MixtureFit) -> Gaussians:
    """Return the proportions and covariance factors of `fit`, in the caller's units."""
    return fit._gaussians  # noqa: SLF001


def get_total_weight(fit: MixtureFit) -> float:
    """Return the sum of the weights of the fitted rows."""
    return fit._total_weight  # noqa: SLF001


def get_effective_row_count(fit: MixtureFit) -> float:
    """Return the row count that the information criteria of `fit` use."""
    return fit._n_effective_rows  # noqa: SLF001


def replace_components(fit: MixtureFit, centers: Array, gaussians: Gaussians) -> MixtureFit:
    """Return a copy of `fit` that predicts with the (k, d) `centers` and with `gaussians`."""
    return replace(fit, centers=centers, _gaussians=gaussians)


@release_memory_on_error
def gaussian_mixture(
    X: Any,
    k: int,
    *,
    covariance: str = "full",
    reg: float = 1e-6,
    reg_covar: Any = None,
    weights: Any = None,
    init: Any = "auto",
    init_covariances: Any = None,
    init_proportions: Any = None,
    n_init: int = 1,
    max_iter: int = 300,
    tol: float = 1e-4,
    rng: Seed = 0,
    progress: bool | ProgressCallback = False,
) -> MixtureFit:
    """Fit a mixture of k Gaussians by expectation-maximization.

    Parameters
    ----------
    X : array_like of shape (n, d)
    k : int
    covariance : {"full", "diag", "tied", "spherical"}
        A general matrix per component, a diagonal matrix per component, one general matrix
        that all components share, or a single variance per component.
    reg : float
        Regularization: this fraction of each feature's variance is added to the diagonal of every
        covariance. A constant feature uses the largest variance of any feature. To limit the effect
        of outliers, a variance is capped at 10,000 times the variance within the initial clusters.
    reg_covar : float or array_like of shape (d,), optional
        An absolute variance to add instead of `reg`, in the units of the data.
    init : {"auto", "k-means++", "k-means||", "random", "random-partition"} or array_like
        The initialization method, or the (k, d) initial means. ``"auto"`` uses a k-means fit.
    init_covariances, init_proportions : array_like, optional
        In the shapes of `MixtureFit.covariances` and `MixtureFit.proportions`. By default they
        are estimated from the rows nearest to each initial mean.
    tol : float
        Stop once an iteration changes the mean log density by at most this value.
    weights, n_init, max_iter, rng, progress
        See `kmeans`.

    Returns
    -------
    MixtureFit

    Examples
    --------
    >>> fit = xc.gaussian_mixture([[0], [2], [50], [56]], 2, init=[[0], [50]])
    >>> fit.centers.tolist(), fit.covariances.round(2).tolist()
    ([[1.0], [53.0]], [[[1.0]], [[9.0]]])
    """
    covariance = "diag" if covariance == "diagonal" else covariance
    check_choice("covariance", covariance, COVARIANCE_TYPES)
    criteria, generator = check_stopping_criteria(max_iter, tol), create_generator(rng)
    reg, n_init = check_non_negative("reg", reg), check_count("n_init", n_init)
    with (
        use_compute_context(X),
        track_progress(progress) as report_progress,
        HOST.use_exact_matmul(),
    ):
        dataset = create_fit_dataset(X, weights, "euclidean", None)
        k, scale = check_k(dataset, k), dataset.scaling.scale
        init = check_init(dataset, k, init)
        init_proportions = _check_init_proportions(init_proportions, k)
        init_factors = _check_init_covariances(init_covariances, dataset, k, covariance)
        has_init_gaussians = init_proportions is not None or init_factors is not None
        variances = compute_feature_variances(dataset)
        regularizer = _create_regularizer(dataset, reg, reg_covar)

        def initialize_parameters() -> MixtureParameters:
            centers = _initialize_means(
                dataset, k, init, generator, report_progress, allow_empty=has_init_gaussians
            )
            if has_init_gaussians and centers.shape[0] < k:
                raise ParameterValueError(
                    "k", f"must be at most the number of distinct rows, {centers.shape[0]}, got {k}"
                )
            parameters = initialize_mixture(dataset, centers, covariance, variances, regularizer)
            gaussians = parameters.gaussians
            if init_proportions is not None:
                gaussians = replace(gaussians, proportions=init_proportions)
            if init_factors is not None:
                gaussians = replace(gaussians, factors=init_factors)
            return parameters._replace(gaussians=gaussians)

        runs = (
            run_em(dataset, initialize_parameters(), criteria, report_progress)
            for _ in range(n_init if isinstance(init, str) else 1)
        )
        best_run, gaussians = max(runs, key=lambda run: run[0].objective)
        warn_if_too_few_clusters(k, len(best_run.centers), dataset.row_noun)
        log_likelihood, n_effective_rows = best_run.history[-1], dataset.n_effective_rows
        total_weight = dataset.total_weight / dataset.scaling.weight_scale
        bic, aic = compute_information_criteria(
            gaussians, log_likelihood * (n_effective_rows / total_weight), n_effective_rows
        )
        labels = None
        if dataset.needs_labels:
            components = gaussians.to_components(best_run.centers)
            labels = dataset.export_labels(dataset.predict_components(components)[0])
        return MixtureFit(
            labels=labels,
            centers=dataset.scaling.export_centers(best_run.centers),
            converged=best_run.converged,
            history=best_run.history,
            log_likelihood=log_likelihood,
            bic=bic,
            aic=aic,
            _gaussians=gaussians.convert_units(1 / scale),
            _total_weight=total_weight,
            _n_effective_rows=n_effective_rows,
        )


def compute_information_criteria(
    gaussians: Gaussians, log_likelihood: float, n_rows: float
) -> tuple[float, float]:
    """Return the BIC and the AIC, given the total `log_likelihood` of `n_rows` rows."""
    penalties_per_parameter = math.log(n_rows), 2
    bic, aic = (
        gaussians.n_parameters * penalty - 2 * log_likelihood for penalty in penalties_per_parameter
    )
    return bic, aic


def _initialize_means(
    dataset: Dataset,
    k: int,
    init: Any,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
    *,
    allow_empty: bool,
) -> Array:
    """Return up to k means, each of which is the nearest mean of some row.

    With `allow_empty`, an array `init` is returned unchanged, even if a cluster would be empty.
    """
    if not isinstance(init, str) and allow_empty:
        return init
    if isinstance(init, str) and init == "auto":
        return fit_kmeans_centers(dataset, k, rng, report_progress)
    return LloydState(dataset, initialize_centers(dataset, k, init, rng, report_progress)).centers


def _as_host_floats(values: Any, name: str) -> Array:
    values = to_numpy(as_numeric_array(values, name)).astype(np.float64)
    check_finite_range(values, name)
    return values


def _create_regularizer(dataset: Dataset, reg: float, reg_covar: Any) -> Regularizer:
    if callable(reg_covar):  # Image segmentation passes its own regularizer.
        return cast(Regularizer, reg_covar)
    if reg_covar is None:
        return lambda variances: reg * variances.cap_overall_variances(_MAX_VARIANCE_RATIO)
    reg_covar = _as_host_floats(reg_covar, "reg_covar")
    n_features, scale = dataset.n_features, dataset.scaling.scale
    if reg_covar.shape not in ((), (n_features,)) or (reg_covar < 0).any():
        raise ParameterValueError(
            "reg_covar",
            "must be one non-negative variance, or one for each feature "
            f"(n_features={n_features}), got {reg_covar}",
        )
    return lambda _: np.full(n_features, reg_covar * scale * scale)


def _check_init_proportions(proportions: Any, k: int) -> Array | None:
    """Return the (k,) proportions, normalized to sum to 1."""
    if proportions is None:
        return None
    proportions = _as_host_floats(proportions, "init_proportions")
    if proportions.shape != (k,) or (proportions < 0).any() or not proportions.any():
        raise ParameterValueError(
            "init_proportions", f"must be {k} non-negative numbers, not all 0, got {proportions}"
        )
    return proportions / proportions.sum()


def _check_init_covariances(
    covariances: Any, dataset: Dataset, k: int, covariance: str
) -> Array | None:
    """Return the `Gaussians.factors` of `covariances`, in the dataset's scaled units."""
    if covariances is None:
        return None
    name = "init_covariances"
    covariances = _as_host_floats(covariances, name)
    covariances = expand_covariances(covariance, covariances, k, dataset.n_features, name)
    try:
        factors = Gaussians.from_covariances(covariance, None, covariances).factors
    except np.linalg.LinAlgError:
        raise ParameterValueError(name, "must be positive definite") from None
    return factors / dataset.scaling.scale
