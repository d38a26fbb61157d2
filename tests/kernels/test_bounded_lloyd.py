"""Kernels that use distance bounds to skip rows give the same results as an exhaustive search."""

from unittest.mock import Mock

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import xpcluster as xc
from tests.support.reference import assert_close, assert_equal, create_rng, make_blobs
from xpcluster.dataset.factory import prepare_dataset
from xpcluster.kernels.cpu import seeding as cpu_seeding
from xpcluster.kernels.cpu.hamerly import HamerlyAssignment
from xpcluster.kernels.cpu.yinyang import YinyangAssignment
from xpcluster.kernels.portable.seeding import Seeding as PortableSeeding

DATA_GENERATORS = {
    "blobs": lambda n, d: make_blobs(n, d, k=20, spread=1)[0],
    "gaussian noise": lambda n, d: create_rng(0).normal(size=(n, d)),
    "distant clusters": lambda n, d: (
        create_rng(0).normal(size=(n, d)) + 3000 * (-1) ** np.arange(n)[:, None]
    ),
    "low rank": lambda n, d: create_rng(0).normal(size=(n, 2)) @ create_rng(1).normal(size=(2, d)),
    "outlier": lambda n, d: np.r_[create_rng(0).normal(size=(n - 1, d)), np.full((1, d), 1e9)],
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("distribution", DATA_GENERATORS)
@pytest.mark.parametrize(
    ("n_rows", "n_features", "k"),
    [(3001, 75, 33), (1500, 130, 150), (5000, 21, 1100), (500, 420, 3)],
)
def test_yinyang_labels_match_plain_lloyd(distribution, dtype, n_rows, n_features, k):
    X = DATA_GENERATORS[distribution](n_rows, n_features).astype(dtype)
    assignment, centers = prepare_dataset(X).create_assignment(k), X[:k]
    assert isinstance(assignment, YinyangAssignment)
    for step in range(12):
        stats = assignment.update(centers)
        if step % 4 == 3:
            distances = cdist(X, centers, "sqeuclidean")
            expected = distances.min(axis=1)
            actual = distances[np.arange(n_rows), assignment.labels]
            assert_close(actual, expected, 8 * np.finfo(dtype).eps)
            assert stats.objective == pytest.approx(
                expected.sum(), rel=1e-6 if dtype == "f4" else 1e-9
            )
        centers = stats.means


@pytest.mark.parametrize("dtype", ["f4", "f8", "u2"])
@pytest.mark.parametrize("distribution", DATA_GENERATORS)
@pytest.mark.parametrize(("n_features", "k"), [(2, 200), (19, 20)])
def test_hamerly_labels_match_plain_lloyd(distribution, dtype, n_features, k):
    X = DATA_GENERATORS[distribution](45_001, n_features)
    X = (np.clip(X * 5 + 2**15, 0, 2**16 - 1) if dtype == "u2" else X).astype(dtype)
    dataset = prepare_dataset(X, np.arange(len(X)) % 3 if n_features == 2 else None)
    assignment, centers = HamerlyAssignment(dataset.block), dataset.take_rows(np.arange(k))
    for _ in range(40):
        stats = assignment.update(centers)
        expected_labels, min_distances = _find_nearest_exhaustively(dataset, centers)
        assert_equal(assignment.labels, expected_labels)
        assert stats.objective == pytest.approx(
            np.sum(min_distances * dataset.weights, dtype=float), rel=1e-6
        )
        centers = stats.means
    assert assignment._margins.max() > 0


def _find_nearest_exhaustively(dataset, centers):
    distances = dataset.compute_distances(centers)
    return distances.argmin(axis=1), distances.min(axis=1)


@pytest.mark.parametrize(("dtype", "rtol"), [("f4", 1e-5), ("f8", 1e-12)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_pruned_seeding_is_selected_and_matches_portable_potentials(
    monkeypatch, is_weighted, dtype, rtol
):
    n_rows, n_buckets, bucket_size, n_seeds, n_candidates = 2000, 8, 256, 20, 4
    X = make_blobs(n_rows, n_features=70, k=12, dtype=dtype)[0]
    dataset = prepare_dataset(X, np.arange(n_rows) % 3 if is_weighted else None)
    initial_potentials = np.zeros((n_buckets, bucket_size), dtype)
    initial_potentials.flat[:n_rows] = np.finfo(dtype).max
    fused_seeding = dataset.create_seeding(initial_potentials.copy())
    portable_seeding = PortableSeeding(dataset.block, initial_potentials)
    pruned_kernel = Mock(wraps=cpu_seeding._compute_pruned_potentials)
    monkeypatch.setattr(cpu_seeding, "_compute_pruned_potentials", pruned_kernel)
    for seed_index, candidate_indices in enumerate(
        create_rng(0).choice(n_rows, (n_seeds, n_candidates))
    ):
        candidates = dataset.take_rows(candidate_indices)
        pruned_kernel.reset_mock()
        assert_close(
            fused_seeding.compute_potentials(candidates),
            portable_seeding.compute_potentials(candidates),
            rtol,
        )
        assert pruned_kernel.called == (seed_index >= cpu_seeding._MIN_SEEDS_FOR_PRUNING)
        for seeding in fused_seeding, portable_seeding:
            seeding.add_seed(seed_index % n_candidates)
        assert_close(fused_seeding.row_potentials, portable_seeding.row_potentials, rtol)
    assert pruned_kernel.called


def test_ties_resolve_to_the_lowest_center_index():
    X = create_rng(0).integers(0, 2, (4000, 32)).astype("f4")
    assignment = prepare_dataset(X).create_assignment(100)
    for centers in X[:100], X[np.r_[:90, 200:210]], X[np.r_[300:305, 5:100]]:
        assignment.update(centers)
        assert_equal(assignment.labels, cdist(X, centers, "sqeuclidean").argmin(axis=1))


@pytest.mark.parametrize("weights", [None, np.arange(2000) % 3])
def test_fused_fit_matches_portable_fit(weights):
    X = make_blobs(n_rows=2000, n_features=70, k=30, spread=0.7)[0]
    actual = xc.kmeans(X, 40, weights=weights, refine=False, tol=0)
    with xc.config(kernels="portable"):
        expected = xc.kmeans(X, 40, weights=weights, refine=False, tol=0)
    assert_equal(actual.labels, expected.labels)
    assert_close(actual.history, expected.history)
    assert_equal(actual.predict(X), actual.labels)


def test_high_dimensional_results_are_bit_identical_across_thread_counts():
    X, results = make_blobs(n_rows=30_000, n_features=70, k=30, spread=1, dtype="f4")[0], []
    for n_threads in 1, 3:
        with xc.config(threads=n_threads):
            fit, subset = xc.kmeans(X, 40), X[:1500]
            distances = xc.pdist(subset, metric="mahalanobis").tobytes()
            score = xc.silhouette(subset, fit.labels[:1500])
        results.append((fit.centers.tobytes(), fit.history, distances, score))
    assert results[0] == results[1]
