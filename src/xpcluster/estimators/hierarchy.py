"""The agglomerative clustering estimator."""

import math
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin

from xpcluster.algorithms.hierarchy import linkage
from xpcluster.arrays.context import to_numpy
from xpcluster.arrays.options import check_non_negative
from xpcluster.estimators.inputs import (
    METRIC_ALIASES,
    broadcast_weights,
    is_precomputed,
    reject_unsupported,
    validate_input,
)
from xpcluster.picklable import Picklable


class AgglomerativeClustering(Picklable, ClusterMixin, BaseEstimator):  # type: ignore[misc]
    """`linkage`, with the parameters and attributes of scikit-learn's class of this name.

    ``linkage`` may be any method of `linkage`, and ``tree_`` is the `Tree`. The full tree and
    ``distances_`` are always computed. ``connectivity`` and ``memory`` must be None.

    Examples
    --------
    >>> xc.AgglomerativeClustering(2).fit_predict([[0], [1], [10], [11]]).tolist()
    [0, 0, 1, 1]
    """

    __module__ = "xpcluster"

    def __init__(
        self,
        n_clusters: int | None = 2,
        *,
        metric: Any = "euclidean",
        memory: Any = None,
        connectivity: Any = None,
        compute_full_tree: bool | str = "auto",
        linkage: str = "ward",
        distance_threshold: float | None = None,
        compute_distances: bool = False,
    ) -> None:
        self.n_clusters, self.metric, self.memory = n_clusters, metric, memory
        self.connectivity, self.compute_full_tree = connectivity, compute_full_tree
        self.linkage, self.distance_threshold = linkage, distance_threshold
        self.compute_distances = compute_distances

    def fit(self, X: Any, y: Any = None, *, weights: Any = None) -> Self:
        """Build the tree, and cut it into flat clusters."""
        reject_unsupported(self, connectivity=self.connectivity, memory=self.memory)
        if (self.n_clusters is None) == (self.distance_threshold is None):
            raise ValueError(
                "exactly one of n_clusters and distance_threshold must be None, got "
                f"n_clusters={self.n_clusters!r} and distance_threshold={self.distance_threshold!r}"
            )
        X, metric = validate_input(self, X, reset=True, ensure_min_samples=2), self.metric
        data, metric_name = (
            (metric(X), "precomputed")
            if callable(metric)
            else (X, METRIC_ALIASES.get(metric, metric))
        )
        self.tree_ = tree = linkage(
            data, self.linkage, metric=metric_name, weights=broadcast_weights(weights, X)
        )
        if self.n_clusters is not None:
            self.labels_ = tree.cut(self.n_clusters)
        elif threshold := check_non_negative("distance_threshold", self.distance_threshold):
            # scikit-learn's threshold is exclusive, but `height` is inclusive.
            self.labels_ = tree.cut(height=math.nextafter(threshold, 0))
        else:
            self.labels_ = tree.cut(X.shape[0])
        self.n_clusters_, self.n_leaves_ = int(to_numpy(self.labels_).max()) + 1, X.shape[0]
        self.children_ = tree.matrix[:, :2].astype(np.intp)
        self.distances_ = tree.matrix[:, 2].copy()
        self.n_connected_components_ = 1
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = is_precomputed(self.metric)
        return tags
