"""Test k-means and k-means++ against scikit-learn, known optima and exact probabilities."""

import numpy as np
import pytest

import xpcluster as xc
from benchmarks.suites import POINT_SETS
from tests.support.reference import (
    assert_close,
    assert_equal,
    compute_squared_distances,
    create_rng,
    get_sorted_centers,
    is_same_partition,
    make_blobs,
    make_column,
)

EXPLICIT_INIT_METHODS = ["k-means++", "random", "random-partition"]
INIT_METHODS = ["auto", *EXPLICIT_INIT_METHODS]
#: The accepted deviation of a sampled count from its expectation, in standard deviations.
MAX_Z_SCORE = 4


@pytest.mark.parametrize("n_features", [2, 12])
def test_lloyd_matches_scikit_learn(backend, n_features):
    sklearn_cluster = pytest.importorskip("sklearn.cluster")
    X, _ = make_blobs(n_rows=500, n_features=n_features, k=5, spread=1)
    weights = create_rng(1).uniform(0.5, 2, len(X))
    expected = sklearn_cluster.KMeans(5, init=X[:5], n_init=1, tol=0).fit(X, sample_weight=weights)
    fit = xc.kmeans(backend(X), 5, init=X[:5], weights=weights, tol=0)
    tolerance = 1e-12 if backend.has_float64 else 1e-5
    assert_equal(fit.labels, expected.labels_)
    assert_close(fit.centers, expected.cluster_centers_, atol=tolerance)
    assert fit.inertia == pytest.approx(expected.inertia_, rel=tolerance)
    assert (fit.n_iter, fit.converged) == (expected.n_iter_, True)


@pytest.mark.parametrize("stopping_options", [{"max_iter": 3}, {"tol": 1e-4}, {"tol": 1e-2}])
def test_stopping_criteria_match_scikit_learn(kernel_backend, stopping_options):
    sklearn_cluster = pytest.importorskip("sklearn.cluster")
    X = create_rng(0).normal(size=(5000, 2))
    expected = sklearn_cluster.KMeans(6, init=X[:6], n_init=1, **stopping_options).fit(X)
    fit = xc.kmeans(kernel_backend(X), 6, init=X[:6], **stopping_options)
    assert (fit.n_iter, fit.converged) == (expected.n_iter_, "tol" in stopping_options)
    assert_close(fit.centers, expected.cluster_centers_)
    assert_equal(fit.labels, expected.labels_)


def test_default_fit_recovers_clusters_on_every_backend(backend):
    X, true_labels = make_blobs(k=3, spread=30, dtype="f4")
    fit = xc.kmeans(backend(X), 3)
    assert is_same_partition(fit.labels, true_labels)
    assert all(map(backend.owns_array, [fit.labels, fit.centers, fit.predict(backend(X))]))
    assert_equal(fit.predict(backend(X)), fit.labels)
    assert fit.inertia == pytest.approx(
        compute_squared_distances(X, fit.centers).min(1).sum(), rel=1e-5
    )


@pytest.mark.parametrize("init", EXPLICIT_INIT_METHODS)
def test_same_seed_gives_same_centers_on_every_backend(backend, init):
    X, weights = create_rng(0).normal(size=(200, 2)).astype("f4"), create_rng(1).random(200)
    options = {"init": init, "refine": False, "rng": 5, "weights": weights, "max_iter": 2}
    assert_close(
        xc.kmeans(backend(X), 3, **options).centers, xc.kmeans(X, 3, **options).centers, atol=1e-5
    )


def test_reaches_known_optimum_on_iris(kernel_backend):
    X = pytest.importorskip("sklearn.datasets").load_iris().data
    fit = xc.kmeans(kernel_backend(X), 3, tol=0)
    assert fit.inertia == pytest.approx(78.851441, abs=1e-6)


@pytest.mark.parametrize("dataset_name", POINT_SETS)
def test_default_fit_reaches_reference_inertia(data_directory, dataset_name):
    X, (k, reference_inertia) = (
        np.loadtxt(data_directory / "points" / f"{dataset_name}.data.gz"),
        POINT_SETS[dataset_name],
    )
    n_seeds, max_inertia = 20, 1.01 * reference_inertia
    n_failures = sum(
        not xc.kmeans(X, k, rng=seed).inertia <= max_inertia for seed in range(n_seeds)
    )
    assert n_failures <= 1


def test_n_init_returns_run_with_lowest_inertia():
    X, _ = make_blobs(k=12, n_features=2)
    shared_rng = create_rng(3)
    inertias = [xc.kmeans(X, 12, init="random", rng=shared_rng).inertia for _ in range(6)]
    assert xc.kmeans(X, 12, init="random", n_init=6, rng=3).inertia == min(inertias) < max(inertias)


def test_refinement_escapes_local_minimum_of_explicit_init(kernel_backend):
    X = kernel_backend(make_column([0, 1, 100, 101, 200, 201]))
    local_minimum_init = make_column([0, 1, 150])
    assert xc.kmeans(X, 3, init=local_minimum_init).inertia == 10001
    assert xc.kmeans(X, 3, init=local_minimum_init, refine=True).inertia == 1.5


@pytest.mark.parametrize("init", INIT_METHODS)
def test_history_decreases_monotonically_to_inertia(kernel_backend, init):
    fit = xc.kmeans(kernel_backend(create_rng(0).normal(size=(800, 3))), 4, init=init, tol=0)
    assert len(fit.history) == fit.n_iter
    assert fit.history[-1] == fit.inertia
    assert np.all(np.diff(fit.history) <= 1e-12 * fit.inertia)


