"""Test invariants of every algorithm on random data, with shapes and seeds drawn by Hypothesis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

pytest.importorskip("hypothesis")

from hypothesis import given, settings
from hypothesis import strategies as st

import xpcluster as xc
from tests.support.reference import assert_close, assert_equal, create_rng, is_same_partition

hypothesis_settings = settings(max_examples=12, derandomize=True, deadline=None, database=None)
STOPPING_OPTIONS = {"max_iter": 4, "tol": 0}
#: Moves `eps` just above a pairwise distance, so that rounding cannot change any neighborhood.
EPS_FACTOR = 1.000001
#: At a fixed point, rounding may add this many iterations to a history.
MAX_EXTRA_ITERATIONS = 2


@dataclass
class Case:
    """Gaussian blobs with initial centers, a row permutation and integer weights."""

    n_rows: int
    n_features: int
    k: int
    seed: int

    def __post_init__(self):
        rng = create_rng(self.seed)
        centers = 3 * rng.normal(size=(self.k, self.n_features))
        self.X = (
            rng.normal(size=(self.n_rows, self.n_features))
            + centers[np.arange(self.n_rows) % self.k]
        )
        self.init, self.permutation = self.X[: self.k] + 0.01, rng.permutation(self.n_rows)
        self.weights = np.r_[[1] * self.k, rng.integers(4, size=self.n_rows - self.k)]


class Result(NamedTuple):
    labels: np.ndarray
    #: The objective history of an iterative method, the k largest merge heights of a linkage, or
    #: empty for DBSCAN.
    values: Sequence[float]


class Method(NamedTuple):
    #: Fits X, which is ``case.X * scale + shift`` up to the order and repetition of rows.
    run: Callable[..., Result]
    #: Scaling X multiplies `Result.values` by ``scale**homogeneity_degree``. The degree is None for
    #: log-likelihoods, which shift by a multiple of ``log(scale)``.
    homogeneity_degree: int | None


case_strategy = st.builds(
    Case,
    n_rows=st.integers(60, 300),
    n_features=st.sampled_from([3, 4, 5, 9, 37]),
    k=st.integers(2, 6),
    seed=st.integers(0, 999),
)


def make_iterative_runner(fit_function, **options):
    def run_method(X, case, *, scale=1, shift=0, weights=None):
        init = case.init * scale + shift
        fit = fit_function(X, case.k, init=init, weights=weights, **STOPPING_OPTIONS, **options)
        return Result(fit.labels, fit.history)

    return run_method


def run_dbscan(X, case, *, scale=1, shift=0, weights=None):
    eps = np.quantile(xc.pdist(case.X), q=0.04) * EPS_FACTOR
    return Result(xc.dbscan(X, eps * scale, weights=weights).labels, values=())


def make_linkage_runner(method):
    def run_method(X, case, *, scale=1, shift=0, weights=None):
        tree = xc.linkage(X, method, weights=weights)
        _, _, heights, _ = tree.matrix.T
        return Result(tree.cut(case.k), np.sort(heights)[-case.k :])

    return run_method


ITERATIVE_METHODS = {
    "kmeans": Method(make_iterative_runner(xc.kmeans), homogeneity_degree=2),
    "medians": Method(make_iterative_runner(xc.kmeans, metric="manhattan"), homogeneity_degree=1),
    "fuzzy": Method(make_iterative_runner(xc.fuzzy_cmeans, m=1.15), homogeneity_degree=2),
    "mixture": Method(
        make_iterative_runner(xc.gaussian_mixture, covariance="diag"), homogeneity_degree=None
    ),
    "tied mixture": Method(
        make_iterative_runner(xc.gaussian_mixture, covariance="tied"), homogeneity_degree=None
    ),
    "kshape": Method(make_iterative_runner(xc.kshape), homogeneity_degree=0),
}
METHODS = {
    **ITERATIVE_METHODS,
    "dbscan": Method(run_dbscan, homogeneity_degree=0),
    **{
        method: Method(make_linkage_runner(method), homogeneity_degree=1)
        for method in ("single", "average", "centroid", "ward")
    },
}
parametrize_methods = pytest.mark.parametrize("method", METHODS)
pytestmark = pytest.mark.filterwarnings("ignore:some centers coincide")


def assert_same_result(actual, expected):
    assert is_same_partition(actual.labels, expected.labels)
    assert abs(len(actual.values) - len(expected.values)) <= MAX_EXTRA_ITERATIONS
    # Pad the shorter history with its last value, which the extra iterations must then equal.
    length = max(len(actual.values), len(expected.values))
    actual_values, expected_values = (
        np.pad(values, (0, length - len(values)), mode="edge")
        for values in (actual.values, expected.values)
    )
    assert_close(actual_values, expected_values, rtol=1e-6)


@parametrize_methods
@hypothesis_settings
@given(case=case_strategy, shift=st.floats(-1e4, 1e4), log10_scale=st.integers(-100, 100))
def test_fit_is_invariant_to_shift_and_scale(method, case, shift, log10_scale):
    (run_method, homogeneity_degree), scale = METHODS[method], 10.0**log10_scale
    labels, values = run_method((case.X + shift) * scale, case, scale=scale, shift=shift * scale)
    values = np.array(values)
    unscaled_values = (
        values + case.X.size * np.log(scale)
        if homogeneity_degree is None
        else values / scale**homogeneity_degree
    )
    assert_same_result(Result(labels, unscaled_values), run_method(case.X, case))


@parametrize_methods
@hypothesis_settings
@given(case_strategy)
def test_fit_is_invariant_to_row_order(method, case):
    run_method = METHODS[method].run
    labels, values = run_method(case.X, case)
    assert_same_result(
        run_method(case.X[case.permutation], case), Result(labels[case.permutation], values)
    )


@parametrize_methods
@hypothesis_settings
@given(case_strategy)
def test_integer_weights_equal_repeated_rows(method, case):
    """Repetition drops zero-weight rows. DBSCAN still agrees, as such rows are never core rows."""
    run_method, weights = METHODS[method].run, case.weights
    labels, values = run_method(case.X, case, weights=weights)
    assert_same_result(
        run_method(case.X.repeat(weights, axis=0), case), Result(labels.repeat(weights), values)
    )


@parametrize_methods
@hypothesis_settings
@given(case_strategy)
def test_portable_kernels_match_fused_kernels(method, case):
    run_method = METHODS[method].run
    with xc.config(kernels="portable"):
        portable = run_method(case.X, case, weights=case.weights)
    assert_same_result(run_method(case.X, case, weights=case.weights), portable)


@pytest.mark.parametrize("method", ITERATIVE_METHODS)
@hypothesis_settings
@given(case_strategy)
def test_objective_improves_monotonically(method, case):
    history = np.array(METHODS[method].run(case.X, case, weights=case.weights).values)
    # Mixtures maximize a log-likelihood, and the other methods minimize a cost.
    improvements = np.diff(history) * (1 if "mixture" in method else -1)
    rounding_rtol = 1e-7
    assert (improvements >= -rounding_rtol * np.abs(history[1:])).all()


@hypothesis_settings
@given(
    case=case_strategy,
    metric=st.sampled_from(["euclidean", "manhattan", "chebyshev", "cosine", "sbd"]),
)
def test_pdist_and_nearest_match_pairwise_distances(case, metric):
    matrix = xc.pairwise_distances(case.X, metric=metric)
    assert_close(
        xc.pdist(case.X, metric=metric), matrix[np.triu_indices(case.n_rows, 1)], atol=1e-13
    )
    indices, min_distances = xc.nearest(case.X[9:], case.X[:9], metric=metric)
    assert_equal(indices, matrix[9:, :9].argmin(axis=1))
    assert_close(min_distances, matrix[9:, :9].min(axis=1), atol=1e-13)
