"""The primitives that reduce a dataset to a summary (a coreset), against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.reference import (
    assert_close,
    assert_equal,
    compute_squared_distances,
    create_rng,
    make_weights,
)
from xpcluster.algorithms.sampling import draw_row_uniforms
from xpcluster.dataset.factory import prepare_dataset
from xpcluster.kernels.contracts import SamplingPlan

N_ROWS = 1000


def make_sampling_inputs(backend, *, is_weighted=True):
    """Return a dataset, a plan, the host rows, their weights and their inclusion probabilities.

    The first feature of each row is its index.
    """
    X = np.c_[np.arange(N_ROWS), create_rng(0).integers(0, 300, N_ROWS)].astype("f4")
    weights = make_weights(N_ROWS) if is_weighted else np.ones(N_ROWS)
    dataset = prepare_dataset(backend(X), weights if is_weighted else None)
    centers, cluster_rates, distance_scale = X[[100, 601]], np.array([0.1, 0.3]), 1.5e5
    uniforms = draw_row_uniforms(dataset, create_rng(0))
    plan = SamplingPlan(centers, cluster_rates, distance_scale, uniforms, N_ROWS)
    distances = compute_squared_distances(X, centers)
    rates = cluster_rates[distances.argmin(axis=1)] + distances.min(axis=1) / distance_scale
    return dataset, plan, X, weights, np.minimum(weights * rates, 1)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_sample_matches_numpy(backend, is_weighted):
    dataset, plan, X, weights, probabilities = make_sampling_inputs(
        backend, is_weighted=is_weighted
    )
    is_drawn = np.add.outer(*plan.uniforms).ravel()[:N_ROWS] % 1 < probabilities
    rows, sample_weights = dataset.sample_rows(plan)
    assert type(rows) is type(sample_weights) is np.ndarray
    assert_equal(rows, X[is_drawn])
    assert_close(sample_weights, weights[is_drawn] / probabilities[is_drawn], rtol=1e-6)


def test_sample_weights_are_unbiased(kernel_backend):
    dataset, plan, _, weights, probabilities = make_sampling_inputs(kernel_backend)
    n_trials, weight_sums, rng = 200, np.zeros(N_ROWS), create_rng(2)
    for _ in range(n_trials):
        uniforms = draw_row_uniforms(dataset, rng)
        rows, sample_weights = dataset.sample_rows(plan._replace(uniforms=uniforms))
        weight_sums[rows[:, 0].astype(int)] += sample_weights
    variances = weights**2 * (1 - probabilities) / np.maximum(probabilities, 1e-9) / n_trials
    errors = weight_sums / n_trials - weights
    assert (np.abs(errors) <= 6 * np.sqrt(variances) + 1e-6).all()
    # Rows are drawn pairwise independently, so the variance of the sum is the sum of `variances`.
    assert abs(errors.sum()) < 4 * np.sqrt(variances.sum())


def test_sample_is_independent_of_chunking(kernel_backend):
    dataset, plan, *_ = make_sampling_inputs(kernel_backend)
    chunks = slice(0, 1), slice(1, 64), slice(64, 333), slice(333, N_ROWS)
    samples = [dataset.slice_rows(chunk).sample_rows(plan, chunk.start) for chunk in chunks]
    for chunk_results, expected in zip(
        zip(*samples, strict=True), dataset.sample_rows(plan), strict=True
    ):
        assert_equal(np.concatenate(chunk_results), expected)


@pytest.mark.parametrize("expected_size", [0, 10])
def test_sample_may_exceed_the_expected_size(kernel_backend, expected_size):
    dataset, plan, *_ = make_sampling_inputs(kernel_backend)
    rows, _ = dataset.sample_rows(plan._replace(expected_size=expected_size))
    assert_equal(rows, dataset.sample_rows(plan)[0])


def check_color_cells(backend, n_colors, max_cell_boundaries, dtype):
    """Check that colors are merged by the longest key prefix within the limit on cells."""
    rng = create_rng(0)
    keys = np.unique((rng.random(n_colors) ** 3 * 2**24).astype(np.int32))
    colors, weights = (
        rng.integers(0, 256, (len(keys), 3)),
        make_weights(len(keys), allow_zero=False),
    )
    dataset = prepare_dataset(backend(colors, dtype), weights)
    cells = replace(dataset, color_keys=dataset.context.transfer(keys)).merge_color_cells(
        max_cell_boundaries
    )
    n_dropped_bits = next(
        n_bits for n_bits in range(25) if len(np.unique(keys >> n_bits)) <= max_cell_boundaries + 1
    )
    _, cell_start_indices = np.unique(keys >> n_dropped_bits, return_index=True)
    masses = np.add.reduceat(weights, cell_start_indices)
    assert all(type(field) is np.ndarray for field in cells)
    assert_equal(cells.keys, keys[cell_start_indices])
    assert_equal(cells.masses, masses)
    sums = np.add.reduceat(weights[:, None] * colors, cell_start_indices)
    assert_close(cells.means, sums / masses[:, None], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize(
    ("n_colors", "max_cell_boundaries"),
    [(1, 5), (700, 0), (700, 1), (700, 63), (700, 62), (700, 700)],
)
def test_color_cells_match_numpy(kernel_backend, n_colors, max_cell_boundaries, dtype):
    check_color_cells(kernel_backend, n_colors, max_cell_boundaries, dtype)


def test_color_cells_on_every_backend(backend):
    check_color_cells(backend, 3000, 300, "u1")