def test_integer_weights_equal_repeated_rows(kernel_backend):
    X, weights = create_rng(0).normal(size=(300, 2)), create_rng(1).integers(0, 4, 300)
    init = np.r_[X[:4], [[50, 50]]]
    weighted = xc.kmeans(kernel_backend(X), 5, init=init, weights=weights)
    repeated = xc.kmeans(kernel_backend(np.repeat(X, weights, axis=0)), 5, init=init)
    assert_close(weighted.centers, repeated.centers)
    assert_close(weighted.history, repeated.history)
    assert_equal(weighted.labels, compute_squared_distances(X, weighted.centers).argmin(axis=1))


def test_subsampled_fit_recovers_clusters_on_every_backend(backend):
    X, true_labels = make_blobs(n_rows=70_000, n_features=2, k=2, spread=30, dtype="f4")
    assert is_same_partition(xc.kmeans(backend(X), 2).labels, true_labels)


def test_subsampling_preserves_rare_clusters_at_multiple_scales():
    X = create_rng(0).normal(size=(300_000, 2))
    X[:3] += 1e7
    X[3:5] -= 1e4
    X[5, 0] += 3e3
    for seed in range(5):
        assert sorted(np.bincount(xc.kmeans(X, 4, rng=seed).labels))[:3] == [1, 2, 3]


def test_refinement_terminates_with_a_subnormal_objective():
    labels = xc.kmeans([[1], [0], [1e-161], [2e-161], [3e-161]], 2).labels
    assert_equal(labels == labels[0], [True, False, False, False, False])


def test_outlier_does_not_cause_premature_convergence(kernel_backend):
    X = create_rng(0).normal(size=(2000, 2))
    baseline = xc.kmeans(kernel_backend(X), 5, init=X[:5], tol=0)
    with_outlier = xc.kmeans(kernel_backend(np.r_[X, [[1e9, 0]]]), 6, init=np.r_[X[:5], [[1e9, 0]]])
    assert with_outlier.inertia < 1.05 * baseline.inertia


def test_reassigned_outlier_leaves_no_rounding_error_in_centers(kernel_backend):
    X = make_column([0.1, 0.2, 0.3, 1e25, 1.9e25, 2e25] + [0.4] * 60)
    fit = xc.kmeans(kernel_backend(X), 2, init=make_column([0, 3e25]), tol=0)
    assert_close(get_sorted_centers(fit), [X[X < 1].mean(), X[X > 1].mean()], rtol=1e-6)


class TestKMeansPlusPlus:
    def test_returns_input_rows_and_their_indices(self, backend):
        X, true_labels = make_blobs(k=3, spread=50, dtype="f4")
        centers, indices = xc.kmeans_plusplus(backend(X), 3)
        assert backend.owns_array(centers)
        assert backend.owns_array(indices)
        assert_equal(centers, X[xc.to_numpy(indices)])
        assert set(true_labels[xc.to_numpy(indices)]) == {0, 1, 2}

    @pytest.mark.parametrize("kernels", ["auto", "portable"])
    @pytest.mark.parametrize("weights", [None, [1, 2, 0, 3, 1]])
    def test_sampling_frequencies_match_exact_probabilities(self, kernels, weights):
        """The first center is drawn with probability proportional to weight.

        For the second center, two candidates are drawn with probability proportional to
        weight * squared distance, and the candidate that gives the lower inertia is selected.
        """
        X = make_column([0, 1, 2, 4.5, 9])
        row_weights = np.ones(5) if weights is None else np.array(weights)
        squared_distances = compute_squared_distances(X, X)
        pair_probabilities = np.zeros((5, 5))
        for first_index, candidate_a, candidate_b in np.ndindex(5, 5, 5):
            candidate_probabilities = (
                row_weights
                * squared_distances[first_index]
                / (row_weights @ squared_distances[first_index])
            )
            second_index = min(
                candidate_a,
                candidate_b,
                key=lambda candidate: (
                    row_weights
                    @ np.minimum(squared_distances[first_index], squared_distances[candidate])
                ),
            )
            pair_probabilities[first_index, second_index] += (
                row_weights[first_index]
                / row_weights.sum()
                * candidate_probabilities[candidate_a]
                * candidate_probabilities[candidate_b]
            )
        pair_counts, rng, n_trials = np.zeros((5, 5)), create_rng(0), 4000
        with xc.config(kernels=kernels):
            for _ in range(n_trials):
                pair_counts[tuple(xc.kmeans_plusplus(X, 2, weights=weights, rng=rng)[1])] += 1
        assert np.all(
            np.abs(pair_counts - n_trials * pair_probabilities)
            <= MAX_Z_SCORE * np.sqrt(n_trials * pair_probabilities)
        )

    def test_first_center_is_sampled_by_weight_across_buckets(self):
        """The sampler first draws a bucket of rows. The nonzero weights are in several buckets."""
        weights = np.zeros(1000)
        weights[[3, 64, 127, 999]] = 1, 2, 3, 4
        X, rng = make_column(range(1000)), create_rng(0)
        n_trials = 3000
        sampled_indices = [
            xc.kmeans_plusplus(X, 1, weights=weights, rng=rng)[1][0] for _ in range(n_trials)
        ]
        expected = n_trials * weights / weights.sum()
        assert np.all(
            np.abs(np.bincount(sampled_indices) - expected) <= MAX_Z_SCORE * np.sqrt(expected)
        )
