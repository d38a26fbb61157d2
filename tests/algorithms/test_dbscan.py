"""Test DBSCAN against scikit-learn and on inputs with known labels."""

import numpy as np
import pytest

pytest.importorskip("sklearn")

from scipy.spatial.distance import cdist, pdist
from sklearn.cluster import DBSCAN
from sklearn.datasets import load_iris

import xpcluster as xc
from tests.support.allocations import measure_peak_bytes
from tests.support.reference import assert_equal, create_rng, is_same_partition, make_column

#: Moves `eps` just above a pairwise distance, so that rounding cannot change any neighborhood.
EPS_FACTOR = 1.00001
DEFAULT_MIN_SAMPLES = 5


def make_variable_density_blobs(n_rows, n_features):
    n_clusters = 7
    noise = create_rng(0).normal(size=(n_rows, n_features))
    noise_scales = create_rng(1).uniform(0.5, 1.5, (n_rows, 1))
    centers = 4 * create_rng(2).normal(size=(n_clusters, n_features))
    return noise * noise_scales + centers[np.arange(n_rows) % n_clusters]


def assert_matches_scikit_learn(fit, distances, eps, min_samples, weights=None):
    """Compare core and noise rows, and check that border rows join their nearest core row."""
    expected = DBSCAN(eps, min_samples=min_samples, metric="precomputed").fit(
        distances, sample_weight=weights
    )
    is_core, labels = xc.to_numpy(fit.core), xc.to_numpy(fit.labels)
    assert_equal(np.flatnonzero(is_core), expected.core_sample_indices_)
    assert_equal(labels[is_core], expected.labels_[is_core])
    core_distances = distances[:, is_core]
    assert_equal(
        labels, np.where(expected.labels_ < 0, -1, labels[is_core][core_distances.argmin(axis=1)])
    )
    assert fit.k == expected.labels_.max() + 1
    assert 0 < is_core.sum() < len(is_core)


@pytest.mark.parametrize(
    ("n_rows", "n_features"), [(40, 1), (1300, 2), (700, 5), (600, 20), (500, 40)]
)
@pytest.mark.parametrize("eps_quantile", [0.003, 0.05])
def test_labels_and_core_rows_match_scikit_learn(kernel_backend, n_rows, n_features, eps_quantile):
    X = make_variable_density_blobs(n_rows, n_features)
    eps = np.quantile(pdist(X), eps_quantile) * EPS_FACTOR
    min_samples = 2 + int(n_rows * eps_quantile)
    assert_matches_scikit_learn(
        xc.dbscan(kernel_backend(X), eps, min_samples=min_samples), cdist(X, X), eps, min_samples
    )


def test_labels_are_correct_on_every_backend(backend):
    fit = xc.dbscan(backend(make_column([0, 1, 2, 10, 20, 21, 22], "f4")), eps=1.5, min_samples=3)
    assert_equal(fit.labels, [0, 0, 0, -1, 1, 1, 1])
    assert backend.owns_array(fit.labels)
    assert backend.owns_array(fit.core)


@pytest.mark.parametrize(
    ("metric", "metric_params"),
    [
        ("cityblock", {"w": np.arange(4)}),
        ("chebyshev", {}),
        ("minkowski", {"p": 3}),
        ("cosine", {}),
        ("mahalanobis", {"VI": np.eye(4) + 0.5}),
    ],
)
def test_weighted_fit_with_other_metrics_matches_scikit_learn(
    kernel_backend, metric, metric_params
):
    X, weights = (
        make_variable_density_blobs(n_rows=300, n_features=4),
        create_rng(3).uniform(0.1, 2, 300),
    )
    distances = cdist(X, X, metric, **metric_params).clip(0)
    eps = np.quantile(distances, 0.02) * EPS_FACTOR
    fit = xc.dbscan(
        kernel_backend(X), eps, weights=weights, metric=metric, metric_params=metric_params
    )
    assert_matches_scikit_learn(fit, distances, eps, DEFAULT_MIN_SAMPLES, weights)


def test_accepts_precomputed_distances_callable_metric_and_sets():
    X, eps = make_variable_density_blobs(n_rows=200, n_features=3), 1.1
    for inputs, metric in (cdist(X, X), "precomputed"), (pdist(X), "precomputed"), (X, cdist):
        assert_matches_scikit_learn(
            xc.dbscan(inputs, eps, metric=metric), cdist(X, X), eps, DEFAULT_MIN_SAMPLES
        )
    sets = [{1, 2}, {1, 2, 3}, {9}]
    assert_equal(xc.dbscan(sets, eps=0.4, min_samples=2, metric="jaccard").labels, [0, 0, -1])


@pytest.mark.parametrize("eps", [0.2, 0.3, 0.4, 0.5, 0.6])
def test_neighbors_at_exactly_eps_match_scikit_learn(eps):
    X = load_iris().data
    for kernels in "auto", "portable":
        with xc.config(kernels=kernels):
            assert_equal(
                np.flatnonzero(xc.dbscan(X, eps).core), DBSCAN(eps).fit(X).core_sample_indices_
            )


