"""Test fuzzy c-means against scikit-fuzzy, known optima and extreme values of `m`."""

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import (
    assert_close,
    assert_equal,
    compute_memberships,
    compute_squared_distances,
    create_rng,
    get_sorted_centers,
    is_same_partition,
    make_blobs,
    make_column,
)

#: The optimum of fuzzy c-means on the iris data, for k=3 and m=2.
IRIS_OBJECTIVE, IRIS_PARTITION_COEFFICIENT = 60.505711, 0.783397


def load_iris():
    return pytest.importorskip("sklearn.datasets").load_iris()


def load_digits():
    return pytest.importorskip("sklearn.datasets").load_digits()


@pytest.mark.parametrize("m", [2, 1.5, 2.7])
def test_iterations_match_scikit_fuzzy(backend, m):
    skfuzzy = pytest.importorskip("skfuzzy")
    X, _ = make_blobs(n_rows=300, n_features=3, k=4, spread=3)
    init = X[:4] + 0.1
    expected_centers, expected_memberships, *_, expected_coefficient = skfuzzy.cmeans(
        X.T, c=4, m=m, error=0, maxiter=6, init=compute_memberships(X, init, m).T
    )
    fit = xc.fuzzy_cmeans(backend(X), 4, m=m, init=init, max_iter=6, tol=0)
    tolerance = 1e-11 if backend.has_float64 else 1e-5
    assert_close(fit.centers, expected_centers, atol=tolerance)
    assert_close(fit.memberships(backend(X)), expected_memberships.T, atol=tolerance)
    assert_equal(fit.labels, expected_memberships.argmax(axis=0))
    assert fit.partition_coefficient == pytest.approx(expected_coefficient, rel=tolerance)
    expected_objective = (
        expected_memberships.T**m * compute_squared_distances(X, expected_centers)
    ).sum()
    assert fit.objective == pytest.approx(expected_objective, rel=tolerance)
    assert (fit.m, fit.n_iter, fit.converged) == (m, 6, False)


def test_default_fit_recovers_clusters_on_every_backend(backend):
    X, true_labels = make_blobs(k=3, spread=30, dtype="f4")
    fit = xc.fuzzy_cmeans(backend(X), 3)
    memberships = fit.memberships(backend(X))
    assert all(map(backend.owns_array, [fit.labels, fit.centers, memberships]))
    assert is_same_partition(fit.labels, true_labels)
    assert_equal(fit.predict(backend(X)), fit.labels)
    assert_close(xc.to_numpy(memberships).sum(axis=1), 1, rtol=1e-6)
    assert (fit.m, fit.converged) == (2, True)


@pytest.mark.parametrize("init", ["auto", "k-means++", "random", "random-partition"])
def test_reaches_known_optimum_on_iris(kernel_backend, init):
    fit = xc.fuzzy_cmeans(kernel_backend(load_iris().data), 3, m=2, tol=0, init=init, n_init=2)
    assert fit.objective == pytest.approx(IRIS_OBJECTIVE, abs=1e-6)
    assert fit.partition_coefficient == pytest.approx(IRIS_PARTITION_COEFFICIENT, abs=1e-6)
    assert fit.converged
    assert np.all(np.diff(fit.history) <= 1e-12 * fit.objective)


def test_integer_weights_equal_repeated_rows(kernel_backend):
    (X, _), weights = make_blobs(n_rows=200), create_rng(1).integers(0, 4, 200)
    weighted = xc.fuzzy_cmeans(kernel_backend(X), 4, init=X[:4], weights=weights)
    repeated = xc.fuzzy_cmeans(kernel_backend(np.repeat(X, weights, axis=0)), 4, init=X[:4])
    assert_close(weighted.centers, repeated.centers)
    assert_close(weighted.history, repeated.history)
    assert weighted.partition_coefficient == pytest.approx(repeated.partition_coefficient)


