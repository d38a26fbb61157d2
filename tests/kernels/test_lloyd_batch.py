"""Test `run_lloyd_batch`, which runs Lloyd's algorithm from several sets of initial centers.

The results are compared with NumPy, between the CPU and portable kernels, and across thread counts.
"""

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import (
    assert_close,
    assert_equal,
    compute_squared_distances,
    create_rng,
    make_blobs,
    make_weights,
)
from xpcluster.dataset.factory import prepare_dataset

CONVERGENCE_RTOL = 1e-6


def make_lloyd_inputs(n_rows=300, k=6, dtype="f8"):
    """Return rows, weights and (4, k, d) initial centers. Center 0 of run 0 gets no rows."""
    X, rng = make_blobs(n_rows, k=9, spread=3, dtype=dtype)[0], create_rng(1)
    initial_centers = X[rng.choice(n_rows, (4, k), replace=False)]
    initial_centers[0, 0] = 1000
    return X, make_weights(n_rows), initial_centers


def test_runs_converge_and_statistics_match_numpy(kernel_backend):
    X, weights, initial_centers = make_lloyd_inputs()
    runs = prepare_dataset(kernel_backend(X), weights).run_lloyd_batch(
        initial_centers, CONVERGENCE_RTOL
    )
    assert_equal(initial_centers, make_lloyd_inputs()[2])
    assert_equal(runs.centers[0, 0], initial_centers[0, 0])
    for run_init, centers, objective, masses, cluster_costs in zip(
        initial_centers, *runs, strict=True
    ):
        distances = compute_squared_distances(X, centers)
        nearest_distances, second_distances = np.sort(distances)[:, :2].T
        weighted_one_hot = np.eye(len(centers))[distances.argmin(axis=1)].T * weights
        assert objective == pytest.approx(weights @ nearest_distances)
        assert objective < weights @ compute_squared_distances(X, run_init).min(axis=1)
        assert_close(masses, weighted_one_hot.sum(axis=1))
        # The columns are each cluster's inertia, and the inertia added by removing its center.
        assert_close(
            cluster_costs,
            weighted_one_hot @ np.c_[nearest_distances, second_distances - nearest_distances],
        )
        means = (weighted_one_hot @ X)[masses > 0] / masses[masses > 0, None]
        next_step_decrease = masses[masses > 0] @ ((means - centers[masses > 0]) ** 2).sum(axis=1)
        assert next_step_decrease <= CONVERGENCE_RTOL * objective


def test_runs_stop_early_for_an_unreachable_target(kernel_backend):
    X, weights, initial_centers = make_lloyd_inputs()
    dataset = prepare_dataset(kernel_backend(X), weights)
    converged_runs, stopped_runs = (
        dataset.run_lloyd_batch(initial_centers, CONVERGENCE_RTOL, target_objective)
        for target_objective in (np.inf, 0)
    )
    assert stopped_runs.objectives.sum() > converged_runs.objectives.sum()
    assert not stopped_runs.costs.any()


@pytest.mark.parametrize(
    ("is_weighted", "target_objective"),
    # Each finite `target_objective` is reached by only some of the four runs.
    [(False, np.inf), (True, np.inf), (False, 1100.0), (True, 420.0)],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-4), ("f8", 1e-9)])
def test_cpu_runs_match_portable(dtype, tolerance, is_weighted, target_objective):
    X, weights, initial_centers = make_lloyd_inputs(dtype=dtype)
    weights = weights if is_weighted else None
    dataset = prepare_dataset(X, weights)
    actual = dataset.primitives.run_lloyd_batch(
        dataset.block, initial_centers, CONVERGENCE_RTOL, target_objective
    )
    with xc.config(kernels="portable"):
        expected = prepare_dataset(X, weights).run_lloyd_batch(
            initial_centers, CONVERGENCE_RTOL, target_objective
        )
    for actual_field, expected_field in zip(actual, expected, strict=True):
        assert_close(actual_field, expected_field, rtol=tolerance, atol=tolerance)


def test_cpu_runs_are_bit_identical_across_thread_counts():
    X, weights, initial_centers = make_lloyd_inputs(n_rows=3000, k=12)
    dataset, results = prepare_dataset(X, weights), []
    for n_threads in 1, 2, 5:
        with xc.config(threads=n_threads):
            runs = dataset.primitives.run_lloyd_batch(
                dataset.block, initial_centers, CONVERGENCE_RTOL, np.inf
            )
        results.append([field.tobytes() for field in runs])
    assert results[0] == results[1] == results[2]
