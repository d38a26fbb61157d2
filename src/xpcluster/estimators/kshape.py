"""The k-Shape estimator."""

from dataclasses import replace
from typing import Any, Self

from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_is_fitted

from xpcluster.algorithms.kshape import kshape
from xpcluster.arrays.context import Array
from xpcluster.estimators.inputs import (
    broadcast_weights,
    check_n_clusters,
    convert_random_state,
    translate_parameter_names,
    validate_input,
)
from xpcluster.picklable import Picklable


class KShape(Picklable, ClusterMixin, BaseEstimator):  # type: ignore[misc]
    """`kshape` as a scikit-learn estimator. It also accepts tslearn's (n, length, 1) arrays.

    Examples
    --------
    >>> model = xc.KShape(2, random_state=0).fit([[0, 5, 0, 0], [0, 9, 0, 0], [1, 2, 3, 4]])
    >>> round(model.inertia_, 9)
    0.0
    """

    __module__ = "xpcluster"

    def __init__(
        self,
        n_clusters: int = 3,
        *,
        init: Any = "k-means++",
        n_init: int = 1,
        max_iter: int = 100,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.n_clusters, self.init, self.n_init = n_clusters, init, n_init
        self.max_iter, self.tol = max_iter, tol
        self.verbose, self.random_state = verbose, random_state

    @translate_parameter_names()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the centers."""
        X = validate_input(self, _squeeze_channel_axis(X), reset=True)
        check_n_clusters(X, "n_clusters", self.n_clusters)
        self._result = fit = kshape(
            X,
            self.n_clusters,
            weights=broadcast_weights(sample_weight, X),
            init=_squeeze_channel_axis(self.init),
            n_init=self.n_init,
            max_iter=self.max_iter,
            tol=self.tol,
            rng=convert_random_state(self.random_state),
            progress=bool(self.verbose),
        )
        self.cluster_centers_, self.labels_ = fit.centers, fit.labels
        self.inertia_, self.n_iter_ = fit.inertia, fit.n_iter
        return self

    def predict(self, X: Any) -> Array:
        """Return the index of the nearest center for each series."""
        check_is_fitted(self)
        fit = replace(self._result, centers=self.cluster_centers_)
        return fit.predict(validate_input(self, _squeeze_channel_axis(X), reset=False))


def _squeeze_channel_axis(X: Any) -> Any:
    return X[..., 0] if tuple(getattr(X, "shape", ()))[2:] == (1,) else X
