"""Test Gaussian mixtures against scikit-learn, and on degenerate inputs and images."""

import pickle

import numpy as np
import pytest

pytest.importorskip("sklearn")

from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture

import xpcluster as xc
from tests.support.allocations import measure_peak_bytes
from tests.support.reference import (
    assert_close,
    assert_equal,
    create_rng,
    is_same_partition,
    make_blobs,
    make_column,
    make_photo,
)

COVARIANCE_TYPES = ["full", "diag", "tied", "spherical"]
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_anisotropic_blobs(n_rows=500, n_features=3, k=3):
    true_labels = np.arange(n_rows) % k
    X = np.einsum(
        "ni,nij->nj",
        create_rng(0).normal(size=(n_rows, n_features)),
        create_rng(1).normal(size=(k, n_features, n_features))[true_labels],
    )
    X += 2 * create_rng(2).normal(size=(k, n_features))[true_labels]
    return (X - X.mean(axis=0)) / X.std(axis=0)


def make_identity_covariances(covariance_type, k, n_features):
    covariances_by_type = {
        "full": [np.eye(n_features)] * k,
        "diag": np.ones((k, n_features)),
        "tied": np.eye(n_features),
    }
    return np.array(covariances_by_type.get(covariance_type, np.ones(k)))


def fit_xpcluster_and_sklearn(backend, X, covariance_type, n_iterations):
    """Return the xpcluster and scikit-learn fits from the same initial parameters."""
    identity, proportions = (
        make_identity_covariances(covariance_type, 3, X.shape[1]),
        [0.2, 0.3, 0.5],
    )
    stopping_options = {"max_iter": n_iterations, "tol": 0}
    init_options = {"init": X[:3], "init_covariances": identity, "init_proportions": proportions}
    reference_init_options = {
        "means_init": X[:3],
        "precisions_init": identity,
        "weights_init": proportions,
    }
    return (
        xc.gaussian_mixture(
            backend(X), 3, covariance=covariance_type, **init_options, **stopping_options
        ),
        GaussianMixture(
            3, covariance_type=covariance_type, **reference_init_options, **stopping_options
        ).fit(X),
    )


@pytest.mark.parametrize("n_features", [1, 3, 21])
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_matches_scikit_learn_from_same_init(kernel_backend, covariance_type, n_features):
    X = make_anisotropic_blobs(n_features=n_features)
    fit, reference = fit_xpcluster_and_sklearn(kernel_backend, X, covariance_type, n_iterations=6)
    assert_close(fit.log_likelihood, reference.score(X) * len(X), rtol=1e-10)
    assert_close([fit.bic, fit.aic], [reference.bic(X), reference.aic(X)], rtol=1e-10)
    for actual, expected in [
        (fit.centers, reference.means_),
        (fit.covariances, reference.covariances_),
        (fit.proportions, reference.weights_),
        (fit.memberships(kernel_backend(X)), reference.predict_proba(X)),
        (fit.log_density(kernel_backend(X)), reference.score_samples(X)),
    ]:
        np.testing.assert_allclose(xc.to_numpy(actual), expected, atol=1e-8, strict=True)
    assert_equal(fit.labels, reference.predict(X))
    assert_equal(fit.predict(kernel_backend(X)), fit.labels)
    assert_close(fit.objective_on(kernel_backend(X)), fit.log_likelihood)
    assert (np.diff(fit.history) > -1e-6).all()  # The log-likelihood increases, up to rounding.


def test_matches_scikit_learn_on_every_backend(backend):
    X = make_anisotropic_blobs(n_rows=60).astype("f4")
    fit, reference = fit_xpcluster_and_sklearn(backend, X, "full", n_iterations=2)
    assert_close(fit.log_likelihood, reference.score(X) * len(X), rtol=1e-4)
    arrays = fit.labels, fit.centers, fit.covariances, fit.proportions, fit.memberships(backend(X))
    assert all(map(backend.owns_array, arrays))
    assert {xc.to_numpy(array).dtype.name for array in arrays[1:]} == {"float32"}


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_integer_weights_equal_repeated_rows(kernel_backend, covariance_type):
    X, weights = make_anisotropic_blobs(n_rows=90), np.arange(90) % 4
    X[0] = 1e30
    options = {"init": X[1:4], "covariance": covariance_type, "max_iter": 5}
    weighted = xc.gaussian_mixture(kernel_backend(X), 3, weights=weights, **options)
    repeated = xc.gaussian_mixture(kernel_backend(X.repeat(weights, axis=0)), 3, **options)
    assert_close([weighted.bic, *weighted.history], [repeated.bic, *repeated.history], rtol=1e-9)
    assert_close(weighted.covariances, repeated.covariances, rtol=1e-8)


