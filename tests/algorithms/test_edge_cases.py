"""Test inputs that cause overflow, underflow, cancellation or empty clusters in naive code."""

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import (
    assert_close,
    assert_equal,
    create_rng,
    get_sorted_centers,
    is_same_partition,
    make_blobs,
    make_column,
)

#: A Unix timestamp in seconds: large enough that ``x**2`` loses differences of 1 in float64.
LARGE_OFFSET = 1.7e9


@pytest.fixture(params=[xc.kmeans, xc.fuzzy_cmeans])
def fit_function(request):
    return request.param


def test_centers_are_accurate_with_large_offset(kernel_backend, fit_function):
    fit = fit_function(kernel_backend(LARGE_OFFSET + make_column([0, 1, 10, 11])), 2)
    assert_close(get_sorted_centers(fit) - LARGE_OFFSET, [0.5, 10.5], atol=1e-3)


def test_predict_equals_labels_far_from_the_origin(kernel_backend, fit_function):
    true_labels = np.arange(20000) % 2
    X = kernel_backend(
        create_rng(0).normal(size=(20000, 8)) * 0.1 + true_labels[:, None] + 1e4, "f4"
    )
    fit = fit_function(X, 2)
    assert_equal(fit.predict(X), fit.labels)
    assert is_same_partition(fit.labels, true_labels)


@pytest.mark.parametrize("n_features", [1, 20])
def test_no_cancellation_when_centered_data_has_large_magnitude(
    kernel_backend, fit_function, n_features
):
    X = np.tile(make_column([-1e4, -1e4 + 1, 1e4, 1e4 + 1], "f4"), (50, n_features))
    fit = fit_function(kernel_backend(X), 4, init=X[:4])
    assert_equal(fit.centers, X[:4])
    assert fit.history[-1] == 0


def test_float32_sums_are_accurate_over_many_rows(kernel_backend):
    X = np.full((12_000_000, 3), 200, "f4")
    X[::12] = 51
    fit = xc.kmeans(kernel_backend(X), 2, init=[[0, 0, 0], [255, 255, 255]])
    assert_equal(fit.centers, [[51] * 3, [200] * 3])


def test_sums_are_accurate_without_float64_support(backend):
    X = np.full((1_200_000, 1), 200.1, "f4")
    X[::12] = 51.3
    assert_equal(xc.kmeans(backend(X), 2, init=[[0], [255]]).centers, X[:2])


def test_integer_input_does_not_overflow(kernel_backend):
    fit = xc.kmeans(kernel_backend([[10, 200], [40, 160]], np.uint8), 1)
    assert_equal(fit.centers, [[25, 180]])
    assert fit.inertia == 2 * (15**2 + 20**2)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f4", 1e20), ("f4", 1e36), ("f4", 1e-30), ("f8", 1e-20), ("f8", 1e200), ("f8", 1e-300)],
)
def test_fit_is_accurate_at_extreme_scale(kernel_backend, fit_function, dtype, scale):
    X = kernel_backend(make_column([0, 1, 100, 101]) * scale, dtype)
    fit = fit_function(X, 2)
    assert is_same_partition(fit.labels, [0, 0, 1, 1])
    assert_equal(fit.predict(X), fit.labels)
    assert_close(get_sorted_centers(fit).astype(float) / scale, [0.5, 100.5], rtol=1e-4)


@pytest.mark.parametrize("scale", [1e20, 1e-25])
def test_inertia_is_accurate_at_extreme_scale_on_every_backend(backend, scale):
    fit = xc.kmeans(backend(make_column([0, 1, 10, 11]) * scale, "f4"), 2, refine=False)
    assert is_same_partition(fit.labels, [0, 0, 1, 1])
    assert fit.inertia == pytest.approx(scale**2, rel=1e-5, abs=0)


def test_extreme_float32_outlier_does_not_merge_close_clusters(kernel_backend):
    X = kernel_backend(make_column([0, 1e-3, 1, 1.001, -3.4e38], "f4"))
    fit = xc.kmeans(X, 3)
    assert is_same_partition(fit.labels, [0, 0, 1, 1, 2])
    assert_equal(fit.predict(X), fit.labels)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_centers_are_invariant_to_extreme_weight_scale(kernel_backend, fit_function, scale):
    X, _ = make_blobs(n_rows=100, dtype="f4")
    unweighted, weighted = (
        fit_function(kernel_backend(X), 4, init=X[:4], weights=weights)
        for weights in (None, [scale] * 100)
    )
    assert_close(weighted.centers, unweighted.centers, atol=1e-5)
    assert weighted.history[-1] / scale == pytest.approx(unweighted.history[-1], rel=1e-5)


