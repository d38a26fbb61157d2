"""The DBSCAN estimator."""

from typing import Any, Self

from sklearn.base import BaseEstimator, ClusterMixin

from xpcluster.algorithms.dbscan import dbscan
from xpcluster.arrays.context import get_context
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.options import check_choice
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.estimators.inputs import (
    METRIC_ALIASES,
    broadcast_weights,
    is_precomputed,
    translate_parameter_names,
    validate_input,
)
from xpcluster.picklable import Picklable
from xpcluster.preprocessing.metrics import get_pairwise_spec


class DBSCAN(Picklable, ClusterMixin, BaseEstimator):  # type: ignore[misc]
    """`dbscan`, with the parameters and attributes of scikit-learn's ``DBSCAN``.

    ``algorithm``, ``leaf_size`` and ``n_jobs`` do not affect the labels, and are ignored.

    Examples
    --------
    >>> xc.DBSCAN(1.5, min_samples=2).fit_predict([[0], [1], [10]]).tolist()
    [0, 0, -1]
    """

    __module__ = "xpcluster"

    def __init__(
        self,
        eps: float = 0.5,
        *,
        min_samples: int = 5,
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.eps, self.min_samples, self.p = eps, min_samples, p
        self.metric, self.metric_params = metric, metric_params
        self.algorithm, self.leaf_size, self.n_jobs = algorithm, leaf_size, n_jobs

    @translate_parameter_names()
    @release_memory_on_error
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the core rows and their clusters."""
        check_choice("algorithm", self.algorithm, ("auto", "ball_tree", "kd_tree", "brute"))
        X, metric, params = validate_input(self, X, reset=True), self.metric, self.metric_params
        metric = (
            _vectorize_metric(metric) if callable(metric) else METRIC_ALIASES.get(metric, metric)
        )
        if "p" in get_pairwise_spec(metric).parameters and self.p is not None:
            params = {"p": self.p, **(params or {})}
        fit = dbscan(
            X,
            self.eps,
            min_samples=self.min_samples,
            weights=broadcast_weights(sample_weight, X),
            metric=metric,
            metric_params=params,
        )
        with use_compute_context(X):
            xp = get_context(X).xp
            self.labels_, (self.core_sample_indices_,) = fit.labels, xp.nonzero(fit.core)
            self.components_ = xp.take(X, self.core_sample_indices_, axis=0)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit the model and return the labels, in which -1 marks noise."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = is_precomputed(self.metric)
        return tags


def _vectorize_metric(row_metric: Any) -> Any:
    """Convert a scikit-learn metric, which takes two rows, to one that takes two blocks of rows."""
    return lambda x, y, **params: [[float(row_metric(a, b, **params)) for b in y] for a in x]
