"""Test k-means and fuzzy c-means with non-Euclidean metrics against NumPy references."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest

pytest.importorskip("scipy")

from scipy.spatial.distance import cdist

import xpcluster as xc
from tests.support.reference import (
    assert_close,
    assert_equal,
    create_rng,
    is_same_partition,
    make_blobs,
    make_column,
    make_photo,
)


def normalize_rows(X):
    return X / np.linalg.norm(X, axis=1, keepdims=True)


def compute_costs(metric, X, centers):
    """Return the (n, k) row-to-center costs that a fit with `metric` minimizes."""
    if metric == "mahalanobis":
        return cdist(X, centers, metric, VI=np.linalg.inv(np.cov(X.T))) ** 2
    return cdist(X, centers, {"manhattan": "cityblock"}.get(metric, metric))


#: For each metric, the function that returns the minimum-cost center of a cluster's rows.
CENTER_RULES = {
    "cosine": lambda rows: normalize_rows(normalize_rows(rows).sum(axis=0, keepdims=True))[0],
    "manhattan": lambda rows: np.median(rows, axis=0),
    "mahalanobis": lambda rows: rows.mean(axis=0),
}


def assert_kmeans_matches_reference(backend, metric, X, k, n_iterations, rtol):
    X_float64 = X.astype(float)
    centers = X_float64[:k]
    for _ in range(n_iterations):
        labels = compute_costs(metric, X_float64, centers).argmin(axis=1)
        centers = np.array([CENTER_RULES[metric](X_float64[labels == i]) for i in range(k)])
    fit = xc.kmeans(backend(X), k, metric=metric, init=X[:k], max_iter=n_iterations, tol=0)
    assert_close(fit.centers, centers, rtol=rtol, atol=rtol)
    assert_equal(fit.labels, compute_costs(metric, X_float64, centers).argmin(axis=1))
    assert_equal(fit.predict(backend(X)), fit.labels)
    assert fit.inertia == pytest.approx(
        compute_costs(metric, X_float64, centers).min(axis=1).sum(), rel=rtol
    )


@pytest.mark.parametrize("metric", CENTER_RULES)
def test_kmeans_matches_reference_on_every_backend(backend, metric):
    assert_kmeans_matches_reference(
        backend,
        metric,
        make_blobs(n_rows=90, spread=2, dtype="f4")[0],
        k=3,
        n_iterations=2,
        rtol=1e-4,
    )


@pytest.mark.parametrize("n_features", [3, 60])
@pytest.mark.parametrize("metric", CENTER_RULES)
def test_kmeans_iterations_match_reference(kernel_backend, metric, n_features):
    assert_kmeans_matches_reference(
        kernel_backend,
        metric,
        make_blobs(n_rows=500, n_features=n_features, spread=0.5)[0],
        k=6,
        n_iterations=8,
        rtol=1e-9,
    )


@pytest.mark.parametrize("metric", CENTER_RULES)
def test_integer_weights_equal_repeated_rows(kernel_backend, metric):
    X, weights = make_blobs(n_rows=120, spread=2)[0], create_rng(0).integers(0, 4, 120)
    options = {"metric": metric, "init": X[:4], "tol": 0}
    weighted = xc.kmeans(kernel_backend(X), 4, weights=weights, **options)
    repeated = xc.kmeans(kernel_backend(X.repeat(weights, axis=0)), 4, **options)
    assert_close(weighted.centers, repeated.centers)
    assert weighted.inertia == pytest.approx(repeated.inertia)


@pytest.mark.parametrize("n_rows", [400, 70_000])
@pytest.mark.parametrize("metric", CENTER_RULES)
def test_default_fit_recovers_clusters(metric, n_rows):
    X, true_labels = make_blobs(n_rows, n_features=5, k=4, spread=30)
    fit = xc.kmeans(
        X, 4, metric=metric, metric_params={"VI": np.eye(5)} if metric == "mahalanobis" else None
    )
    assert is_same_partition(fit.labels, true_labels)
    assert_equal(pickle.loads(pickle.dumps(fit)).predict(X), fit.labels)


def test_median_center_is_robust_to_outlier(kernel_backend):
    fit = xc.kmeans(
        kernel_backend(make_column([0, 1, 2, 3, 1e6])),
        1,
        metric="manhattan",
        weights=[1, 1, 1, 5, 1],
    )
    assert_equal(fit.centers, [[3]])


@pytest.mark.parametrize("fit_function", [xc.kmeans, xc.fuzzy_cmeans])
def test_mahalanobis_is_invariant_to_linear_transform(fit_function):
    X = make_blobs(n_rows=300, spread=3)[0]
    transform = create_rng(1).normal(size=(3, 3)) * [1e-6, 1, 1e6]
    original, transformed = (
        fit_function(x, 4, metric="mahalanobis", init=x[:4]) for x in (X, X @ transform)
    )
    assert_equal(transformed.labels, original.labels)
    assert_close(transformed.centers, original.centers @ transform, rtol=1e-6)


class FuzzyIteration(NamedTuple):
    memberships: np.ndarray
    memberships_pow_m: np.ndarray
    centers: np.ndarray


def run_fuzzy_iteration(X, costs, m):
    """Return the memberships for the (n, k) row-to-center `costs`, and the updated centers."""
    memberships = 1 / ((costs[:, :, None] / costs[:, None, :]) ** (1 / (m - 1))).sum(axis=2)
    memberships_pow_m = memberships**m
    return FuzzyIteration(
        memberships,
        memberships_pow_m,
        memberships_pow_m.T @ X / memberships_pow_m.sum(axis=0)[:, None],
    )


@pytest.mark.parametrize("metric", ["cosine", "mahalanobis"])
def test_fuzzy_iterations_match_reference(backend, metric):
    X = make_blobs(n_rows=90, spread=3, dtype="f4")[0]
    rows = normalize_rows(X.astype(float)) if metric == "cosine" else X.astype(float)
    centers = init = X[:3] + 0.5
    m = 1.7
    for _ in range(3):
        centers = run_fuzzy_iteration(rows, compute_costs(metric, rows, centers), m).centers
    fit = xc.fuzzy_cmeans(backend(X), 3, m=m, metric=metric, init=init, max_iter=3, tol=0)
    memberships, memberships_pow_m, _ = run_fuzzy_iteration(
        rows, compute_costs(metric, rows, centers), m
    )
    assert_close(fit.centers, normalize_rows(centers) if metric == "cosine" else centers, atol=1e-4)
    assert_close(fit.memberships(backend(X)), memberships, atol=1e-4)
    assert fit.objective == pytest.approx(
        (memberships_pow_m * compute_costs(metric, rows, centers)).sum(), rel=1e-4
    )


def test_gustafson_kessel_iterations_match_reference(backend):
    X = make_blobs(n_rows=90, n_features=2, k=3, spread=3, dtype="f4")[0]
    centers, norm_matrices = X[:3] + 0.5, np.tile(np.eye(2), (3, 1, 1))
    options = {"m": 2, "metric": "gustafson-kessel", "init": centers, "max_iter": 3, "tol": 0}
    fit = xc.fuzzy_cmeans(backend(X), 3, **options)

    def compute_squared_distances():
        return np.einsum(
            "nka,kab,nkb->nk", X[:, None] - centers, norm_matrices, X[:, None] - centers
        )

    for _ in range(3):
        _, memberships_pow_m, centers = run_fuzzy_iteration(X, compute_squared_distances(), m=2)
        scatter_matrices = np.einsum(
            "nk,nka,nkb->kab", memberships_pow_m, X[:, None] - centers, X[:, None] - centers
        )
        norm_matrices = (
            np.linalg.inv(scatter_matrices)
            * np.sqrt(np.linalg.det(scatter_matrices))[:, None, None]
        )
    assert_close(fit.centers, centers, atol=1e-4)
    assert_close(fit.norms, norm_matrices, atol=1e-4)
    assert_close(
        fit.memberships(backend(X)),
        run_fuzzy_iteration(X, compute_squared_distances(), m=2).memberships,
        atol=1e-4,
    )
    assert_equal(fit.labels, compute_squared_distances().argmin(axis=1))


def test_gustafson_kessel_recovers_elongated_clusters(kernel_backend):
    true_labels, noise = np.arange(600) % 2, create_rng(0).normal(size=(600, 2)) * [10, 0.1]
    X = noise + np.outer(true_labels, [0, 2])
    fit = xc.fuzzy_cmeans(kernel_backend(X), 2, metric="gustafson-kessel")
    assert is_same_partition(fit.labels, true_labels)
    assert (np.diff(fit.history) <= 1e-9 * fit.objective).all()


@pytest.mark.parametrize(
    "make_extra_feature",
    [lambda X: X[:, 0] > 3, lambda X: X[:, 0] * 0 + 1, lambda X: X.sum(1)],
    ids=["binary", "constant", "collinear"],
)
def test_gustafson_kessel_objective_decreases_with_degenerate_feature(make_extra_feature):
    true_labels = np.arange(300) % 3
    X = create_rng(10).normal(size=(300, 3)) + 6 * true_labels[:, None]
    fit = xc.fuzzy_cmeans(
        np.c_[X, make_extra_feature(X)], 3, m=2, metric="gustafson-kessel", tol=1e-8
    )
    assert fit.converged
    assert (np.diff(fit.history) <= 1e-8 * fit.objective).all()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("fit_function", [xc.kmeans, xc.fuzzy_cmeans])
def test_cosine_treats_parallel_rows_as_duplicates(fit_function, seed):
    directions = create_rng(9).normal(size=(2, 5))
    X = create_rng(seed).uniform(1, 9, (60, 1)) * directions[np.arange(60) % 2]
    with pytest.warns(xc.ClusterWarning, match="only 2 distinct rows"):
        assert is_same_partition(fit_function(X, 5, metric="cosine").labels, np.arange(60) % 2)


def test_gustafson_kessel_recovers_clusters_with_singular_covariance():
    X = np.c_[create_rng(0).normal(size=200), np.arange(200) % 2 * 50, np.zeros(200)]
    assert is_same_partition(xc.fuzzy_cmeans(X, 2, metric="gustafson-kessel").labels, X[:, 1])


@pytest.mark.parametrize(
    ("method", "metric"),
    [("kmeans", name) for name in CENTER_RULES] + [("fuzzy", "gustafson-kessel")],
)
def test_segment_forwards_metric(method, metric):
    image = make_photo(height=30, width=40)
    X, init = image.reshape(-1, 3), image[::10, 0]
    segmentation = xc.segment(image, 3, method=method, metric=metric, init=init, tol=0)
    fit_function = xc.kmeans if method == "kmeans" else xc.fuzzy_cmeans
    assert is_same_partition(
        segmentation.labels, fit_function(X, 3, metric=metric, init=init, tol=0).labels
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda X: xc.kmeans(X, 2, metric="cosine"),
        lambda X: xc.fuzzy_cmeans(X, 2, metric="cosine"),
        lambda X: xc.kmeans(np.eye(2), 2, metric="cosine").predict(X),
        lambda X: xc.pdist(X, metric="cosine"),
        lambda X: xc.nearest(np.eye(2), X, metric="cosine"),
        lambda X: xc.silhouette(X, [0, 0, 1], metric="cosine"),
    ],
)
def test_cosine_rejects_zero_row(call):
    with pytest.raises(ValueError, match="all zeros at row 0"):
        call([[0, 0], [1, 0], [1, 1]])


@pytest.mark.parametrize(
    ("fit_function", "metric", "message"),
    [
        (xc.kmeans, "chebyshev", "no formula gives the center"),
        (xc.kmeans, cdist, "no formula gives the center"),
        (xc.kmeans, "precomputed", "centers need coordinates"),
        (xc.kmeans, "gustafson-kessel", "only fuzzy_cmeans"),
        (xc.fuzzy_cmeans, "manhattan", "only kmeans"),
    ],
)
def test_metric_without_center_rule_is_rejected(fit_function, metric, message):
    with pytest.raises(ValueError, match=message):
        fit_function(np.eye(3), 2, metric=metric)