@pytest.mark.parametrize(
    ("scale", "shift", "dtype"),
    [(1e-5, 0, "f8"), (1e-200, 0, "f8"), (1e200, 0, "f8"), (1e25, 0, "f4"), (1, 1e5, "f4")],
)
def test_fit_is_invariant_to_shift_and_scale(kernel_backend, scale, shift, dtype):
    true_labels = np.arange(400) % 2
    X = create_rng(0).normal(size=(400, 2)) + 10 * true_labels[:, None]
    X_transformed = kernel_backend(X * scale + shift, dtype)
    fit, baseline = xc.gaussian_mixture(X_transformed, 2), xc.gaussian_mixture(X, 2)
    assert is_same_partition(fit.labels, true_labels)
    assert_equal(fit.predict(X_transformed), fit.labels)
    assert_close(fit.log_likelihood + X.size * np.log(scale), baseline.log_likelihood, rtol=1e-3)


def test_reg_scales_with_feature_variance_or_max_variance_if_constant(kernel_backend):
    X = np.c_[[0, 0, 10, 10], [0, 0, 2, 2], [7] * 4]
    fit = xc.gaussian_mixture(kernel_backend(X, "f8"), 2, covariance="diag", reg=0.01)
    assert_close(fit.covariances, [[0.25, 0.01, 0.25]] * 2)
    assert_close(xc.gaussian_mixture(X, 2, covariance="diag", reg_covar=0.1).covariances, 0.1)
    with pytest.raises(ValueError, match="singular: raise reg"):
        xc.gaussian_mixture(X, 2, reg=0)


def test_log_likelihood_is_accurate_for_collinear_float32_features(kernel_backend):
    X = (create_rng(0).normal(size=(3000, 1)) * [1, 1, 3]).astype("f4")
    fit = xc.gaussian_mixture(kernel_backend(X), 1)
    default_reg = 1e-6
    covariance = np.cov(X.T.astype("f8"), bias=True) + default_reg * np.diag(
        X.var(axis=0, dtype="f8")
    )
    expected = multivariate_normal(X.mean(axis=0, dtype="f8"), covariance).logpdf(X).sum()
    assert_close(fit.log_likelihood, expected, rtol=1e-6)