@pytest.mark.parametrize(
    "init", ["auto", "k-means++", "random", "random-partition", make_column([0, 2, 4, 6, 8])]
)
def test_too_few_distinct_rows_warns_and_reduces_k(kernel_backend, fit_function, init):
    with pytest.warns(xc.ClusterWarning, match="only 3 distinct rows") as recorded_warnings:
        fit = fit_function(
            kernel_backend(np.repeat(make_column([0.1, 0.5, 0.9]), 20, axis=0)), 5, init=init
        )
    assert len(recorded_warnings) == 1
    assert_equal(get_sorted_centers(fit), [0.1, 0.5, 0.9])
    assert is_same_partition(fit.labels, np.arange(60) // 20)


def test_too_few_distinct_rows_warns_on_every_backend(backend):
    X = backend(make_column([1, 5, 5, 7], "f4"))
    with pytest.warns(xc.ClusterWarning, match="only 2 distinct rows"):
        centers, _ = xc.kmeans_plusplus(X, 3, weights=[1, 1, 1, 0])
    assert sorted(xc.to_numpy(centers)[:, 0]) == [1, 5]
    with pytest.warns(xc.ClusterWarning, match="only 3 distinct rows"):
        assert_equal(
            get_sorted_centers(xc.kmeans(X, 4, init=make_column([1, 2, 3, 99]))), [1, 5, 7]
        )


def test_too_few_distinct_rows_warns_on_large_input(fit_function):
    with pytest.warns(xc.ClusterWarning, match="only 1 distinct row"):
        assert_equal(fit_function(np.full((100_000, 2), 0.3), 3).centers, [[0.3, 0.3]])


@pytest.mark.parametrize("distant_center", [999, 1e300])
def test_empty_cluster_is_relocated(kernel_backend, distant_center):
    fit = xc.kmeans(
        kernel_backend(make_column([100, 101, 110, 111], "f4")),
        3,
        init=make_column([100, 110, distant_center]),
    )
    assert set(xc.to_numpy(fit.labels)) == {0, 1, 2}
    assert fit.inertia == 0.5


def test_empty_cluster_is_not_relocated_to_zero_weight_row(kernel_backend):
    X = kernel_backend(make_column([0, 1, 10, 11, 500]))
    fit = xc.kmeans(X, 3, weights=[1, 1, 1, 1, 0], init=make_column([0, 10, -99]))
    assert len(set(xc.to_numpy(fit.labels)[:4])) == 3
    assert fit.inertia == 0.5


def test_subsampling_preserves_rare_cluster(kernel_backend):
    X = create_rng(0).normal(size=(100_000, 2)).astype("f4")
    X[:20] += 1000
    fit = xc.kmeans(kernel_backend(X), 2)
    assert is_same_partition(fit.labels, np.arange(100_000) < 20)
    assert fit.inertia == pytest.approx(200_477.8, abs=0.1)


def test_ties_resolve_to_lowest_index(backend):
    fit = xc.kmeans(backend(make_column([2, 0], "f4")), 2, init=make_column([2, 0]))
    assert_equal(fit.predict(backend(make_column([1], "f4"))), [0])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_extreme_zero_weight_outlier_does_not_affect_centers(backend, dtype):
    if dtype == "f8" and not backend.has_float64:
        pytest.skip("the backend does not support float64")
    X = backend(np.r_[make_column([0, 1, 10, 11]) / 1024, [[np.finfo(dtype).min]]], dtype)
    fit = xc.kmeans(X, 2, weights=[1, 1, 1, 1, 0], init=[[0], [0.01]])
    assert_equal(fit.centers, make_column([0.5, 10.5]) / 1024)
    assert_equal(fit.predict(X), [0, 0, 1, 1, 0])


def test_zero_weight_outlier_does_not_affect_tolerance(kernel_backend):
    X = create_rng(0).normal(size=(3000, 2)) + 50
    baseline = xc.kmeans(kernel_backend(X), 8, init=X[:8])
    with_outlier = xc.kmeans(
        kernel_backend(np.r_[[[1e30] * 2], X]), 8, init=X[:8], weights=np.arange(3001) > 0
    )
    assert_close(with_outlier.history, baseline.history)


def test_center_is_accurate_with_distant_init(kernel_backend):
    X = create_rng(0).normal(size=(1000, 1)) + 5
    assert_close(xc.kmeans(kernel_backend(X), 1, init=[[1e32]]).centers, X.mean())


def test_tiny_weights_do_not_underflow(kernel_backend):
    fit = xc.kmeans(kernel_backend(make_column([0, 10, 11], "f4")), 2, weights=[1, 1e-50, 1e-50])
    assert_equal(get_sorted_centers(fit), [0, 10.5])