@pytest.mark.parametrize("n_features", [2, 40])
def test_partition_is_invariant_to_row_order(kernel_backend, n_features):
    X = np.pad(create_rng(0).integers(30, size=(600, 2)), ((0, 0), (0, n_features - 2))).astype(
        float
    )
    order = create_rng(1).permutation(600)
    labels = xc.to_numpy(xc.dbscan(kernel_backend(X), eps=1).labels)
    assert is_same_partition(xc.dbscan(kernel_backend(X[order]), eps=1).labels, labels[order])


def test_tied_border_row_joins_core_row_with_smallest_coordinates(kernel_backend):
    X = make_column([4, 4, 3, 2, 1, 0, 0])
    assert_equal(xc.dbscan(kernel_backend(X), eps=1, min_samples=4).labels, [0, 0, 0, 1, 1, 1, 1])


def test_zero_weight_row_does_not_connect_clusters(kernel_backend):
    fit = xc.dbscan(
        kernel_backend(make_column([0, 1, 2, 9])), eps=1, min_samples=3, weights=[3, 0, 3, 0]
    )
    assert_equal(fit.labels, [0, 0, 1, -1])
    assert_equal(fit.core, [True, False, True, False])
    # Weights that sum to min_samples only up to rounding still make core rows.
    assert (
        xc.dbscan(kernel_backend(np.zeros((10, 1))), eps=0, min_samples=1, weights=[0.1] * 10).k
        == 1
    )


@pytest.mark.parametrize("scale", [1e-200, 1e-30, 1e30, 1e200])
def test_labels_are_invariant_to_scale(kernel_backend, scale):
    X = (1e9 + make_column([0, 1, 2, 10, 20, 21])) * scale
    assert_equal(
        xc.dbscan(kernel_backend(X), 1.5 * scale, min_samples=2).labels, [0, 0, 0, -1, 1, 1]
    )


def test_isolated_rows_are_noise_and_single_row_can_be_a_cluster(kernel_backend):
    assert repr(xc.dbscan(kernel_backend(np.eye(3)), eps=0.1)) == "DBSCANFit(k=0, rows=3, noise=3)"
    assert_equal(xc.dbscan(kernel_backend([[1.0]]), eps=1e300, min_samples=1).labels, [0])


@pytest.mark.parametrize(("kernels", "n_rows"), [("auto", 60_000), ("portable", 6000)])
def test_memory_is_linear_for_dense_neighborhoods(kernels, n_rows):
    X, steps = create_rng(0).random((n_rows, 2)) + 5 * (np.arange(n_rows) % 2)[:, None], []
    with xc.config(kernels=kernels, threads=2):
        xc.dbscan(X[:99], eps=0.5)  # Compile the kernels before measuring.
        fit, peak_bytes = measure_peak_bytes(
            xc.dbscan, X, eps=0.5, progress=lambda progress: steps.append(progress.step)
        )
    assert peak_bytes < 20e6
    assert_equal(fit.labels, np.arange(n_rows) % 2)
    assert steps == sorted(steps)
    assert steps[-1] == 100  # Percent.


def test_estimator_matches_scikit_learn_on_birch1(data_directory):
    X = np.loadtxt(data_directory / "points/birch1.data.gz")
    actual, expected = (
        estimator_class(eps=8000, min_samples=30).fit(X) for estimator_class in (xc.DBSCAN, DBSCAN)
    )
    core_indices = expected.core_sample_indices_
    assert_equal(actual.core_sample_indices_, core_indices)
    assert_equal(actual.components_, expected.components_)
    assert_equal(actual.labels_[core_indices], expected.labels_[core_indices])
    assert_equal(actual.labels_ < 0, expected.labels_ < 0)


def test_mahalanobis_ignores_row_order_and_zero_weight_rows():
    X, order = create_rng(4).integers(12, size=(60, 2)) * 1.0, create_rng(4).permutation(60)
    labels = xc.dbscan(X, eps=0.51, metric="mahalanobis").labels
    assert is_same_partition(
        xc.dbscan(X[order], eps=0.51, metric="mahalanobis").labels, labels[order]
    )
    X_with_outlier = np.r_[X, [[1e3, 0]]]
    options = {"weights": np.r_[np.ones(60), 0], "metric": "mahalanobis"}
    assert_equal(
        xc.dbscan(X_with_outlier, eps=0.51, **options).core[:60],
        xc.dbscan(X, eps=0.51, metric="mahalanobis").core,
    )
    assert xc.silhouette(X_with_outlier, [*labels, 0], **options) == pytest.approx(
        xc.silhouette(X, labels, metric="mahalanobis")
    )
    # float32 weights that sum to min_samples only up to rounding still make core rows.
    assert xc.dbscan(np.zeros((10, 1)), eps=1, min_samples=7, weights=np.full(10, 0.7, "f4")).k == 1
