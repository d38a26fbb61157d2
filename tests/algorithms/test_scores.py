"""Test the cluster validity scores against scikit-learn, and `choose_k`."""

import numpy as np
import pytest

pytest.importorskip("sklearn")

from scipy.spatial.distance import pdist, squareform
from sklearn import metrics

import xpcluster as xc
from tests.support.allocations import measure_peak_bytes
from tests.support.reference import (
    assert_equal,
    compute_memberships,
    create_rng,
    make_blobs,
    make_column,
)

SKLEARN_SCORE_FUNCTIONS = {
    xc.silhouette: metrics.silhouette_score,
    xc.calinski_harabasz: metrics.calinski_harabasz_score,
    xc.davies_bouldin: metrics.davies_bouldin_score,
}


@pytest.fixture(params=SKLEARN_SCORE_FUNCTIONS)
def score_function(request):
    return request.param


def test_matches_scikit_learn_on_every_backend(backend, score_function):
    X, labels = make_blobs(n_rows=120, spread=2, dtype="f4")
    expected = SKLEARN_SCORE_FUNCTIONS[score_function](X.astype(float), labels)
    assert score_function(backend(X), backend(labels)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("n_rows", "n_features", "k"), [(700, 2, 3), (301, 40, 7), (500, 3, 200)])
def test_scores_match_scikit_learn(kernel_backend, score_function, n_rows, n_features, k):
    X, labels = make_blobs(n_rows, n_features, k, spread=1)
    labels[0] = -1  # A singleton cluster.
    assert score_function(kernel_backend(X), labels) == pytest.approx(
        SKLEARN_SCORE_FUNCTIONS[score_function](X, labels), rel=1e-7
    )


@pytest.mark.parametrize("metric", ["manhattan", "cosine", "chebyshev", "sqeuclidean"])
def test_silhouette_with_other_metrics_matches_scikit_learn(metric):
    X, labels = make_blobs(spread=2)
    expected = metrics.silhouette_score(X, labels, metric=metric)
    assert xc.silhouette(X, labels, metric=metric) == pytest.approx(expected)


def test_silhouette_accepts_precomputed_distances(kernel_backend):
    X, labels = make_blobs(n_rows=200, spread=2)
    for distances in pdist(X), squareform(pdist(X)):
        actual = xc.silhouette(kernel_backend(distances), labels, metric="precomputed")
        assert actual == pytest.approx(metrics.silhouette_score(X, labels))


@pytest.mark.parametrize(
    "label_values", [["b", "a", "c", "d"], [0.5, 7, -3, 1], [0, 10**12, 5, -9]]
)
def test_accepts_string_float_and_nonconsecutive_labels(score_function, label_values):
    X, labels = make_blobs(n_rows=50, spread=2)
    assert score_function(X, np.array(label_values)[labels]) == pytest.approx(
        score_function(X, labels)
    )


def test_integer_weights_equal_repeated_rows(kernel_backend, score_function):
    (X, labels), weights = make_blobs(n_rows=90, k=5, spread=2), create_rng(0).integers(0, 4, 90)
    weights[labels == 2] = 0
    expected = SKLEARN_SCORE_FUNCTIONS[score_function](
        X.repeat(weights, axis=0), labels.repeat(weights)
    )
    assert score_function(kernel_backend(X), labels, weights=weights) == pytest.approx(expected)


@pytest.mark.parametrize(
    "X",
    [
        1.7e9 + make_column([0, 1, 10, 11]),
        make_column([0, 1, 10, 11], "f4") * 2**120,
        make_column([0, 1, 10, 11]) / 2**900,
    ],
)
def test_scores_are_invariant_to_shift_and_scale(kernel_backend, X):
    actual = [
        score_function(kernel_backend(X), [0, 0, 1, 1])
        for score_function in SKLEARN_SCORE_FUNCTIONS
    ]
    silhouette, calinski_harabasz, davies_bouldin = (9.5 / 10.5 + 8.5 / 9.5) / 2, 200, 0.1
    assert actual == pytest.approx([silhouette, calinski_harabasz, davies_bouldin], rel=1e-7)


