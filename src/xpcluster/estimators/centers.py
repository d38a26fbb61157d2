"""The k-means and fuzzy c-means estimators."""

from dataclasses import replace
from typing import Any, Self

from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from xpcluster.algorithms.fuzzy import fuzzy_cmeans
from xpcluster.algorithms.kmeans import kmeans
from xpcluster.arrays.context import Array
from xpcluster.arrays.options import check_choice
from xpcluster.estimators.inputs import (
    broadcast_weights,
    check_n_clusters,
    convert_random_state,
    translate_parameter_names,
    validate_input,
)
from xpcluster.picklable import Picklable


class _BaseKMeans(
    Picklable,
    ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    ClusterMixin,  # type: ignore[misc]
    BaseEstimator,  # type: ignore[misc]
):
    @translate_parameter_names()
    def _fit_centers(self, fit_function: Any, X: Any, sample_weight: Any, **options: Any) -> Any:
        X = validate_input(self, X, reset=True)
        check_n_clusters(X, "n_clusters", self.n_clusters)
        init, n_init = self.init, self.n_init
        if isinstance(n_init, str) and check_choice("n_init", n_init, ("auto",)):
            n_init = 10 if callable(init) or (isinstance(init, str) and "random" in init) else 1
        initializations = [init]
        if callable(init):
            random_state = check_random_state(self.random_state)
            initializations = [
                init(X, self.n_clusters, random_state=random_state) for _ in range(n_init)
            ]
        options |= {
            "weights": broadcast_weights(sample_weight, X),
            "metric": self.metric,
            "metric_params": self.metric_params,
            "n_init": 1 if callable(init) else n_init,
            "max_iter": self.max_iter,
            "tol": self.tol,
            "rng": convert_random_state(self.random_state),
            "progress": bool(self.verbose),
        }
        fits = (
            fit_function(X, self.n_clusters, init=initialization, **options)
            for initialization in initializations
        )
        self._result = result = min(fits, key=lambda fit: fit.history[-1])
        self.cluster_centers_, self.labels_ = result.centers, result.labels
        self.n_iter_ = result.n_iter
        self._n_features_out = result.centers.shape[0]
        return result

    def predict(self, X: Any) -> Array:
        """Return the index of the nearest center for each row."""
        return self._build_fit().predict(validate_input(self, X, reset=False))

    def transform(self, X: Any) -> Array:
        """Return the distance from each row to each center."""
        return self._build_fit().distances(validate_input(self, X, reset=False))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negative objective on `X`, so that higher is better."""
        fit, X = self._build_fit(), validate_input(self, X, reset=False)
        return -float(fit.objective_on(X, broadcast_weights(sample_weight, X)))

    def _build_fit(self) -> Any:
        """Return the fit with the current `cluster_centers_`, which callers may have modified."""
        check_is_fitted(self)
        return replace(self._result, centers=self.cluster_centers_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class KMeans(_BaseKMeans):
    """`kmeans`, with the parameters and attributes of scikit-learn's ``KMeans``.

    See `kmeans` for ``metric``, ``metric_params`` and ``refine``. ``algorithm`` does not affect
    the labels, and is ignored. ``X`` is never modified, regardless of ``copy_x``.

    Examples
    --------
    >>> xc.KMeans(2, random_state=0).fit([[0], [1], [10], [11]]).inertia_
    1.0
    """

    __module__ = "xpcluster"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        metric: str = "euclidean",
        metric_params: dict[str, Any] | None = None,
        refine: bool | None = None,
    ) -> None:
        self.n_clusters, self.init, self.n_init = n_clusters, init, n_init
        self.max_iter, self.tol, self.verbose = max_iter, tol, verbose
        self.random_state, self.copy_x, self.algorithm = random_state, copy_x, algorithm
        self.metric, self.metric_params, self.refine = metric, metric_params, refine

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the centers."""
        check_choice("algorithm", self.algorithm, ("lloyd", "elkan"))
        self.inertia_ = self._fit_centers(kmeans, X, sample_weight, refine=self.refine).inertia
        return self


class FuzzyCMeans(_BaseKMeans):
    """`fuzzy_cmeans` as a scikit-learn estimator.

    It has the interface of `KMeans`, plus ``predict_proba``. The attributes ``m_``, ``objective_``
    and ``partition_coefficient_`` replace ``inertia_``.

    Examples
    --------
    >>> model = xc.FuzzyCMeans(2, init=[[0], [8]]).fit([[0], [0], [8], [8]])
    >>> model.predict_proba([[4]]).tolist()
    [[0.5, 0.5]]
    """

    __module__ = "xpcluster"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        m: float | str = "auto",
        init: Any = "auto",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        metric: str = "euclidean",
        metric_params: dict[str, Any] | None = None,
    ) -> None:
        self.n_clusters, self.m, self.init, self.n_init = n_clusters, m, init, n_init
        self.max_iter, self.tol, self.verbose = max_iter, tol, verbose
        self.random_state, self.metric, self.metric_params = random_state, metric, metric_params

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the centers."""
        result = self._fit_centers(fuzzy_cmeans, X, sample_weight, m=self.m)
        self.m_, self.objective_ = result.m, result.objective
        self.partition_coefficient_ = result.partition_coefficient
        return self

    def predict_proba(self, X: Any) -> Array:
        """Return the membership of each row in each cluster."""
        return self._build_fit().memberships(validate_input(self, X, reset=False))
