"""The Gaussian mixture estimator."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from xpcluster.algorithms.gaussians import (
    COVARIANCE_TYPES,
    Gaussians,
    compact_covariances,
    expand_covariances,
)
from xpcluster.algorithms.mixture import (
    MixtureFit,
    compute_information_criteria,
    gaussian_mixture,
    get_gaussians,
    get_total_weight,
    replace_components,
)
from xpcluster.arrays.context import Array, get_context, to_numpy
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.lazy import resolve_chunk_sizes
from xpcluster.arrays.options import check_choice, check_count
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.estimators.inputs import (
    broadcast_weights,
    check_n_clusters,
    convert_random_state,
    translate_parameter_names,
    validate_input,
)
from xpcluster.exceptions import ParameterValueError
from xpcluster.picklable import Picklable

#: scikit-learn's ``init_params`` -> the ``init`` of `gaussian_mixture`.
_INIT_METHODS = {
    "kmeans": "auto",
    "k-means++": "k-means++",
    "random": "random-partition",
    "random_from_data": "random",
}


class GaussianMixture(Picklable, DensityMixin, BaseEstimator):  # type: ignore[misc]
    """`gaussian_mixture`, with the parameters, attributes and methods of scikit-learn's class.

    ``reg_covar`` is an absolute variance. The default, None, adds a fraction of each feature's
    variance instead: see ``reg`` in `gaussian_mixture`.

    Examples
    --------
    >>> model = xc.GaussianMixture(2, means_init=[[0], [50]]).fit([[0], [2], [50], [56]])
    >>> model.means_.tolist(), model.weights_.tolist()
    ([[1.0], [53.0]], [0.5, 0.5])
    """

    __module__ = "xpcluster"

    weights_: Array
    means_: Array
    covariances_: Array

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float | None = None,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components, self.covariance_type = n_components, covariance_type
        self.tol, self.reg_covar, self.max_iter, self.n_init = tol, reg_covar, max_iter, n_init
        self.init_params, self.weights_init = init_params, weights_init
        self.means_init, self.precisions_init = means_init, precisions_init
        self.random_state, self.warm_start = random_state, warm_start
        self.verbose, self.verbose_interval = verbose, verbose_interval

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixture."""
        self.fit_predict(X, sample_weight=sample_weight)
        return self

    @translate_parameter_names(
        init="means_init", init_covariances="precisions_init", init_proportions="weights_init"
    )
    @release_memory_on_error
    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit the mixture, and return the index of the most probable component for each row."""
        is_warm_start = self.warm_start and hasattr(self, "means_")
        X = validate_input(self, X, reset=not is_warm_start, ensure_min_samples=2)
        check_n_clusters(X, "n_components", self.n_components)
        check_choice("covariance_type", self.covariance_type, COVARIANCE_TYPES)
        if is_warm_start:
            init, covariances, proportions = self.means_, self.covariances_, self.weights_
        else:
            init, covariances, proportions = self._convert_init_parameters()
        self._result = fit = gaussian_mixture(
            X,
            self.n_components,
            covariance=self.covariance_type,
            reg_covar=self.reg_covar,
            weights=broadcast_weights(sample_weight, X),
            init=init,
            init_covariances=covariances,
            init_proportions=proportions,
            n_init=self.n_init,
            max_iter=self.max_iter,
            tol=self.tol,
            rng=convert_random_state(self.random_state),
            progress=bool(self.verbose),
        )
        precision_factors, context = get_gaussians(fit).factors, get_context(fit.centers)
        with use_compute_context(fit.centers), np.errstate(over="ignore", invalid="ignore"):
            precisions = (
                precision_factors * precision_factors
                if precision_factors.shape[1] == 1
                else precision_factors @ precision_factors.mT
            )
            self.precisions_cholesky_, self.precisions_ = (
                context.transfer(
                    compact_covariances(fit.covariance, matrices).copy(), fit.centers.dtype
                )
                for matrices in (precision_factors, precisions)
            )
        self.weights_, self.means_ = fit.proportions, fit.centers
        self.covariances_ = fit.covariances
        self.converged_, self.n_iter_ = fit.converged, fit.n_iter
        self.lower_bounds_ = [value / get_total_weight(fit) for value in fit.history]
        self.lower_bound_ = self.lower_bounds_[-1]
        if not fit.converged:
            message = (
                f"the fit did not converge with max_iter={self.max_iter} and tol={self.tol}: "
                "increase one of them"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return fit.labels

    def predict(self, X: Any) -> Array:
        """Return the index of the most probable component for each row."""
        return self._build_fit().predict(validate_input(self, X, reset=False))

    def predict_proba(self, X: Any) -> Array:
        """Return the posterior probability of each component for each row."""
        return self._build_fit().memberships(validate_input(self, X, reset=False))

    def score_samples(self, X: Any) -> Array:
        """Return the log density of each row."""
        return self._build_fit().log_density(validate_input(self, X, reset=False))

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log density of the rows."""
        _, log_likelihood, n_rows = self._evaluate_likelihood(X)
        return log_likelihood / n_rows

    def bic(self, X: Any) -> float:
        """Return the Bayesian information criterion on `X`. Lower is better."""
        return compute_information_criteria(*self._evaluate_likelihood(X))[0]

    def aic(self, X: Any) -> float:
        """Return the Akaike information criterion on `X`. Lower is better."""
        return compute_information_criteria(*self._evaluate_likelihood(X))[1]

    def sample(self, n_samples: int = 1) -> tuple[Array, Array]:
        """Return random rows and their component labels as NumPy arrays, sorted by component."""
        fit, random_state = self._build_fit(), check_random_state(self.random_state)
        gaussians, means = get_gaussians(fit), to_numpy(fit.centers)
        counts = random_state.multinomial(
            check_count("n_samples", n_samples), gaussians.proportions
        )
        rows_by_component = []
        for mean, factor, count in zip(means, gaussians.factors, counts, strict=True):
            noise = random_state.standard_normal((count, len(mean)))
            rows_by_component.append(
                mean + (noise @ np.linalg.inv(factor) if factor[1:].size else noise / factor)
            )
        return np.concatenate(rows_by_component).astype(means.dtype), np.arange(len(counts)).repeat(
            counts
        )

    def _convert_init_parameters(self) -> tuple[Any, Any, Any]:
        """Return `init`, `init_covariances` and `init_proportions` for `gaussian_mixture`."""
        init_method = _INIT_METHODS[check_choice("init_params", self.init_params, _INIT_METHODS)]
        covariances = None
        if self.precisions_init is not None:
            precisions = to_numpy(self.precisions_init).astype(np.float64)
            are_full_matrices = self.covariance_type in ("full", "tied")
            if not (
                (np.linalg.eigvalsh(precisions) if are_full_matrices else precisions) > 0
            ).all():
                raise ParameterValueError("precisions_init", "must be positive definite")
            covariances = np.linalg.inv(precisions) if are_full_matrices else 1 / precisions
        init = init_method if self.means_init is None else self.means_init
        return init, covariances, self.weights_init

    def _build_fit(self) -> MixtureFit:
        """Return the fit with the current fitted attributes, which callers may have modified."""
        check_is_fitted(self)
        covariance_type, attribute_name = self.covariance_type, "precisions_cholesky_"
        factors, proportions = (
            to_numpy(x).astype(np.float64) for x in (self.precisions_cholesky_, self.weights_)
        )
        k, n_features = self.means_.shape
        factors = expand_covariances(covariance_type, factors, k, n_features, attribute_name)
        gaussians = Gaussians(covariance_type, proportions / proportions.sum(), factors)
        return replace_components(self._result, self.means_, gaussians)

    def _evaluate_likelihood(self, X: Any) -> tuple[Gaussians, float, int]:
        """Return the mixture parameters, the log-likelihood of `X`, and its row count."""
        fit, X = self._build_fit(), validate_input(self, X, reset=False)
        return get_gaussians(fit), fit.objective_on(X), resolve_chunk_sizes(X).shape[0]