def test_random_partition_init_does_not_converge_prematurely_on_large_input():
    X, true_labels = make_blobs(n_rows=300_000, n_features=2, k=2, spread=20)
    fit = xc.fuzzy_cmeans(X, 2, init="random-partition")
    assert fit.objective == pytest.approx(xc.fuzzy_cmeans(X, 2).objective, rel=1e-3)
    assert is_same_partition(fit.labels, true_labels)


def test_default_init_avoids_center_collapse_in_high_dimensions(kernel_backend):
    true_labels = np.arange(200) % 10
    X = (create_rng(0).normal(size=(10, 100)) * 3)[true_labels] + create_rng(1).normal(
        size=(200, 100)
    )
    fit = xc.fuzzy_cmeans(kernel_backend(X), 10, m=2)
    assert fit.objective == pytest.approx(12593.5, abs=0.1)
    assert is_same_partition(fit.labels, true_labels)


@pytest.mark.parametrize("kernels", ["auto", "portable"])
def test_auto_m_decreases_to_separate_centers_on_digits(kernels):
    with xc.config(kernels=kernels):
        fit = xc.fuzzy_cmeans(load_digits().data, 10)
    assert fit.m == 1.3
    squared_distances = compute_squared_distances(fit.centers, fit.centers)
    assert squared_distances[~np.eye(len(fit.centers), dtype=bool)].min() > 10


def test_center_collapse_with_explicit_m_warns_and_suggests_smaller_m():
    with pytest.warns(
        xc.ClusterWarning, match="coincide at m=2; m=1.3 keeps them apart"
    ) as recorded_warnings:
        assert xc.fuzzy_cmeans(load_digits().data, 10, m=2).m == 2
    assert [warning.filename for warning in recorded_warnings] == [__file__]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_m_near_one_gives_hard_cluster_means(kernel_backend, dtype):
    X = kernel_backend(make_column([0, 1, 100, 101], dtype))
    assert_close(get_sorted_centers(xc.fuzzy_cmeans(X, 2, m=1.001)), [0.5, 100.5])
    distant_init_fit = xc.fuzzy_cmeans(X, 2, m=1.001, init=make_column([0, 9999]))
    assert_close(get_sorted_centers(distant_init_fit), [0.5, 100.5])


def test_large_m_does_not_underflow(kernel_backend):
    X, _ = make_blobs(k=8, dtype="f4")
    options = {"m": 60, "init": X[:8] + 0.5, "max_iter": 3, "tol": 0}
    float32_fit, float64_fit = (
        xc.fuzzy_cmeans(kernel_backend(X, dtype), 8, **options) for dtype in ("f4", "f8")
    )
    assert xc.to_numpy(float32_fit.centers).dtype == np.float32
    assert_close(float32_fit.centers, float64_fit.centers, atol=1e-3)


@pytest.mark.parametrize("m", [1, 0.5, -2, np.nan, np.inf, "soft", 1e6])
def test_invalid_m_is_rejected(m):
    with pytest.raises(ValueError, match=r"^m "):
        xc.fuzzy_cmeans(make_column([0, 1, 100, 101]), 2, m=m)


@pytest.mark.parametrize("m", [2, 1.5])
def test_rows_equal_to_centers_have_one_hot_memberships(kernel_backend, m):
    X = kernel_backend(make_column([0, 0, 8, 8]))
    fit = xc.fuzzy_cmeans(X, 2, m=m)
    assert_equal(fit.memberships(X), np.eye(2)[xc.to_numpy(fit.labels)])
    assert (fit.objective, fit.partition_coefficient) == (0, 1)


def test_duplicate_initial_centers_are_separated(kernel_backend):
    fit = xc.fuzzy_cmeans(
        kernel_backend(make_column([0, 1, 100, 101])), 2, init=make_column([1, 1])
    )
    assert_close(get_sorted_centers(fit), [0.5, 100.5], atol=1e-2)


def test_distant_init_does_not_decrease_auto_m(kernel_backend):
    X = load_iris().data
    fit = xc.fuzzy_cmeans(kernel_backend(X), 3, init=100 * X[::50])
    assert (fit.m, fit.objective) == (2, pytest.approx(IRIS_OBJECTIVE, rel=1e-3))
