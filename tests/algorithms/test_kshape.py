"""Test k-Shape and the shape-based distance (SBD) against direct cross-correlation."""

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import assert_close, assert_equal, create_rng, is_same_partition


def z_normalize(X):
    X = np.asarray(X, float) - np.mean(X, axis=-1, keepdims=True, dtype=float)
    return X / X.std(axis=-1, keepdims=True)


def compute_reference_sbd(X, Y):
    X, Y = z_normalize(X), z_normalize(Y)
    return np.array([[1 - np.correlate(x, y, "full").max() / len(x) for y in Y] for x in X])


def make_pulses(n_series=45, length=64):
    """Return noisy pulses of three shapes, with random lags and amplitudes, and their labels."""
    true_labels, t = (
        np.arange(n_series) % 3,
        np.arange(length) - create_rng(0).integers(22, 42, size=(n_series, 1)),
    )
    envelope = np.exp(-((t / 4) ** 2))
    X = np.choose(true_labels[:, None], [envelope, envelope * t / 2, envelope * np.cos(1.5 * t)])
    noise = create_rng(1).normal(0, 0.02, X.shape)
    amplitudes = create_rng(2).uniform(1, 99, (n_series, 1))
    return (X + noise) * amplitudes + 500, true_labels


@pytest.mark.parametrize("length", [2, 5, 64, 97])
def test_sbd_matches_direct_cross_correlation(kernel_backend, length):
    X, Y = create_rng(0).normal(size=(12, length)), create_rng(1).normal(size=(5, length))
    actual = xc.to_numpy(xc.pairwise_distances(kernel_backend(X), kernel_backend(Y), metric="sbd"))
    np.testing.assert_allclose(actual, compute_reference_sbd(X, Y), atol=1e-12)


def test_matches_reference_on_every_backend(backend):
    X, true_labels = make_pulses(n_series=9)
    fit = xc.kshape(backend(X, "f4"), 3, init=X[:3], max_iter=1)
    assert_equal(fit.labels, true_labels)
    assert all(map(backend.owns_array, (fit.labels, fit.centers, fit.predict(backend(X, "f4")))))
    assert_close(
        fit.inertia, compute_reference_sbd(X, xc.to_numpy(fit.centers)).min(axis=1).sum(), rtol=1e-2
    )


def test_linkage_silhouette_and_choose_k_support_sbd():
    scipy_distance = pytest.importorskip("scipy.spatial.distance")
    scipy_hierarchy = pytest.importorskip("scipy.cluster.hierarchy")
    X, true_labels = make_pulses()
    matrix = xc.pairwise_distances(X, metric="sbd")
    assert (matrix == matrix.T).all()
    condensed = scipy_distance.squareform(compute_reference_sbd(X, X), checks=False)
    expected = scipy_hierarchy.linkage(condensed, "average")
    assert_close(xc.linkage(X, "average", metric="sbd").matrix, expected, rtol=1e-9)
    assert xc.silhouette(X, true_labels, metric="sbd") > 0.9
    assert xc.choose_k(X, range(2, 6), method="kshape").k == 3


@pytest.mark.parametrize("scale", [1, 1e-300, 1e300])
def test_recovers_clusters_regardless_of_lag_and_amplitude(kernel_backend, scale):
    X, true_labels = make_pulses()
    fit = xc.kshape(kernel_backend(X * scale), 3)
    centers = xc.to_numpy(fit.centers)
    assert fit.converged
    assert is_same_partition(fit.labels, true_labels)
    assert_equal(fit.predict(kernel_backend(X)), fit.labels)
    assert_close(fit.inertia, compute_reference_sbd(X, centers).min(axis=1).sum(), rtol=1e-9)
    np.testing.assert_allclose(centers, z_normalize(centers), atol=1e-12)
    assert (np.diff(fit.history) <= 0).all()


def test_center_is_leading_eigenvector_of_aligned_series():
    X = z_normalize(make_pulses()[0][::3])  # The series of the first shape.
    length = X.shape[1]
    lags = [np.correlate(x, X[0], "full").argmax() - (length - 1) for x in X]
    aligned = np.array(
        [np.pad(x, length)[length + lag : 2 * length + lag] for x, lag in zip(X, lags, strict=True)]
    )
    eigenvector = np.linalg.svd(aligned - aligned.mean(axis=1, keepdims=True)).Vh[0]
    center = xc.kshape(X, 1, init=X[:1], max_iter=1).centers[0]
    np.testing.assert_allclose(
        center, z_normalize(eigenvector * np.sign(eigenvector @ X[0])), atol=1e-6
    )


def test_integer_weights_equal_repeated_rows():
    X, weights = create_rng(0).normal(size=(30, 20)).cumsum(axis=1), np.arange(30) % 3
    weighted = xc.kshape(X, 2, init=X[1:3], weights=weights)
    repeated = xc.kshape(X.repeat(weights, axis=0), 2, init=X[1:3])
    assert_close(weighted.history, repeated.history, rtol=1e-9)


def test_constant_series_form_one_cluster_with_zero_center(kernel_backend):
    X = kernel_backend([[3, 3, 3, 3], [0.1, 0.1, 0.1, 0.1], [0, 1, 0, 0], [5, 9, 5, 5]])
    assert xc.to_numpy(xc.pdist(X, metric="sbd")).tolist() == [0, 1, 1, 1, 1, 0]
    with pytest.warns(xc.ClusterWarning, match="only 2 distinct shapes"):
        fit = xc.kshape(X, 3)
    assert is_same_partition(fit.labels, [0, 0, 1, 1])
    assert fit.inertia == 0
    assert not xc.to_numpy(fit.centers)[int(fit.labels[0])].any()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_no_cluster_is_empty(dtype):
    X = make_pulses(n_series=12)[0].astype(dtype)
    assert len(set(xc.kshape(X, 5, init=X[[0] * 5]).labels)) == 5
    assert len(set(xc.kshape(X, 12, init="random").labels)) == 12


def test_invalid_input_is_rejected():
    with pytest.raises(ValueError, match="NaN at row 1, column 0"):
        xc.kshape([[0, 1], [np.nan, 1]], 1)
    with pytest.raises(ValueError, match="3 columns, but the fit has 2"):
        xc.kshape(np.eye(2), 1).predict(np.eye(3))
    with pytest.raises(ValueError, match="which kshape computes"):
        xc.kmeans(np.eye(2), 1, metric="sbd")


def test_estimator_reaches_tslearn_adjusted_rand_index_on_ucr_trace(data_directory):
    """tslearn 0.11 has a mean adjusted Rand index of 0.441 over these seeds."""
    adjusted_rand_score = pytest.importorskip("sklearn.metrics").adjusted_rand_score
    trace = np.load(data_directory / "series/Trace.npz")
    fits = (xc.KShape(4, random_state=seed).fit(trace["X_train"]) for seed in range(10))
    assert np.mean([adjusted_rand_score(trace["y_train"], fit.labels_) for fit in fits]) > 0.44