def test_scores_are_stable_with_small_weights(score_function):
    X, labels = make_blobs(n_rows=200, spread=2)
    for small_weight in 1e-9, 1e-310:
        actual = score_function(X, labels, weights=np.r_[small_weight, np.ones(199)])
        assert actual == pytest.approx(score_function(X[1:], labels[1:]), rel=0.01)
    assert score_function(X, labels, weights=np.full(200, 1 / 200)) == pytest.approx(
        score_function(X, labels)
    )


def test_choose_k_does_not_select_all_singleton_clusters():
    assert xc.choose_k(make_column([0, 1, 10, 11]), [2, 4], by="davies_bouldin").k == 2


def test_choose_k_propagates_coincident_centers_warning():
    with pytest.warns(xc.ClusterWarning, match="centers coincide"):
        xc.choose_k(create_rng(0).normal(size=(200, 30)), [3], method="fuzzy", m=2)


def test_silhouette_does_not_allocate_distance_matrix():
    X, labels = make_blobs(n_rows=12_000, n_features=2)
    xc.silhouette(X[:9], labels[:9])  # Compile the kernels before measuring.
    _, peak_bytes = measure_peak_bytes(xc.silhouette, X, labels)
    assert peak_bytes < 30e6


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 1, 1], "at least 2 clusters"),
        ([0, 1], r"shape \(3,\)"),
        ([0, 1, np.nan], "NaN at row 2"),
    ],
)
def test_invalid_labels_are_rejected(score_function, labels, message):
    with pytest.raises(ValueError, match=message):
        score_function(make_column([0, 1, 2]), labels)


def test_xie_beni_matches_definition(kernel_backend):
    X, m = make_blobs(spread=3)[0], 1.8
    fit = xc.fuzzy_cmeans(kernel_backend(X), 4, m=m)
    centers = xc.to_numpy(fit.centers)
    weighted_errors = (
        compute_memberships(X, centers, m) ** m * metrics.pairwise_distances(X, centers) ** 2
    )
    assert fit.xie_beni == pytest.approx(weighted_errors.sum() / len(X) / pdist(centers).min() ** 2)


def test_choose_k_reports_every_score(backend):
    X, _ = make_blobs(n_rows=90, n_features=2, k=3, spread=20, dtype="f4")
    choice = xc.choose_k(backend(X), [3, 2], refine=False)
    assert (choice.k, choice.by, choice.silhouette_sample) == (3, "silhouette", None)
    assert backend.owns_array(choice.fit.labels)
    for score_function, reference_function in SKLEARN_SCORE_FUNCTIONS.items():
        expected = reference_function(X.astype(float), xc.to_numpy(choice.fit.labels))
        assert choice.scores[score_function.__name__][3] == pytest.approx(expected, rel=1e-4)
    assert list(choice.scores["inertia"]) == [2, 3]
    assert "k = 3 has the highest silhouette" in str(choice)


@pytest.mark.parametrize("by", ["calinski_harabasz", "davies_bouldin", "xie_beni"])
def test_choose_k_selects_by_requested_score(by):
    X = np.eye(4)[np.arange(400) % 4] * 20 + create_rng(0).normal(size=(400, 4))
    choice = xc.choose_k(X, range(1, 7), method="fuzzy", by=by, m=2)
    assert (choice.k, choice.by) == (4, by)
    assert np.isnan(choice.scores[by][1])
    assert_equal(choice.fit.centers, xc.fuzzy_cmeans(X, 4, m=2).centers)


def test_choose_k_reports_silhouette_sample_size():
    X, _ = make_blobs(n_rows=11_000, spread=4)
    choice = xc.choose_k(X, [4])
    assert choice.silhouette_sample == 2000
    assert "a sample of 2,000 rows" in str(choice)
    exact = xc.silhouette(X, choice.fit.labels)
    assert choice.scores["silhouette"][4] == pytest.approx(exact, abs=0.01)
    assert xc.choose_k(X, [4], silhouette_sample=None).scores["silhouette"][4] == pytest.approx(
        exact
    )


def test_choose_k_skips_k_above_distinct_row_count():
    with pytest.warns(xc.ClusterWarning, match="k = 4 and above were skipped") as recorded_warnings:
        choice = xc.choose_k(np.repeat(make_column([1, 5, 9]), 20, axis=0), range(2, 7))
    assert (len(recorded_warnings), choice.k) == (1, 3)