def test_results_are_valid_for_few_distinct_rows_extreme_queries_and_distant_init(kernel_backend):
    with pytest.warns(xc.ClusterWarning, match="only 3 distinct"):
        fit = xc.gaussian_mixture(kernel_backend(np.repeat(make_column([1, 5, 9]), 20, axis=0)), 5)
    assert sorted(xc.to_numpy(fit.centers)[:, 0]) == [1, 5, 9]
    assert_close(
        xc.to_numpy(fit.memberships(kernel_backend(make_column([1e300, -1e9])))).sum(axis=1), 1
    )
    assert fit.memberships(kernel_backend(np.empty((0, 1)))).shape == (0, 3)
    assert fit.predict(kernel_backend(np.empty((0, 1)))).shape == (0,)
    distant_init_fit = xc.gaussian_mixture(
        kernel_backend(make_column([100, 101, 110, 111])), 3, init=make_column([100, 110, 999])
    )
    assert len(set(xc.to_numpy(distant_init_fit.labels))) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": "round"}, "covariance must be"),
        ({"reg_covar": [1, 2]}, "one for each feature"),
        ({"init_covariances": np.eye(3)}, r"shape \(2, 3, 3\)"),
        ({"init_covariances": np.ones((2, 3, 3))}, "positive definite"),
        ({"init_proportions": [1, -1]}, "non-negative numbers"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        xc.gaussian_mixture(make_anisotropic_blobs(), 2, **options)


def test_fit_allocates_no_membership_matrix_and_is_independent_of_thread_count():
    X, k = create_rng(0).normal(size=(100_000, 2)), 64
    fit = xc.gaussian_mixture(X, k, init=X[:k], max_iter=2)
    with xc.config(threads=1):
        single_thread_fit, peak_bytes = measure_peak_bytes(
            xc.gaussian_mixture, X, k, init=X[:k], max_iter=2
        )
    assert peak_bytes < len(X) * k  # Less than one byte per membership.
    assert pickle.dumps(single_thread_fit) == pickle.dumps(fit)


def test_choose_k_selects_by_bic():
    assert (
        repr(xc.choose_k(make_blobs(spread=30)[0], range(1, 7), method="gmm"))
        == "Choice(k=4, by='bic')"
    )
    assert xc.choose_k(create_rng(0).normal(size=(500, 2)), range(1, 4), method="gmm").k == 1
    with pytest.raises(ValueError, match="by must be"):
        xc.choose_k(np.eye(5), [2, 3], by="aic")


def test_segment_matches_mixture_fitted_to_all_pixels(kernel_backend):
    image = make_photo(height=40, width=50)
    pixels, options = image.reshape(-1, 3), {"init": image[::15, 0], "reg": 1e-4, "max_iter": 4}
    segmentation = xc.segment(kernel_backend(image), 3, method="gmm", **options)
    fit = xc.gaussian_mixture(pixels, 3, **options)
    component_by_label = xc.nearest(xc.to_numpy(segmentation.centers), fit.centers)[0]
    labels = xc.to_numpy(segmentation.labels).ravel()
    assert_equal(component_by_label[labels], fit.labels)
    memberships = xc.to_numpy(segmentation.memberships()).reshape(-1, 3)
    np.testing.assert_allclose(
        memberships, fit.memberships(pixels)[:, component_by_label], atol=1e-4
    )
    assert_close(
        segmentation.inertia, np.square(pixels - fit.centers[fit.labels]).sum(dtype="f8"), rtol=1e-5
    )


@pytest.mark.parametrize("space", ["raw", "lab", "oklab"])
def test_constant_regions_and_gray_pixels_give_nonsingular_covariances(space):
    region_labels = np.arange(3).repeat(30) + np.zeros((60, 1), int)
    gray = (
        np.array([40, 128, 220])[region_labels]
        + create_rng(0).normal(size=region_labels.shape) * 4 * (region_labels > 0)
    ).astype("u1")
    segmentation = xc.segment(np.dstack([gray] * 3), 3, method="gmm", space=space)
    assert_equal(segmentation.labels, region_labels)
    # A non-gray color whose channels are within 1 of a region's gray value gets its label.
    assert segmentation.apply(
        np.array([[[41, 40, 39], [129, 128, 127]]], "u1")
    ).labels.tolist() == [[0, 1]]


@pytest.mark.parametrize("outlier_value", [999_999, -3e38])
def test_outlier_does_not_merge_clusters(outlier_value):
    true_labels = np.arange(400) % 2
    X = np.c_[create_rng(0).normal(size=(400, 2)) + 10 * true_labels[:, None], np.ones(400)]
    X[0, :2], true_labels[0] = outlier_value, 2
    assert is_same_partition(xc.gaussian_mixture(X, 3).labels, true_labels)
    segmentation = xc.segment(X[:, :2].reshape(20, 20, 2).astype("f4"), 3, method="gmm")
    assert is_same_partition(segmentation.labels.ravel(), true_labels)


def test_bic_is_robust_to_few_rows_and_small_weights():
    assert xc.choose_k(create_rng(0).normal(size=(12, 3)), range(1, 9), method="gmm").k <= 3
    with pytest.warns(xc.ClusterWarning, match="too few rows"):
        assert xc.choose_k(create_rng(0).normal(size=(9, 20)), [2, 3], method="gmm").k == 2
    weighted = xc.gaussian_mixture(
        make_anisotropic_blobs(), 2, weights=np.full(500, 0.002), init=make_anisotropic_blobs()[:2]
    )
    assert_close(
        weighted.bic,
        xc.gaussian_mixture(make_anisotropic_blobs(), 2, init=make_anisotropic_blobs()[:2]).bic,
    )
